"""From a `--backbone` value to a `Backbone`. torch loads only the first time that a name is seen."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsbench.core.cache import cache_path, cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.lineage import undeclared
from fsbench.core.names import some, suggestion
from fsbench.methods.backbones.backbone import CNAPS_RESNET, Backbone
from fsbench.methods.backbones.pretraining import ROLE, lineage_of_timm_model
from fsbench.methods.checkpoint import read_info
from fsbench.methods.weights import weight_shapes

PRESET_BACKBONES = {
    "smoke": ("resnet18.a1_in1k", 32),
    "quick": ("resnet18.a1_in1k", 96),
    "small": ("resnet18.a1_in1k", 96),
    "paper": ("resnet50.a1_in1k", 224),
}
_USUAL_SIZE = 224
_CNAPS_SIZE = 84
_DINOV2_WIDTHS = {"small": 384, "base": 768, "large": 1024}
_RESNETS: dict[tuple[bool, tuple[int, ...]], str] = {
    (False, (2, 2, 2, 2)): "resnet18",
    (False, (3, 4, 6, 3)): "resnet34",
    (True, (3, 4, 6, 3)): "resnet50",
    (True, (3, 4, 23, 3)): "resnet101",
    (True, (3, 8, 36, 3)): "resnet152",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")


def find_backbone(spec: str | None, preset: str, image_size: int | None) -> Backbone:
    """The preset's own backbone runs at the preset's size, and any other at the size it was trained on."""
    preset_name, preset_size = PRESET_BACKBONES[preset]
    backbone = _find(spec or preset_name)
    default_size = preset_size if backbone.name == preset_name else backbone.image_size
    return replace(backbone, image_size=image_size or default_size)


def backbone_in_file(path: Path, architecture: str | None = None, within: str = "") -> Backbone:
    """A user's weights. Without `architecture`, it is read from the file or from a config.json beside it."""
    info = read_info(path)
    if info is not None:
        if info.encoder is None:
            raise InputError(f"{path} is a {info.method} model and holds no backbone. Pass it to --checkpoint.")
        lineage = tuple(replace(source, role=ROLE) for source in info.lineage)
        return Backbone(path.name, info.encoder, "fsbench", path, info.image_size, lineage, "encoder.")

    shapes = {key: shape for key, shape in weight_shapes(path).items() if key.startswith(within)}
    lineage = (undeclared(ROLE, f"undeclared data ({path.name})"),)
    widths = {width: size for size, width in _DINOV2_WIDTHS.items()}
    if "embeddings.mask_token" in shapes and shapes["embeddings.mask_token"][-1] in widths:
        architecture = f"vit_{widths[shapes['embeddings.mask_token'][-1]]}_patch14_dinov2"
        return Backbone(path.name, architecture, "dinov2", path, _USUAL_SIZE, lineage)
    prefix, resnet = find_resnet(shapes) or (within, None)
    if resnet == CNAPS_RESNET and not architecture:
        return Backbone(path.name, resnet, "cnaps", path, _CNAPS_SIZE, lineage, prefix)
    architecture = architecture or _architecture_in_config(path) or resnet
    if architecture is None:
        raise InputError(
            f"Cannot tell which architecture {path} is for. Name its timm architecture, as in "
            f"--backbone vit_small_patch16_224:{path}."
        )
    size = _timm_facts(architecture, pretrained=False)["size"]
    return Backbone(path.name, architecture, "timm", path, size, lineage, prefix)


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


def _find(spec: str) -> Backbone:
    architecture, _, rest = spec.partition(":")
    named = len(architecture) > 1 and rest and not Path(spec).exists()
    path = Path(rest if named else spec).expanduser()
    if path.is_dir() and (path / "model.safetensors").is_file():
        return replace(backbone_in_file(path / "model.safetensors"), name=path.absolute().name)
    if path.is_file():
        return backbone_in_file(path, architecture if named else None)
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"The backbone file {path} does not exist.")

    name = spec.strip().lower()
    dinov2 = re.fullmatch(r"(?:facebook/)?dinov2[-_](small|base|large)", name)
    if dinov2:
        name, architecture = f"facebook/dinov2-{dinov2[1]}", f"vit_{dinov2[1]}_patch14_dinov2"
        lineage = lineage_of_timm_model(f"{architecture}.lvd142m")
        return Backbone(name, architecture, "dinov2", _download(name, name), _USUAL_SIZE, lineage)
    facts = _timm_facts(name.removeprefix("timm/"), pretrained=True)
    name = facts["name"]
    weights = _download(facts["repository"], name)
    return Backbone(name, name, "timm-hub", weights, facts["size"], lineage_of_timm_model(name))


def _architecture_in_config(weights: Path) -> str | None:
    """A model downloaded from timm's hub is `model.safetensors` beside a config.json."""
    if weights.stem not in ("model", "pytorch_model"):
        return None
    try:
        config = json.loads(weights.with_name("config.json").read_text(encoding="utf-8-sig"))
        tag = config.get("pretrained_cfg", {}).get("tag")
        return f"{config['architecture']}.{tag}" if tag else str(config["architecture"])
    except (OSError, ValueError, KeyError, AttributeError):
        return None


def _timm_facts(name: str, *, pretrained: bool) -> dict[str, Any]:
    def ask_timm() -> dict[str, Any]:
        import timm

        known = {*timm.list_models(include_tags=True), *timm.list_models()}
        spelled = name if name in known else name.replace("-", "_")
        if spelled not in known:
            raise InputError(
                f"Unknown backbone '{name}': it is not a timm model or a file.{suggestion(name, sorted(known))}"
            )
        config = timm.models.get_pretrained_cfg(spelled)
        if pretrained and not (config and config.hf_hub_id):
            raise InputError(f"timm has no weights for '{name}'. Pass your own with --backbone {name}:FILE.")
        assert config is not None
        full_name = f"{config.architecture}.{config.tag}" if config.tag else config.architecture
        return {"name": full_name, "repository": config.hf_hub_id, "size": config.input_size[-1]}

    return dict(cached_json("backbones", digest(name, pretrained), ask_timm))


def _download(repository: str, name: str) -> Path:
    def fetch() -> str:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(repository, "model.safetensors")
        try:
            return cached if isinstance(cached, str) else str(hf_hub_download(repository, "model.safetensors"))
        except Exception as error:  # the hub client's errors vary with its HTTP library
            raise InputError(
                f"Cannot download the weights of '{name}' ({first_line(error)}). Fetch model.safetensors and "
                f"config.json from https://huggingface.co/{repository} into one folder on another machine, and "
                "pass the local file: --backbone FOLDER/model.safetensors."
            ) from error

    key = digest(repository)
    if not Path(cached_json("downloads", key, fetch)).is_file():
        cache_path("downloads", f"{key}.json").unlink(missing_ok=True)
    return Path(cached_json("downloads", key, fetch))
