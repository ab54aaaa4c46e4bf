"""The models of the open_clip library, named `open_clip:MODEL/TAG`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.lineage import undeclared
from fsbench.core.log import logger
from fsbench.core.names import choose, suggestion
from fsbench.datasets.resizing import NATIVE, Resizing, Transform, torchvision_steps
from fsbench.methods.api.backbone import Backbone, TextTower
from fsbench.methods.backbones import hub
from fsbench.methods.backbones.networks import Choice, require_extra
from fsbench.methods.backbones.pretraining import ROLE

_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")


def find(choice: Choice) -> Backbone | None:
    scheme, _, rest = choice.named.strip().partition(":")
    if scheme.lower().replace("-", "_") != "open_clip":
        return None
    require_library(choice.named)
    if rest.startswith("hf-hub:"):
        repository = rest.removeprefix("hf-hub:")
        config = hub.download(repository, choice.named, ["open_clip_config.json"])
        return in_folder(choice.named, hub.download(repository, choice.named, _WEIGHTS), config)
    model, _, tag = rest.partition("/")
    file = Path(tag).expanduser()
    published = None if file.is_file() else tag
    known = dict(cached_json("backbones", digest("open_clip", model, published), partial(_ask, model, published)))
    name = f"open_clip:{known['model']}/{file.name if file.is_file() else known['tag']}"
    if known["adds_quick_gelu"]:
        logger.warning(
            f"{name} was trained with QuickGELU, and gets it. open_clip itself needs {model}-quickgelu for that."
        )
    weights = file if file.is_file() else hub.download(known["repository"], name, known["files"])
    return _backbone(name, known["model"], weights, known["size"], known["preprocessing"], known["adds_quick_gelu"])


def require_library(name: str) -> None:
    require_extra("open_clip", "open_clip_torch", name)


def in_folder(name: str, weights: Path, config: Path | None = None) -> Backbone:
    config = config or weights.with_name("open_clip_config.json")
    described = hub.read_config(config)
    try:
        size = described["model_cfg"]["vision_cfg"].get("image_size", 224)
    except (KeyError, AttributeError, TypeError) as error:
        raise InputError(f"{config} describes no image tower.") from error
    preprocessing = {key: value for key, value in described.get("preprocess_cfg", {}).items() if key in _PREPROCESSING}
    return _backbone(name, f"local-dir:{config.parent}", weights, size, preprocessing, False, digest(described))


def _backbone(
    name: str, model: str, weights: Path, size: Any, preprocessing: dict[str, Any], quick_gelu: bool, config: str = ""
) -> Backbone:
    return Backbone(
        name,
        "open_clip",
        partial(_load, model, preprocessing, quick_gelu),
        weights,
        size if isinstance(size, int) else size[0],
        (undeclared(ROLE, f"data without a class list ({name.rpartition('/')[2]})"),),
        identity=(digest(config or model, preprocessing, quick_gelu),),
        native=Resizing(digest(preprocessing), partial(_transform, preprocessing)),
        preprocess=NATIVE,
        load_text_tower=partial(_text_tower, model, quick_gelu),
    )


def _ask(model: str, tag: str | None) -> dict[str, Any]:
    """Without a tag, the weights are the user's own."""
    import open_clip

    models = {name.lower(): name for name in open_clip.list_models()}
    if model.lower() not in models:
        raise InputError(
            f"open_clip has no model '{model}'.{suggestion(model, models.values())} Write open_clip:MODEL/TAG, as in "
            "open_clip:ViT-B-16-quickgelu/openai."
        )
    model, published = models[model.lower()], {}
    config = open_clip.get_model_config(model)
    if tag is not None:
        tag = choose(f"file, or tag of {model},", tag, open_clip.list_pretrained_tags_by_model(model))
        published = open_clip.get_pretrained_cfg(model, tag)
        if not published.get("hf_hub"):
            raise InputError(f"{model}/{tag} is not on the hub. Fetch {published.get('url')}, and name {model}/FILE.")
    repository, _, file = published.get("hf_hub", "").rpartition("/")
    return {
        "model": model,
        "tag": tag,
        "repository": repository,
        "files": [file] if file else _WEIGHTS,
        "size": config["vision_cfg"].get("image_size", 224),
        "preprocessing": {key: published[key] for key in _PREPROCESSING if key in published},
        "adds_quick_gelu": bool(published.get("quick_gelu") and not config.get("quick_gelu")),
    }


def _transform(preprocessing: dict[str, Any], size: int) -> Transform:
    from open_clip.transform import PreprocessCfg, image_transform_v2

    return torchvision_steps(image_transform_v2(PreprocessCfg(size=size, **preprocessing), is_train=False))


def _load(name: str, preprocessing: dict[str, Any], quick_gelu: bool, backbone: Backbone) -> Any:
    from open_clip.transform import PreprocessCfg
    from torch import nn

    from fsbench.methods.api.extractor import Standardise

    config = PreprocessCfg(**preprocessing)
    return nn.Sequential(Standardise(config.mean, config.std), _both_towers(name, quick_gelu, backbone).visual)


def _text_tower(name: str, quick_gelu: bool, backbone: Backbone, projects: bool = False) -> TextTower:
    import open_clip

    from fsbench.methods.backbones.wrappers import OpenClipTower

    model = _both_towers(name, quick_gelu, backbone)
    with _loading():
        return OpenClipTower(model, open_clip.get_tokenizer(name), projects)


def text_tower_beside(repository: str, backbone: Backbone) -> TextTower:
    """For timm's image tower, whose file in `repository` is open_clip's and holds both."""
    require_library(backbone.name)
    import open_clip

    for model, tag in open_clip.list_pretrained():
        published = open_clip.get_pretrained_cfg(model, tag)
        if published.get("hf_hub") == f"{repository}/":
            if published.get("quick_gelu") and "quickgelu" not in backbone.name:
                logger.warning(
                    f"{backbone.name} lacks the QuickGELU that it was trained with, which costs zero-shot accuracy. "
                    f"--backbone open_clip:{model}-quickgelu/{tag} has it."
                )
            return _text_tower(model, bool(published.get("quick_gelu")), backbone, projects=True)
    raise InputError("open_clip does not know these weights. Name them as open_clip:MODEL/TAG")


def _both_towers(name: str, quick_gelu: bool, backbone: Backbone) -> Any:
    import open_clip

    with _loading():
        options = {"force_quick_gelu": quick_gelu, "force_image_size": backbone.image_size, "pretrained_text": False}
        model = open_clip.create_model(name, load_weights=False, **options)
        open_clip.load_checkpoint(model, str(backbone.weights), strict=True, weights_only=True)
    return model


@contextmanager
def _loading() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # it would warn of the weights that are loaded next
    try:
        yield
    except Exception as error:  # the library raises many kinds for files that it cannot use
        raise InputError(f"open_clip cannot load it: {first_line(error).removesuffix(':')}") from error
    finally:
        logging.disable(disabled)
