"""A user's file of weights, and telling which network it is for."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.lineage import undeclared
from fsbench.core.names import some
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.checkpoint import read_info
from fsbench.methods.api.weights import load_exactly, read_weights, under, weight_shapes
from fsbench.methods.backbones import dinov2, timm_models
from fsbench.methods.backbones.pretraining import ROLE

CNAPS_RESNET = "resnet18-cnaps"  # a 5×5 stem with no pooling, on images in -1..1
_CNAPS_SIZE = 84
_RESNETS: dict[tuple[bool, tuple[int, ...]], str] = {
    (False, (2, 2, 2, 2)): "resnet18",
    (False, (3, 4, 6, 3)): "resnet34",
    (True, (3, 4, 6, 3)): "resnet50",
    (True, (3, 4, 23, 3)): "resnet101",
    (True, (3, 8, 36, 3)): "resnet152",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")


def find(named: str) -> Backbone | None:
    architecture, _, rest = named.partition(":")
    has_architecture = len(architecture) > 1 and rest and not Path(named).exists()
    path = Path(rest if has_architecture else named).expanduser()
    if path.is_dir() and (path / "model.safetensors").is_file():
        return replace(backbone_in_file(path / "model.safetensors"), name=path.absolute().name)
    if path.is_file():
        return backbone_in_file(path, architecture if has_architecture else None)
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"The backbone file {path} does not exist.")
    return None


def backbone_in_file(path: Path, architecture: str | None = None, within: str = "") -> Backbone:
    """Without `architecture`, it is read from the file or from a config.json beside it."""
    info = read_info(path)
    if info is not None:
        if info.encoder is None:
            raise InputError(f"{path} is a {info.method} model and holds no backbone. Pass it to --checkpoint.")
        lineage = tuple(replace(source, role=ROLE) for source in info.lineage)
        return Backbone(path.name, info.encoder, _load_encoder, path, info.image_size, lineage, "encoder.")

    shapes = {key: shape for key, shape in weight_shapes(path).items() if key.startswith(within)}
    lineage = (undeclared(ROLE, f"undeclared data ({path.name})"),)
    if found := dinov2.architecture_of(shapes):
        return Backbone(path.name, found, dinov2.load, path, dinov2.IMAGE_SIZE, lineage)
    prefix, resnet = find_resnet(shapes) or (within, None)
    if resnet == CNAPS_RESNET and not architecture:
        return Backbone(path.name, resnet, _load_encoder, path, _CNAPS_SIZE, lineage, prefix)
    architecture = architecture or _architecture_in_config(path) or resnet
    if architecture is None:
        raise InputError(
            f"Cannot tell which architecture {path} is for. Name its timm architecture, as in "
            f"--backbone vit_small_patch16_224:{path}."
        )
    size = timm_models.facts(architecture, pretrained=False)["size"]
    return Backbone(path.name, architecture, timm_models.load_state_dict, path, size, lineage, prefix)


def find_resnet(shapes: Mapping[str, Sequence[int]]) -> tuple[str, str | None] | None:
    """The key prefix of the ResNet in a state dict, and its name if it is a standard one."""
    first_block = "layer1.0.conv1.weight"
    prefixes = [key.removesuffix(first_block) for key in shapes if key.endswith(first_block)]
    if not prefixes:
        return None
    if len(prefixes) > 1:
        raise InputError(f"The weights hold several ResNets, under {some(prefixes)}. Save the one to use alone.")
    prefix = prefixes[0]
    blocks = [re.match(r"layer(\d)\.\d+\.conv1\.weight", key.removeprefix(prefix)) for key in shapes]
    depths = tuple(sum(1 for block in blocks if block and block[1] == stage) for stage in "1234")
    name = _RESNETS.get((f"{prefix}layer1.0.conv3.weight" in shapes, depths))
    has_cnaps_stem = list(shapes.get(f"{prefix}conv1.weight", ()))[2:] == [5, 5]
    return prefix, CNAPS_RESNET if name == "resnet18" and has_cnaps_stem else name


def _architecture_in_config(weights: Path) -> str | None:
    """A model downloaded from timm's hub is `model.safetensors` beside a config.json."""
    if weights.stem not in ("model", "pytorch_model"):
        return None
    try:
        config = json.loads(weights.with_name("config.json").read_text(encoding="utf-8-sig"))
        tag = config.get("pretrained_cfg", {}).get("tag")
        return f"{config['architecture']}.{tag}" if tag else str(config["architecture"])
    except (OSError, ValueError, KeyError, AttributeError, RecursionError):
        return None


def _load_encoder(backbone: Backbone) -> Any:
    """One that was trained here, or the ResNet of CNAPs' authors, whose keys are its body's."""
    from fsbench.methods.backbones.encoders import Encoder

    encoder = Encoder(backbone.architecture, backbone.image_size)
    state = under(backbone.prefix, read_weights(backbone.weights))
    if read_info(backbone.weights) is None:
        state = {f"body.{key}": value for key, value in state.items() if not key.startswith("fc.")}
    load_exactly(encoder, state)
    return encoder
