"""The vision models of the transformers library. Code in a repository is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.names import some
from fsbench.datasets.resizing import Resizing, Transform
from fsbench.methods.api.backbone import Backbone, TextTower
from fsbench.methods.backbones.hub import download, read_config
from fsbench.methods.backbones.networks import require_extra

CLIP = "clip"
_VOCABULARY = ("vocab.json", "merges.txt")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_GEOMETRY = ("size", "crop_pct", "crop_size", "resample")


def require_usable(folder: Path, name: str) -> None:
    if not any((folder / file).is_file() for file in _PROCESSOR_FILES):
        raise InputError(
            f"{name} has no {_PROCESSOR_FILES[0]}, so it is no vision model, or its normalisation is unknown. If it is "
            "yours, save its image processor beside it, with save_pretrained."
        )
    require_extra("transformers", "transformers", name)


def in_folder(name: str, weights: Path) -> Backbone:
    folder = weights.parent
    key = digest([read_config(folder / file) for file in ("config.json", *_PROCESSOR_FILES)])
    size = cached_json("backbones", key, lambda: native_size(read_processor(folder, name), name))
    native = Resizing(key, lambda side: transform(read_processor(folder, name), size, side))
    kind = read_config(folder / "config.json")["model_type"]
    has_text = kind == CLIP and any((folder / file).is_file() for file in ("tokenizer.json", _VOCABULARY[0]))
    return Backbone(
        name, kind, _load, weights, size, (), native=native, load_text_tower=text_tower if has_text else None
    )


def text_tower(backbone: Backbone, repository: str | None = None) -> TextTower:
    """A `repository`'s vocabulary is fetched only now, since few runs need it."""
    from fsbench.methods.backbones.wrappers import TransformersTower

    assert backbone.weights
    vocabulary = backbone.weights
    for file in _VOCABULARY if repository else ():
        vocabulary = download(str(repository), backbone.name, [file])
    with _reading("it"):
        return TransformersTower(backbone.weights.parent, vocabulary.parent)


def read_processor(source: Path | str, name: str) -> Any:
    from transformers import AutoImageProcessor

    with _reading(f"the image processor of {name}"):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, local_files_only=True)


def native_size(processor: Any, name: str) -> int:
    with _reading(f"the image processor of {name}"):
        shapes = {_resized(processor, {}, Image.new("RGB", shape)).shape for shape in ((64, 48), (48, 64))}
    (shape, *others) = shapes
    if others or shape != (shape[0], shape[0], 3):
        raise InputError(f"The image processor of {name} does not make squares of one size, which fsbench needs.")
    return int(shape[0])


def transform(processor: Any, own_size: int, size: int) -> Transform:
    """At another size than its own, it keeps its proportions."""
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
    # Most resize bytes, but DINOv3's resizes floats, and rounding those would move its features.
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(47, 59, 3), dtype=np.uint8))
    levels = 255 * _resized(processor, sizes, noise)
    if np.allclose(levels, np.rint(levels), atol=1e-3):
        return Transform(lambda image: np.rint(255 * _resized(processor, sizes, image)).astype(np.uint8), description)
    return Transform(partial(_resized, processor, sizes), description, gives_floats=True)


def network(model: Any, processor: Any, size: int, own_size: int) -> Any:
    """`model`, from images in 0..1 to features."""
    from torch import nn

    from fsbench.methods.api.extractor import Standardise
    from fsbench.methods.backbones.wrappers import TransformersFeatures

    patch = getattr(getattr(model.config, "vision_config", model.config), "patch_size", 1)
    if size != own_size and isinstance(patch, int) and size % patch:
        raise InputError(f"--image-size must be a multiple of its {patch}-pixel patches, and {size} is not")
    # The processor's own route from bytes, as one mean and deviation.
    with _reading("its image processor"):
        black, white = (
            processor(Image.new("RGB", (own_size, own_size), colour), return_tensors="pt")["pixel_values"][0]
            .double()
            .mean(dim=(1, 2))
            for colour in ("black", "white")
        )
    # -black would record a mean of zero as -0.0.
    mean, std = ((values / (white - black)).round(decimals=7).tolist() for values in (0 - black, 1))
    return nn.Sequential(Standardise(mean, std), TransformersFeatures(model, interpolates=size != own_size))


def _load(backbone: Backbone) -> Any:
    import torch
    import transformers

    from fsbench.methods.backbones.wrappers import CLASS_TOKEN_MODELS

    assert backbone.weights
    folder = backbone.weights.parent
    saved_as = (read_config(folder / "config.json").get("architectures") or [""])[0]
    kind = getattr(transformers, saved_as, None) if saved_as.endswith("WithProjection") else transformers.AutoModel
    with _reading("it"):
        model, report = (kind or transformers.AutoModel).from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, output_loading_info=True, dtype=torch.float32
        )
    # The library fills what a file lacks with random values.
    unused = ("pooler.",) if backbone.architecture in CLASS_TOKEN_MODELS else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(f"it lacks the key {some(missing)}")
    processor = read_processor(folder, backbone.name)
    return network(model, processor, backbone.image_size, native_size(processor, backbone.name))


def _resized(processor: Any, sizes: dict[str, Any], image: Image.Image) -> np.ndarray:
    """-> [H,W,3] in 0..1."""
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
