"""The vision models of the transformers library. Code in a repository is never run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.names import some
from fsbench.datasets.resizing import SQUASH, Resizing, Transform
from fsbench.methods.api.backbone import Backbone, Normalisation, TextTower
from fsbench.methods.backbones import loading
from fsbench.methods.backbones.hub import download, read_config
from fsbench.methods.backbones.loading import Built, loader, require_extra
from fsbench.methods.backbones.networks import Choice

CLIP = "clip"
_VOCABULARY = ("vocab.json", "merges.txt")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_GEOMETRY = ("size", "crop_pct", "crop_size", "resample")
_RESCALED = "rescaled "  # begins the key of a resizing whose levels had to be brought back to 0..1

Levels = tuple[list[float], list[float]]  # what black and white become, by channel


def require_usable(folder: Path, name: str) -> None:
    if not any((folder / file).is_file() for file in _PROCESSOR_FILES):
        raise InputError(
            f"{name} has no {_PROCESSOR_FILES[0]}, so it is no vision model, or its normalisation is unknown. If it is "
            "yours, save its image processor beside it, with save_pretrained."
        )
    require_extra("transformers", "transformers", name)


def in_folder(name: str, weights: Path, choice: Choice) -> Backbone:
    folder = weights.parent
    key = digest([read_config(folder / file) for file in ("config.json", *_PROCESSOR_FILES)])
    kind = read_config(folder / "config.json")["model_type"]
    has_text = kind == CLIP and any((folder / file).is_file() for file in ("tokenizer.json", _VOCABULARY[0]))
    found = Backbone(name, kind, loader(_build), weights, 0, (), load_text_tower=text_tower if has_text else None)
    return as_published(found, key, partial(read_processor, folder, name), choice)


def as_published(backbone: Backbone, key: str, processor: Callable[[], Any], choice: Choice) -> Backbone:
    """With the inputs that its image processor makes. `key` names that by content."""
    known = cached_json("backbones", digest("processor", key), lambda: _measured(processor(), backbone.name))
    if choice.preprocess == SQUASH and not (known["is_rgb"] or choice.is_recorded):
        raise InputError(f"{backbone.name} takes its colours in another order, which needs --preprocess native.")
    size, levels = known["size"], known["levels"]
    native = Resizing(f"{_RESCALED if levels else ''}{key}", partial(_transform, processor, size, levels=levels))
    own = Normalisation(tuple(known["mean"]), tuple(known["std"]))
    return replace(backbone, image_size=size, native=native, normalisations=(own,))


def with_plain_levels(backbone: Backbone) -> Backbone:
    """On its processor's output as it comes, even if that is not in 0..1."""
    native = backbone.native
    if not native.key.startswith(_RESCALED):
        return backbone
    make: Any = native.make
    return replace(backbone, native=Resizing(native.key.removeprefix(_RESCALED), partial(make, levels=None)))


def text_tower(backbone: Backbone, repository: str | None = None) -> TextTower:
    """A `repository`'s vocabulary is fetched only now, since few runs need it."""
    from fsbench.methods.backbones.wrappers import TransformersTower

    assert backbone.weights
    vocabulary = backbone.weights
    for file in _VOCABULARY if repository else ():
        vocabulary = download(str(repository), backbone.name, backbone.revision, [file])
    with _reading("it"):
        return TransformersTower(backbone.weights.parent, vocabulary.parent)


def read_processor(source: Path | str, name: str) -> Any:
    from transformers import AutoImageProcessor

    with _reading(f"the image processor of {name}"):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, local_files_only=True)


def _measured(processor: Any, name: str) -> dict[str, Any]:
    """From what it does to plain images, since processors have many settings, and some apply two deviations."""
    with _reading(f"the image processor of {name}"):
        shape, *others = {_resized(processor, {}, Image.new("RGB", shape)).shape for shape in ((64, 48), (48, 64))}
        plain = [Image.new("RGB", shape[:2], colour) for colour in ("black", "white", "red")]
        low, high, red = (_resized(processor, {}, image).mean(axis=(0, 1), dtype=float) for image in plain)
        black, white = (_prepared(processor, image).double().mean(dim=(1, 2)) for image in plain[:2])
    if others or shape != (shape[0], shape[0], 3):
        raise InputError(f"The image processor of {name} does not make squares of one size, which fsbench needs.")
    # -black would record a mean of zero as -0.0.
    mean, std = ((values / (white - black)).round(decimals=7).tolist() for values in (0 - black, 1))
    levels = None if np.allclose([low, high], [[0], [1]], atol=1e-4) else (low.tolist(), high.tolist())
    return {"size": int(shape[0]), "mean": mean, "std": std, "levels": levels, "is_rgb": bool(red[0] > red[2])}


def _transform(read: Callable[[], Any], own_size: int, size: int, levels: Levels | None) -> Transform:
    """At another size than its own, it keeps its proportions."""
    processor = read()
    settings = {key: value for key, value in processor.to_dict().items() if key in _GEOMETRY and value is not None}
    if not getattr(processor, "do_center_crop", False):
        settings.pop("crop_size", None)
    sizes = {
        key: {side: round(length * size / own_size) for side, length in dict(settings[key]).items() if length}
        for key in ("size", "crop_size")
        if key in settings
    }
    described = settings | sizes | {"resample": Image.Resampling(settings.get("resample", 2)).name.lower()}
    model_info = ", ".join(f"{key}={value}" for key, value in described.items())
    description = f"{type(processor).__name__}({model_info})"
    black, white = np.array(levels or (0, 1), dtype=np.float32)

    def resized(image: Image.Image) -> np.ndarray:
        return (_resized(processor, sizes, image) - black) / (white - black)

    # Most resize bytes, but DINOv3's resizes floats, and rounding those would move its features.
    noise = 255 * resized(Image.fromarray(np.random.default_rng(0).integers(256, size=(47, 59, 3), dtype=np.uint8)))
    if np.allclose(noise, np.rint(noise), atol=1e-3):
        return Transform(lambda image: np.rint(255 * resized(image)).astype(np.uint8), description)
    return Transform(resized, description, gives_floats=True)


def built(model: Any, processor: Any, backbone: Backbone) -> Built:
    from fsbench.methods.backbones.wrappers import TransformersFeatures

    own_size = _measured(processor, backbone.name)["size"]
    patch = getattr(getattr(model.config, "vision_config", model.config), "patch_size", 1)
    loading.require_whole_patches(patch if isinstance(patch, int) else 1, backbone.image_size, own_size)
    network = TransformersFeatures(model, interpolates=backbone.image_size != own_size)
    return Built(network, partial(_prepared, processor), size=own_size)


def _build(backbone: Backbone) -> Built:
    import torch
    import transformers

    from fsbench.methods.backbones.wrappers import CLASS_TOKEN_MODELS

    assert backbone.weights
    folder, state = backbone.weights.parent, loading.tensors(backbone)
    with _reading("it"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        saved_as = (config.architectures or [""])[0]
        kind = getattr(transformers, saved_as, None) if saved_as.endswith("WithProjection") else None
        kinds = kind or transformers.MODEL_MAPPING[type(config)]
        model, report = (kinds[0] if isinstance(kinds, tuple) else kinds).from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, dtype=torch.float32
        )
    # A classifier's file has the model under a prefix, which the library's report may keep.
    strays = sorted(key.removeprefix(f"{model.base_model_prefix}.") for key in report["unexpected_keys"])
    loading.require_used(strays, model.state_dict(), backbone)
    # The library fills what a file lacks with random values.
    unused = ("pooler.",) if backbone.architecture in CLASS_TOKEN_MODELS else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(f"it lacks the key {some(missing)}")
    return built(model, read_processor(folder, backbone.name), backbone)


def _prepared(processor: Any, image: Image.Image) -> Any:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _resized(processor: Any, sizes: dict[str, Any], image: Image.Image) -> np.ndarray:
    """-> [H,W,3], without the normalisation as far as the processor allows."""
    plain = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": False}
    return np.asarray(processor(image, return_tensors="pt", **plain, **sizes)["pixel_values"][0].permute(1, 2, 0))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Quietly, since a classifier's unused head would get a long report."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the library raises many kinds for files that it cannot use
        raise InputError(f"transformers cannot load {what}: {first_line(error).removesuffix('.')}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
