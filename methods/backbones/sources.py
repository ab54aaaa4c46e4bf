"""From a `--backbone` value to a `Backbone`."""

from collections.abc import Callable
from dataclasses import replace

from fsbench.methods.api.backbone import Backbone
from fsbench.methods.backbones import dinov2, files, timm_models

# The first that knows the value answers. The last knows every value, if only to refuse it.
SOURCES: tuple[Callable[[str], Backbone | None], ...] = (files.find, dinov2.find, timm_models.find)

RESNET_18 = "resnet18.a1_in1k"
PRESET_BACKBONES = {
    "smoke": (RESNET_18, 32),
    "quick": (RESNET_18, 96),
    "small": (RESNET_18, 96),
    "paper": ("resnet50.a1_in1k", 224),
}


def find_backbone(named: str | None, preset: str, image_size: int | None) -> Backbone:
    """The preset's own backbone runs at the preset's size, and any other at the size it was trained on."""
    preset_name, preset_size = PRESET_BACKBONES[preset]
    backbone = next(filter(None, (find(named or preset_name) for find in SOURCES)))
    default_size = preset_size if backbone.name == preset_name else backbone.image_size
    return replace(backbone, image_size=image_size or default_size)
