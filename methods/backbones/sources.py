"""From a `--backbone` value to a `Backbone`."""

from collections.abc import Callable
from dataclasses import replace

from fsbench.core.errors import InputError
from fsbench.datasets.resizing import SQUASH
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.backbones import dinov2, files, objects, open_clip_models, repositories, timm_models
from fsbench.methods.backbones.choice import Choice

# The first that knows the value answers. The last knows every value, if only to refuse it.
SOURCES: tuple[Callable[[Choice], Backbone | None], ...] = (
    objects.find,
    open_clip_models.find,
    files.find,
    dinov2.find,
    repositories.find,
    timm_models.find,
)

RESNET_18 = "resnet18.a1_in1k"
PRESET_BACKBONES = {
    "smoke": (RESNET_18, 32),
    "quick": (RESNET_18, 96),
    "small": (RESNET_18, 96),
    "paper": ("resnet50.a1_in1k", 224),
}


def find_backbone(choice: Choice, preset: str, image_size: int | None) -> Backbone:
    """The preset's own backbone runs at the preset's size. Any other, or a native one, runs at its own."""
    preset_name, preset_size = PRESET_BACKBONES[preset]
    choice = replace(choice, named=preset_name) if choice.named is None else choice
    backbone = next(filter(None, (find(choice) for find in SOURCES)))
    if choice.weights_key and not backbone.takes_weights_key:
        raise InputError(f"--weights-key chooses within a training script's file, which {backbone.name} is not.")
    preprocess = choice.preprocess or backbone.preprocess
    default_size = preset_size if (backbone.name, preprocess) == (preset_name, SQUASH) else backbone.image_size
    return replace(backbone, image_size=image_size or default_size, preprocess=preprocess)
