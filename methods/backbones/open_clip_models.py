"""The models of the open_clip library, named `open_clip:MODEL/TAG`."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError
from fsbench.core.lineage import undeclared
from fsbench.core.names import choose, suggestion
from fsbench.datasets.resizing import Resizing, torchvision_steps
from fsbench.methods.api.backbone import Backbone, Normalisation, TextTower
from fsbench.methods.backbones import hub, loading
from fsbench.methods.backbones.loading import GELU, QUICK_GELU, Built, loader, require_extra
from fsbench.methods.backbones.networks import Choice, Network, choose_network, standing_alone, whole
from fsbench.methods.backbones.pretraining import ROLE

_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_DEFAULT_INPUTS: dict[str, Any] = {
    "mean": [0.48145466, 0.4578275, 0.40821073],
    "std": [0.26862954, 0.26130258, 0.27577711],
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}


def find(choice: Choice) -> Backbone | None:
    scheme, _, rest = choice.named.strip().partition(":")
    if scheme.lower().replace("-", "_") != "open_clip":
        return None
    require_library(choice.named)
    if rest.startswith("hf-hub:"):
        repository, revision = choice.at_revision(rest.removeprefix("hf-hub:"))
        weights = hub.download(repository, choice.named, revision, _WEIGHTS, check=lambda folder: None)
        return in_folder(f"{scheme}:hf-hub:{repository}", weights)
    model, _, tag = rest.partition("/")
    if (file := Path(tag).expanduser()).is_file():
        return _in_file(_model_info(model, None), file, choice)
    tag, revision = choice.at_revision(tag)
    known = _model_info(model, tag)
    name = f"open_clip:{known['model']}/{known['tag']}"
    weights = hub.download(known["repository"], name, revision, known["files"])
    quick_gelu = known["adds_quick_gelu"] and not choice.gelu
    found = _backbone(name, known["model"], weights, known["size"], known["inputs"][0], quick_gelu)
    return replace(found, activation=QUICK_GELU if quick_gelu else known["activation"])


def _in_file(known: dict[str, Any], file: Path, choice: Choice) -> Backbone:
    """It runs as the published weights of its architecture do, as far as those agree."""
    model, inputs = known["model"], known["inputs"]
    if len({one.get("resize_mode") for one in inputs}) > 1 and not choice.preprocess:
        raise InputError(
            f"{file} does not show how its images were resized, and {model} is published with two ways. Add "
            "--preprocess native for a centre crop, or --preprocess squash."
        )
    network = choose_network(file, choice.weights_key)
    assert network
    network = standing_alone(file, network, choice.weights_key, whole, refuses=not choice.is_recorded)
    agreed = {key: value for key, value in inputs[0].items() if all(one.get(key) == value for one in inputs)}
    own = {} if _DEFAULT_INPUTS | agreed == _DEFAULT_INPUTS else agreed
    found = _backbone(f"open_clip:{model}/{file.name}", model, file, known["size"], own, False, network=network)
    found = replace(
        found,
        normalisations=tuple(dict.fromkeys([*found.normalisations, *map(_normalisation, inputs)])),
        activation=known["activation"],
        weights_key=network.key,
        takes_weights_key=True,
    )
    if known["adds_quick_gelu"] and not choice.gelu:
        error = loading.unknown_activation(file, f"open_clip:{model}-quickgelu/{file}", f"open_clip:{model}/{file}")
        if not known["is_resnet"]:
            raise error
        return replace(found, activation="", load_text_tower=partial(_refuse, error))  # only the text tower has one
    return found


def _refuse(error: InputError, backbone: Backbone) -> TextTower:
    raise error


def with_default_inputs(backbone: Backbone) -> Backbone:
    """With the library's default resizing and normalisation, whatever its architecture is published with."""
    assert backbone.weights
    model = backbone.name.removeprefix("open_clip:").partition("/")[0]
    network = choose_network(backbone.weights, None)
    only = network and replace(network, is_usual=True)
    return _backbone(backbone.name, model, backbone.weights, backbone.image_size, {}, False, network=only)


def require_library(name: str) -> None:
    require_extra("open_clip", "open_clip_torch", name)


def in_folder(name: str, weights: Path) -> Backbone:
    config = weights.with_name("open_clip_config.json")
    described = hub.read_config(config)
    try:
        size = described["model_cfg"]["vision_cfg"].get("image_size", 224)
    except (KeyError, AttributeError, TypeError) as error:
        raise InputError(f"{config} describes no image tower.") from error
    inputs = {key: value for key, value in described.get("preprocess_cfg", {}).items() if key in _DEFAULT_INPUTS}
    found = _backbone(name, f"local-dir:{config.parent}", weights, size, inputs, False, digest(described))
    return replace(found, activation=QUICK_GELU if described["model_cfg"].get("quick_gelu") else GELU)


def _backbone(
    name: str,
    model: str,
    weights: Path,
    size: Any,
    inputs: dict[str, Any],
    quick_gelu: bool,
    config: str = "",
    network: Network | None = None,
) -> Backbone:
    towers = partial(_both_towers, model, quick_gelu, network)
    wrapper = () if network is None or network.is_usual else (network.wrapper,)
    return Backbone(
        name,
        "open_clip",
        loader(_build, towers, inputs),
        weights,
        size if isinstance(size, int) else size[0],
        (undeclared(ROLE, f"data without a class list ({name.rpartition('/')[2]})"),),
        identity=(digest(config or model, inputs, quick_gelu), *wrapper),
        native=Resizing(digest(inputs), lambda side: torchvision_steps(_transform(inputs, side))),
        normalisations=(_normalisation(inputs),),
        load_text_tower=partial(_text_tower, model, towers),
    )


def _normalisation(inputs: dict[str, Any]) -> Normalisation:
    return Normalisation(*(tuple(inputs.get(key, _DEFAULT_INPUTS[key])) for key in ("mean", "std")))


def _model_info(model: str, tag: str | None) -> dict[str, Any]:
    return dict(cached_json("backbones", digest("open_clip tags", model, tag), partial(_ask, model, tag)))


def _ask(model: str, tag: str | None) -> dict[str, Any]:
    """Without a tag, the weights are the user's own, and may be like any of the model's."""
    import open_clip

    models = {name.lower(): name for name in open_clip.list_models()}
    if model.lower() not in models:
        raise InputError(
            f"open_clip has no model '{model}'.{suggestion(model, models.values())} Write open_clip:MODEL/TAG, as in "
            "open_clip:ViT-B-16-quickgelu/openai."
        )
    model = models[model.lower()]
    config, tags = open_clip.get_model_config(model), open_clip.list_pretrained_tags_by_model(model)
    if tag is not None:
        tags = [tag := choose(f"file, or tag of {model},", tag, tags)]
    published = [open_clip.get_pretrained_cfg(model, one) for one in tags] or [{}]
    if tag is not None and not published[0].get("hf_hub"):
        raise InputError(f"{model}/{tag} is not on the hub. Fetch {published[0].get('url')}, and name {model}/FILE.")
    repository, _, file = published[0].get("hf_hub", "").rpartition("/")
    inputs = [{key: one[key] for key in _DEFAULT_INPUTS if key in one} for one in published]
    return {
        "model": model,
        "tag": tag,
        "repository": repository,
        "files": [file] if file else _WEIGHTS,
        "size": config["vision_cfg"].get("image_size", 224),
        "inputs": json.loads(json.dumps(inputs)),  # with lists, as the cache will give them
        "activation": QUICK_GELU if config.get("quick_gelu") else GELU,
        "adds_quick_gelu": any(one.get("quick_gelu") for one in published) and not config.get("quick_gelu"),
        "is_resnet": isinstance(config["vision_cfg"].get("layers"), list | tuple),
    }


def _transform(inputs: dict[str, Any], size: int) -> Any:
    from open_clip.transform import PreprocessCfg, image_transform_v2

    return image_transform_v2(PreprocessCfg(size=size, **inputs), is_train=False)


def _build(towers: Callable[[Backbone], Any], inputs: dict[str, Any], backbone: Backbone) -> Built:
    model = towers(backbone).eval()
    return Built(model.visual, _transform(inputs, backbone.image_size), model.encode_image)


def _text_tower(name: str, towers: Callable[[Backbone], Any], backbone: Backbone, projects: bool = False) -> TextTower:
    import open_clip

    from fsbench.methods.backbones.wrappers import OpenClipTower

    model = towers(backbone)
    with _loading():
        return OpenClipTower(model, open_clip.get_tokenizer(name), projects)


def text_tower_beside(repository: str, backbone: Backbone) -> TextTower:
    """For timm's image tower, whose file in `repository` is open_clip's and holds both."""
    require_library(backbone.name)
    import open_clip

    for model, tag in open_clip.list_pretrained():
        published = open_clip.get_pretrained_cfg(model, tag)
        if published.get("hf_hub") == f"{repository}/":
            towers = partial(_both_towers, model, bool(published.get("quick_gelu")), None)
            return _text_tower(model, towers, backbone, projects=True)
    raise InputError("open_clip does not know these weights. Name them as open_clip:MODEL/TAG")


def _both_towers(name: str, quick_gelu: bool, network: Network | None, backbone: Backbone) -> Any:
    """The steps of `open_clip.load_checkpoint`, which takes only a path, and refuses a training script's numbers."""
    import open_clip
    import torch
    from open_clip import model as library
    from open_clip.convert import convert_state_dict

    state = {key.removeprefix("module."): value for key, value in loading.tensors(backbone, network).items()}
    size = backbone.image_size
    with _loading():
        # A timm tower's position embedding is resampled by timm, once it is loaded.
        is_timm = any(key.startswith("visual.trunk.pos_embed") for key in state)
        options = {"force_quick_gelu": quick_gelu, "force_image_size": None if is_timm else size}
        model = open_clip.create_model(name, load_weights=False, pretrained_text=False, **options)
        state = convert_state_dict(model, state)
        if "positional_embedding" in state and not hasattr(model, "positional_embedding"):
            state = library.convert_to_custom_text_state_dict(state)
        for key in ("logit_scale", "logit_bias"):
            if (own := getattr(model, key, None)) is not None and "logit_scale" in state:
                state[key] = state.get(key, torch.zeros_like(own)).reshape(own.shape)
        library.resize_pos_embed(state, model)
        library.resize_text_pos_embed(state, model)
    loading.fill(model, state, backbone)
    if is_timm:
        embedding = model.visual.trunk.patch_embed
        loading.require_whole_patches(embedding.patch_size[0], size, embedding.img_size[0])
        if size != embedding.img_size[0]:
            with _loading():
                model.visual.trunk.set_input_size(img_size=(size, size))
    return model


@contextmanager
def _loading() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # it would warn of the weights that are loaded next
    try:
        yield
    except Exception as error:  # the library raises many kinds for files that it cannot use
        raise InputError(f"open_clip cannot load it: {' '.join(str(error).split())[:300] or repr(error)}") from error
    finally:
        logging.disable(disabled)
