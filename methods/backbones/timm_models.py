"""timm's published models, and a user's weights for its architectures."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger
from fsbench.core.names import suggestion
from fsbench.datasets.resizing import NATIVE, Resizing, Transform, torchvision_steps
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import load_exactly, read_weights, under
from fsbench.methods.backbones import hub, open_clip_models
from fsbench.methods.backbones.networks import Choice, Network, choose_network
from fsbench.methods.backbones.pretraining import lineage_of_timm_model
from fsbench.storage.tensors import is_safetensors

_FACTS_VERSION = 3  # raise it whenever `_ask_timm` answers differently, or caches keep the old answer
_GEOMETRY = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}  # with timm's defaults
_TAGS_FOR_ANY_VIT = (
    "dino",
    "mae",
)  # a ViT of any size may be trained in these ways, which take ImageNet's normalisation


def find(choice: Choice) -> Backbone:
    known = model_info(choice.named.strip().lower().removeprefix("timm/").removeprefix("timm:"), pretrained=True)
    name = known["name"]
    weights = hub.download(known["repository"], name, list(dict.fromkeys([*hub.WEIGHTS, *known["files"]])))
    has_text = name.startswith("vit_") and name.endswith(".openai") and weights.name.startswith("open_clip")
    return Backbone(
        name,
        name,
        _load_published,
        weights,
        known["size"],
        lineage_of_timm_model(name),
        native=resizing(known),
        preprocess=NATIVE,
        load_text_tower=partial(open_clip_models.text_tower_beside, known["repository"]) if has_text else None,
    )


def in_folder(name: str, weights: Path) -> Backbone:
    """With the config.json beside it, which may give the architecture other sizes and another normalisation."""
    config = hub.read_config(weights.with_name("config.json"))
    own = config.get("pretrained_cfg", config)
    known = model_info(config["architecture"], pretrained=False) | own
    size = own["input_size"][-1] if "input_size" in own else known["size"]
    return Backbone(name, config["architecture"], _load_configured, weights, size, (), native=resizing(known))


def name_in(config: Mapping[str, Any]) -> str:
    tag = config.get("pretrained_cfg", {}).get("tag")
    return f"{config['architecture']}.{tag}" if tag else str(config["architecture"])


def model_info(name: str, *, pretrained: bool) -> dict[str, Any]:
    """Cached, so that torch loads only the first time that a name is seen."""
    return dict(
        cached_json("backbones", digest(_FACTS_VERSION, name, pretrained), partial(_ask_timm, name, pretrained))
    )


def _ask_timm(name: str, pretrained: bool) -> dict[str, Any]:
    import timm
    import torch

    known = {*timm.list_models(include_tags=True), *timm.list_models()}
    spelled = name if name in known else name.replace("-", "_")
    if not pretrained and (plain := _architecture_of_unpublished_tag(spelled)) in known:
        return model_info(plain, pretrained=False) | {"name": spelled} | _imagenet_inputs()
    if spelled not in known:
        raise InputError(
            f"Unknown backbone '{name}': it is not a timm model, a repository (OWNER/NAME) or a file."
            f"{suggestion(name, sorted(known))} See `fsbench list backbones`."
        )
    config = timm.models.get_pretrained_cfg(spelled)
    if pretrained and not (config and config.hf_hub_id):
        raise InputError(f"timm has no weights for '{name}'. Pass your own with --backbone {name}:FILE.")
    assert config is not None
    tags = [model for model in sorted(known) if model.startswith(f"{config.architecture}.")]
    means = {tag: list(vars(timm.models.get_pretrained_cfg(tag))["mean"]) for tag in tags}
    lent = [f"{config.architecture}.{tag}" for tag in _TAGS_FOR_ANY_VIT]
    found = {
        "name": f"{config.architecture}.{config.tag}" if config.tag else config.architecture,
        "repository": config.hf_hub_id,
        "files": [config.hf_hub_filename] if config.hf_hub_filename else [],
        "size": config.input_size[-1],
        "mean": list(config.mean),
        "std": list(config.std),
        "means_by_tag": means
        | {tag: _imagenet_inputs()["mean"] for tag in lent if _architecture_of_unpublished_tag(tag)},
    } | {key: getattr(config, key) for key in _GEOMETRY}
    if not pretrained:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(spelled, num_classes=0)
        keys = [key for key, _ in model.named_parameters()]
        found |= {"ends": [keys[0], keys[-1]]}
    return found


def _architecture_of_unpublished_tag(name: str) -> str | None:
    """The architecture, if `name` is a ViT with one of the lent tags, and timm has no such weights for it."""
    import timm

    architecture, _, tag = name.partition(".")
    borrows = (
        architecture.startswith("vit_") and tag in _TAGS_FOR_ANY_VIT and name not in timm.list_models(include_tags=True)
    )
    return architecture if borrows else None


def _imagenet_inputs() -> dict[str, Any]:
    from fsbench.methods.backbones.encoders import IMAGENET_MEAN, IMAGENET_STD

    return {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}


def prefixes(known: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Those under which a state dict has the architecture's first parameter and its last; or else only its first."""
    first, last = known["ends"]
    found = [key.removesuffix(first) for key in shapes if f".{key}".endswith(f".{first}")]
    return [prefix for prefix in found if prefix + last in shapes] or sorted(found, key=len)[:1]


def with_normalisation(architecture: str, path: Path, network: Network) -> str:
    """Its name with the tag that gives the file's normalisation. Weights do not show that, so any doubt is said."""
    known = model_info(architecture, pretrained=False)
    others = {tag: mean for tag, mean in known["means_by_tag"].items() if mean != known["mean"]}
    if "." in architecture or not others:
        return architecture
    words = re.findall(r"[a-z]+", " ".join([path.name.lower(), *network.path]).replace("teacher", "dino"))
    shown = next((tag for tag in others if tag.partition(".")[2] in words), None)
    taken = model_info(shown, pretrained=False) if shown else known
    other = known["name"] if shown else min(others, key=lambda tag: (not tag.endswith((".dino", ".mae")), tag))
    logger.warning(
        f"{path} is normalised as {taken['name']} is, with mean {taken['mean']} and deviation {taken['std']}. If it "
        f"was trained otherwise, name the tag of weights like it: --backbone {other}:{path} takes the mean "
        f"{known['means_by_tag'][other]}."
    )
    return shown or architecture


def resizing(config: Mapping[str, Any]) -> Resizing:
    geometry = {key: config.get(key) or default for key, default in _GEOMETRY.items()}
    return Resizing(digest(geometry), partial(_transform, geometry, config.get("mean")))


def _transform(geometry: dict[str, Any], mean: Any, size: int) -> Transform:
    from timm.data import create_transform

    border: dict[str, Any] = {"mean": tuple(mean)} if mean else {}  # its colour, where there is one
    return torchvision_steps(create_transform((3, size, size), **geometry, **border))


def create(backbone: Backbone, name: str | None = None, **options: Any) -> Any:
    import timm

    if plain := _architecture_of_unpublished_tag(name or backbone.architecture):
        name, options = plain, options | {"pretrained_cfg_overlay": _imagenet_inputs()}
    try:
        model: Any = timm.create_model(name or backbone.architecture, num_classes=0, **options)
    except (RuntimeError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"timm cannot load it: {' '.join(str(error).split())[:300] or first_line(error)}") from error
    patch, size = getattr(getattr(model, "patch_embed", None), "patch_size", None), backbone.image_size
    if isinstance(patch, tuple) and size % patch[0] and size != model.pretrained_cfg["input_size"][-1]:
        raise InputError(f"--image-size must be a multiple of its {patch[0]}-pixel patches, and {size} is not")
    return model


def standardised(model: Any) -> Any:
    """The model, for images in 0..1."""
    from torch import nn

    from fsbench.methods.api.extractor import Standardise

    return nn.Sequential(Standardise(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model)


def at_size(model: Any, size: int) -> Any:
    own = getattr(getattr(model, "patch_embed", None), "img_size", None) or model.pretrained_cfg["input_size"]
    if size != own[-1] and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    return standardised(model)


def load_state_dict(backbone: Backbone) -> Any:
    assert backbone.weights
    model, state = create(backbone), under(backbone.prefix, read_weights(backbone.weights, backbone.wrapper))
    load_exactly(model, _body_weights(model, state))
    return at_size(model, backbone.image_size)


def _load_published(backbone: Backbone) -> Any:
    return at_size(create(backbone, pretrained=True, pretrained_cfg_overlay=_source(backbone)), backbone.image_size)


def _load_configured(backbone: Backbone) -> Any:
    assert backbone.weights
    model = create(
        backbone, f"local-dir:{backbone.weights.parent}", pretrained=True, pretrained_cfg_overlay=_source(backbone)
    )
    return at_size(model, backbone.image_size)


def _source(backbone: Backbone) -> dict[str, Any]:
    """For timm, which converts the keys of other libraries' files. A pickle is read here, under the allow-list."""
    assert backbone.weights
    if is_safetensors(backbone.weights):
        return {"file": str(backbone.weights), "custom_load": False, "source": None}
    network = choose_network(backbone.weights, None)
    assert network
    return {"state_dict": read_weights(backbone.weights, network.wrapper), "custom_load": False, "source": None}


def _body_weights(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Without heads and wrappers' prefixes. Surplus layers inside the body stay, to be refused."""
    expected = model.state_dict()
    first = next(iter(expected))
    prefix = min((key.removesuffix(first) for key in state if key.endswith(first)), key=len, default="")
    parts = {key.partition(".")[0] for key in expected}
    heads = model.pretrained_cfg["classifier"]
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ()))
    return {
        key: value
        for key, value in under(prefix, state).items()
        if key.partition(".")[0] in parts and (key in expected or not key.startswith(head_prefixes))
    }
