"""timm's published models, and a user's weights for its architectures."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError
from fsbench.core.names import some, suggestion
from fsbench.datasets.resizing import Resizing, Transform, torchvision_steps
from fsbench.methods.api.backbone import IMAGENET, Backbone, Normalisation
from fsbench.methods.backbones import dinov2, hub, loading, open_clip_models
from fsbench.methods.backbones.loading import GELU, QUICK_GELU, Built, loader
from fsbench.methods.backbones.networks import Choice, Network
from fsbench.methods.backbones.pretraining import lineage_of_timm_model

_FACTS_VERSION = 4  # raise it whenever `_ask_timm` answers differently, or caches keep the old answer
_GEOMETRY = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}  # with timm's defaults
TAGS_FOR_ANY_VIT = ("dino", "mae")  # a ViT of any size may be trained in these ways, with ImageNet's normalisation


def find(choice: Choice) -> Backbone:
    named, revision = choice.at_revision(choice.named)
    known = model_info(named.lower().removeprefix("timm/").removeprefix("timm:"), pretrained=True)
    if known["quick_gelu"] and not choice.gelu:
        known = model_info(known["quick_gelu"], pretrained=True)
    name = known["name"]
    weights = hub.download(known["repository"], name, revision, list(dict.fromkeys([*hub.WEIGHTS, *known["files"]])))
    has_text = name.startswith("vit_") and name.endswith(".openai") and weights.name.startswith("open_clip")
    found = Backbone(name, name, loader(build, name, {}, None), weights, known["size"], lineage_of_timm_model(name))
    text = partial(open_clip_models.text_tower_beside, known["repository"]) if has_text else None
    return replace(as_published(found, known), load_text_tower=text)


def in_folder(name: str, weights: Path, choice: Choice) -> Backbone:
    """With the config.json beside it, which may give the architecture other sizes and another normalisation."""
    config = hub.read_config(weights.with_name("config.json"))
    own, tagged = config.get("pretrained_cfg", config), name_in(config)
    known = model_info(config["architecture"], pretrained=False)
    quick = known["quick_gelu_of_tags"].get(tagged)
    known |= {key: own[key] for key in (*_GEOMETRY, "mean", "std") if key in own}
    if "mean" in own and "std" in own:
        known["normalisations"] = [(own["mean"], own["std"])]
    options = {}
    if quick and not choice.gelu:
        # A tuned copy keeps the tag, whichever activation it was tuned with. Only the publishers' has both towers.
        if not (weights.name.startswith("open_clip") or weights.with_name("open_clip_config.json").is_file()):
            raise loading.unknown_activation(name, f"{quick}:{weights}", choice.named)
        options, known["activation"] = {"act_layer": "quick_gelu"}, QUICK_GELU
    load = loader(build, f"local-dir:{weights.parent}", options, None)
    size = own["input_size"][-1] if "input_size" in own else known["size"]
    found = Backbone(name, config["architecture"], load, weights, size, (), identity=tuple(options.values()))
    return as_published(found, known)


def as_published(backbone: Backbone, known: Mapping[str, Any]) -> Backbone:
    normalisations = tuple(Normalisation(tuple(mean), tuple(std)) for mean, std in known["normalisations"])
    return replace(backbone, native=resizing(known), normalisations=normalisations, activation=known["activation"])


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
        lent = {"name": spelled, "normalisations": [IMAGENET], "mean": IMAGENET.mean, "quick_gelu_of_tags": {}}
        return model_info(plain, pretrained=False) | lent
    if spelled not in known:
        raise InputError(
            f"Unknown backbone '{name}': it is not a timm model, a repository (OWNER/NAME) or a file."
            f"{suggestion(name, sorted(known))} See `fsbench list backbones`."
        )
    config: Any = timm.models.get_pretrained_cfg(spelled)
    if pretrained and not (config and config.hf_hub_id):
        raise InputError(f"timm has no weights for '{name}'. Pass your own with --backbone {name}:FILE.")
    full = f"{config.architecture}.{config.tag}" if config.tag else config.architecture
    tags = [full] if pretrained or "." in spelled else sorted(one for one in known if one.startswith(f"{spelled}."))
    configs: dict[str, Any] = {tag: timm.models.get_pretrained_cfg(tag) for tag in tags}
    normalisations = [(tuple(one.mean), tuple(one.std)) for one in (config, *configs.values())]
    if not pretrained and re.fullmatch(r"vit_[a-z]+_patch\d+_\d+", spelled):
        normalisations.append(IMAGENET)  # of TAGS_FOR_ANY_VIT
    # timm gives these weights GELU, and has a second architecture with the activation that they were trained with.
    quick = {
        tag: tag.replace("_clip_", "_clip_quickgelu_")
        for tag, one in configs.items()
        if QUICK_GELU in str(one.notes) and "quickgelu" not in tag
    }
    found = {
        "name": full,
        "repository": config.hf_hub_id,
        "files": [config.hf_hub_filename] if config.hf_hub_filename else [],
        "size": config.input_size[-1],
        "mean": list(config.mean),
        "tags": tags,
        "normalisations": list(dict.fromkeys(normalisations)),
        "activation": QUICK_GELU if "quickgelu" in full else GELU if re.match(r"vit_\w+_clip_", full) else "",
        "quick_gelu": quick.get(full) if tags == [full] else None,
        "quick_gelu_of_tags": quick,
    } | {key: getattr(config, key) for key in _GEOMETRY}
    if not pretrained:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(spelled, num_classes=0)
        found["shapes"] = {key: list(value.shape) for key, value in model.named_parameters()}
    return found


def _architecture_of_unpublished_tag(name: str) -> str | None:
    """The architecture, if `name` is a ViT with one of the lent tags, and timm has no such weights for it."""
    import timm

    architecture, _, tag = name.partition(".")
    is_lent = architecture.startswith("vit_") and tag in TAGS_FOR_ANY_VIT
    return architecture if is_lent and name not in timm.list_models(include_tags=True) else None


def prefixes(known: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Those under which a state dict has most of the architecture's keys; or else the one with more than any other."""
    first = next(iter(known["shapes"]))
    shares = {
        prefix: sum(prefix + key in shapes for key in known["shapes"]) / len(known["shapes"])
        for prefix in (key.removesuffix(first) for key in shapes if f".{key}".endswith(f".{first}"))
    }
    return [prefix for prefix in shares if shares[prefix] > 0.5] or sorted(shares, key=lambda one: -shares[one])[:1]


def variant_in(known: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The options for a ViT whose weights show that it pools by the mean, or that it has another input size."""
    own, options = known["shapes"], dict[str, Any]()
    if {"cls_token", "norm.weight"} <= own.keys() and "fc_norm.weight" in shapes and "norm.weight" not in shapes:
        options["global_pool"] = "avg"
    if "patch_embed.proj.weight" in own and len(own.get("pos_embed", ())) == len(shapes.get("pos_embed", ())) == 3:
        patch = own["patch_embed.proj.weight"][-1]
        patches = (known["size"] // patch) ** 2 + shapes["pos_embed"][1] - own["pos_embed"][1]
        if shapes["pos_embed"] != own["pos_embed"] and patches > 0 and math.isqrt(patches) ** 2 == patches:
            options["img_size"] = math.isqrt(patches) * patch
    return options


def resizing(config: Mapping[str, Any]) -> Resizing:
    geometry = {key: config.get(key) or default for key, default in _GEOMETRY.items()}
    return Resizing(digest(geometry), partial(_transform, geometry, config.get("mean")))


def _transform(geometry: dict[str, Any], mean: Any, size: int) -> Transform:
    from timm.data import create_transform

    border: dict[str, Any] = {"mean": tuple(mean)} if mean else {}  # its colour, where there is one
    return torchvision_steps(create_transform((3, size, size), **geometry, **border))


def create(name: str, overlay: Mapping[str, Any], **options: Any) -> Any:
    import timm

    if plain := _architecture_of_unpublished_tag(name):
        name, overlay = plain, {**overlay, **IMAGENET._asdict()}
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # it would warn of a head that is left out
    try:
        return timm.create_model(name, num_classes=0, pretrained_cfg_overlay=dict(overlay), **options)
    except (RuntimeError, LookupError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"timm cannot load it: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.disable(disabled)


def build(name: str, options: dict[str, Any], network: Network | None, backbone: Backbone) -> Built:
    model, state = create(name, {}, **options), loading.tensors(backbone, network)
    if all(key in state for key, _ in model.named_parameters()):
        loading.fill(model, state, backbone)
    else:
        model = _converted(name, options, state, backbone)
    return at_size(model, backbone.image_size)


def build_dinov2(network: Network, backbone: Backbone) -> Built:
    """From the transformers layout."""
    model = create(backbone.architecture, {}, img_size=backbone.image_size)
    loading.require_whole_patches(model.patch_embed.patch_size[0], backbone.image_size, 0)
    loading.fill(model, dinov2.to_timm_keys(loading.tensors(backbone, network), backbone.image_size), backbone)
    return Built(model)


def _converted(name: str, options: dict[str, Any], state: Mapping[str, Any], backbone: Backbone) -> Any:
    """timm converts the keys of authors' own files, and may drop some. Gradients show which reached the model."""
    import torch

    from fsbench.methods.backbones.wrappers import Copies

    with torch.inference_mode(False), torch.enable_grad(), Copies() as copies:
        marks = {key: torch.zeros((), requires_grad=True) for key in state if state[key].is_floating_point()}
        marked = {key: value.float() + marks[key] if key in marks else value for key, value in state.items()}
        source = {"state_dict": marked, "custom_load": False, "source": None}
        model = create(name, source, pretrained=True, pretrained_strict=False, **options)
        del model.pretrained_cfg["state_dict"]
        own = {key: value for key, value in model.state_dict(keep_vars=True).items() if value.is_floating_point()}
        if missing := [key for key, value in own.items() if id(value) not in copies.sources]:
            raise InputError(f"it lacks the key {some(missing)}")
        total = torch.stack([copies.sources[id(value)].sum() for value in own.values()]).sum()
        reached = dict(zip(marks, torch.autograd.grad(total, list(marks.values()), allow_unused=True), strict=True))
    used = [key for key in marks if reached[key] is not None]
    loading.require_used([key for key in marks if reached[key] is None], used, backbone)
    stem = getattr(getattr(model, "patch_embed", None), "proj", None)
    if isinstance(stem, torch.nn.Conv2d) and all(state[key].numel() != stem.weight.numel() for key in used):
        raise InputError(f"its patches are not {stem.kernel_size[0]} pixels wide")  # timm would resample them
    return model


def at_size(model: Any, size: int) -> Built:
    from timm.data import create_transform, resolve_model_data_config

    embedding = getattr(model, "patch_embed", None)
    own = (getattr(embedding, "img_size", None) or model.pretrained_cfg["input_size"])[-1]
    if isinstance(patch := getattr(embedding, "patch_size", None), tuple):
        loading.require_whole_patches(patch[0], size, own)
    if size != own and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    config = resolve_model_data_config(model) | {"input_size": (3, size, size)}
    return Built(model, create_transform(**config) if len(config["mean"]) == 3 else None)
