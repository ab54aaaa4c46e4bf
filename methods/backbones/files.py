"""A user's file of weights, and telling which network it is for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.datasets.resizing import NATIVE, centre_crop
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import load_exactly, read_weights, under, wrappers
from fsbench.methods.backbones import dinov2, hub, repositories, timm_models
from fsbench.methods.backbones.networks import Choice, Network, Prefixes, choose_network
from fsbench.methods.backbones.pretraining import ROLE, undeclared_pretraining
from fsbench.storage.checkpoints import read_header

CNAPS_RESNET = "resnet18-cnaps"  # a 5×5 stem with no pooling, on images in -1..1
SIMPLE_CNAPS_RESNET = "resnet18-cnaps-unit"  # the same, on images in 0..1
_CNAPS_SIZE = 84
_RESNETS: dict[tuple[bool, tuple[int, ...]], str] = {
    (False, (2, 2, 2, 2)): "resnet18",
    (False, (3, 4, 6, 3)): "resnet34",
    (True, (3, 4, 6, 3)): "resnet50",
    (True, (3, 4, 23, 3)): "resnet101",
    (True, (3, 8, 36, 3)): "resnet152",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_FIRST_BLOCK = "layer1.0.conv1.weight"


def find(choice: Choice) -> Backbone | None:
    architecture, path = _parts(choice.named)
    if architecture and architecture.lower() in ("hf", "hf-hub", "hf_hub", "https"):
        return None
    if path.is_dir() and (architecture or not _is_described(path)) and (path / "model.safetensors").is_file():
        found = backbone_in_file(path / "model.safetensors", choice, architecture)
        return replace(found, name=path.absolute().name)
    if path.is_dir() and any((path / config).is_file() for config in hub.CONFIGS):
        return _in_folder(path, path.absolute().name, choice)
    if path.is_file() and not architecture and path.name in hub.WEIGHTS and _is_described(path.parent):
        return _in_folder(path.parent, path.name, choice, path)
    if path.is_file():
        return backbone_in_file(path, choice, architecture)
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"The backbone file {path} does not exist.")
    if path.is_dir() and path.name != choice.named:  # a bare name may be a model's too
        raise InputError(f"The folder {path} has no model.safetensors and no config.json. Name the weights file.")
    if choice.named.startswith((".", "/", "~")) or re.fullmatch(r"[^/]+/", choice.named):
        raise InputError(f"The backbone {path} is no file or folder.")
    return None


def _is_described(folder: Path) -> bool:
    with suppress(InputError):
        config = hub.read_config(folder / "config.json")
        return bool({"architecture", "model_type"} & config.keys()) or (folder / "open_clip_config.json").is_file()
    return False


def _in_folder(folder: Path, name: str, choice: Choice, weights: Path | None = None) -> Backbone:
    """A DINOv2 of a published size needs no transformers."""
    weights = weights or hub.weights_in(folder)
    config = hub.read_config(folder / "config.json")
    is_dinov2 = config.get("model_type") == "dinov2" and dinov2.is_published_size(config)
    if weights and is_dinov2 and choice.preprocess != NATIVE:
        with suppress(InputError):
            return replace(backbone_in_file(weights, choice), name=name)
    return repositories.in_folder(folder, name, weights)


def plain_readings(choice: Choice) -> Iterator[Backbone]:
    """Each state dict in a local file or folder, as it is when nothing but its architecture is known."""
    architecture, path = _parts(choice.named)
    weights = hub.weights_in(path) if path.is_dir() else path
    if not (weights and weights.is_file()):
        return
    with suppress(InputError):
        config = hub.read_config(weights.with_name("config.json"))
        architecture = architecture or (timm_models.name_in(config) if "architecture" in config else None)
    for wrapper in wrappers(weights):
        with suppress(InputError):
            yield replace(backbone_in_file(weights, choice, architecture, only=wrapper), name=path.absolute().name)


def _parts(named: str) -> tuple[str | None, Path]:
    """Of ARCHITECTURE:FILE, or of a path alone."""
    prefix, _, rest = named.partition(":")
    architecture = prefix if len(prefix) > 1 and rest and not Path(named).exists() else None
    return architecture, Path(rest if architecture else named).expanduser()


def backbone_in_file(
    path: Path, choice: Choice, architecture: str | None = None, within: str = "", only: str | None = None
) -> Backbone:
    """Without `architecture`, the keys must show it. `only` names the one wrapper to read."""
    info = read_header(path)
    if info is not None:
        if info.encoder is None:
            raise InputError(f"{path} is a {info.model.method} model and holds no backbone. Pass it to --checkpoint.")
        lineage = tuple(replace(source, role=ROLE) for source in info.lineage)
        return Backbone(path.name, info.encoder, _load_encoder, path, info.model.image_size, lineage, "encoder.")

    def network_with(prefixes: Prefixes) -> Network | None:
        def inside(shapes: Mapping[str, Sequence[int]]) -> list[str]:
            return [prefix for prefix in prefixes(shapes) if prefix.startswith(within)]

        return choose_network(path, choice.weights_key, inside, only)

    if network := network_with(dinov2.prefixes):
        found = _file_backbone(path, network, dinov2.architecture_of(network.shapes), dinov2.load, dinov2.IMAGE_SIZE)
        return replace(found, native=centre_crop(0.875, "bicubic"))
    resnet = network_with(resnet_prefixes)
    if resnet and not architecture:
        return _resnet(path, resnet, choice)
    if architecture is None:
        raise _unknown_architecture(path)

    known = timm_models.model_info(architecture, pretrained=False)
    network = resnet or network_with(lambda shapes: timm_models.prefixes(known, shapes))
    if network is None:
        raise InputError(
            f"{path} holds no {architecture}: no network in it has the keys {' and '.join(known['ends'])}."
        )
    if only is None:
        architecture = timm_models.with_normalisation(architecture, path, network)
    # The loader finds a lone network's prefix.
    network = network if resnet or network.key else replace(network, prefix=within)
    found = _file_backbone(path, network, architecture, timm_models.load_state_dict, known["size"])
    return replace(found, native=timm_models.resizing(timm_models.model_info(architecture, pretrained=False)))


def _resnet(path: Path, network: Network, choice: Choice) -> Backbone:
    architecture = resnet_name(network.shapes, network.prefix)
    stem = network.shapes.get(f"{network.prefix}conv1.weight", [7])[-1]
    if architecture == CNAPS_RESNET:
        if network.wrapper == "resnet_dict" and choice.preprocess == NATIVE:
            architecture = SIMPLE_CNAPS_RESNET
        elif network.wrapper == "resnet_dict" and not choice.preprocess:
            logger.warning(
                f"{path} gets images in -1..1, as CNAPs' ResNet does. Simple CNAPS gives its miniImageNet and "
                "tieredImageNet ResNets images in 0..1; for those, add --preprocess native."
            )
        return _file_backbone(path, network, architecture, _load_encoder, _CNAPS_SIZE)
    if architecture and stem != 7:
        raise InputError(
            f"The ResNet in {path} has a {stem}×{stem} stem, and weights do not show its stride or its pooling. Build "
            "it with its own code, and pass the module: fsbench.run(..., backbone=module)."
        )
    if architecture is None:
        raise _unknown_architecture(path)
    found = _file_backbone(
        path,
        network,
        architecture,
        timm_models.load_state_dict,
        timm_models.model_info(architecture, pretrained=False)["size"],
    )
    return replace(found, native=centre_crop(0.875, "bilinear"))


def _file_backbone(path: Path, network: Network, architecture: str, load: Any, size: int) -> Backbone:
    return Backbone(
        path.name,
        architecture,
        load,
        path,
        size,
        undeclared_pretraining(path.name),
        network.prefix,
        wrapper=network.wrapper,
        weights_key=network.key,
        takes_weights_key=True,
        identity=() if network.is_usual else (network.wrapper,),
    )


def _unknown_architecture(path: Path) -> InputError:
    return InputError(
        f"Cannot tell which architecture {path} is for. Name its timm architecture, as in "
        f"--backbone vit_small_patch16_224.dino:{path}."
    )


def resnet_prefixes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [key.removesuffix(_FIRST_BLOCK) for key in shapes if key.endswith(_FIRST_BLOCK)]


def resnet_name(shapes: Mapping[str, Sequence[int]], prefix: str) -> str | None:
    """None unless the ResNet under `prefix` is a standard one."""
    blocks = [re.match(r"layer(\d)\.\d+\.conv1\.weight", key) for key in under(prefix, shapes)]
    depths = tuple(sum(1 for block in blocks if block and block[1] == stage) for stage in "1234")
    name = _RESNETS.get((f"{prefix}layer1.0.conv3.weight" in shapes, depths))
    has_cnaps_stem = list(shapes.get(f"{prefix}conv1.weight", ()))[2:] == [5, 5]
    return CNAPS_RESNET if name == "resnet18" and has_cnaps_stem else name


def _load_encoder(backbone: Backbone) -> Any:
    """One that was trained here, or the ResNet of CNAPs' authors, whose keys are its body's."""
    from fsbench.methods.backbones.encoders import Encoder

    assert backbone.weights
    encoder = Encoder(backbone.architecture, backbone.image_size)
    state = under(backbone.prefix, read_weights(backbone.weights, backbone.wrapper))
    if read_header(backbone.weights) is None:
        state = {f"body.{key}": value for key, value in state.items() if not key.startswith("fc.")}
    load_exactly(encoder, state)
    return encoder
