"""From a `--backbone` value to a `Backbone`, and those that `list` suggests."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from fsbench.core.errors import InputError
from fsbench.core.log import log_level
from fsbench.datasets.resizing import PREPROCESSING, SQUASH
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.backbones import dinov2, files, objects, open_clip_models, repositories, timm_models
from fsbench.methods.backbones.networks import Choice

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
SCORED_ON = {"vgg-flower": "Flowers", "aircraft": "Aircraft", "dtd": "Textures"}


def find_backbone(choice: Choice, preset: str, image_size: int | None) -> Backbone:
    """With none named, it is the preset's, on squashed images of the preset's size."""
    preset_name, preset_size = PRESET_BACKBONES[preset]
    if choice.named is None:
        choice = replace(choice, named=preset_name, preprocess=choice.preprocess or SQUASH)
    backbone = next(filter(None, (find(choice) for find in SOURCES)))
    if choice.weights_key and not backbone.takes_weights_key:
        raise InputError(f"--weights-key chooses within a training script's file, which {backbone.name} is not.")
    preprocess = choice.preprocess or backbone.preprocess
    size = image_size or (preset_size if (backbone.name, preprocess) == (preset_name, SQUASH) else backbone.image_size)
    source = backbone.source if backbone is choice.named else choice.named
    return replace(backbone, image_size=size, preprocess=preprocess, source=source)


def find_again(choice: Choice, preset: str, image_size: int | None, recorded: str) -> Backbone:
    """A source can be read in several ways. This is the one whose `digest` or `features_key` was recorded, if any."""

    def readings() -> Iterator[Backbone]:
        with suppress(InputError):
            yield find_backbone(choice, preset, image_size)
        others = [choice.named, *(files.plain_readings(choice) if isinstance(choice.named, str) else ())]
        for other, preprocess in product(others, [choice.preprocess] if choice.preprocess else PREPROCESSING):
            with suppress(InputError):
                found = find_backbone(replace(choice, named=other, preprocess=preprocess), preset, image_size)
                yield found if choice.named is None else replace(found, source=choice.named)

    with log_level(logging.ERROR):  # the hash settles whatever is in doubt
        found = next((one for one in readings() if recorded in (one.digest, one.features_key)), None)
    return found or find_backbone(choice, preset, image_size)


@dataclass(frozen=True)
class Suggestion:
    name: str
    image_size: int
    megabytes: int  # to download
    images_a_second: int
    trained_on: str
    scores: tuple[float, ...]  # SimpleShot's at 1 shot; a test holds them to results/reference/suggested
    extra: str = ""


SUGGESTED = (
    Suggestion("resnet18.a1_in1k", 96, 47, 188, "ImageNet-1k", (59.0, 28.8, 50.7)),
    Suggestion("resnet50.a1_in1k", 224, 102, 15, "ImageNet-1k", (71.4, 31.9, 51.1)),
    Suggestion("facebook/dinov2-small", 224, 88, 7, "142M web images", (98.4, 45.5, 60.4)),
    Suggestion("microsoft/resnet-50", 224, 102, 13, "ImageNet-1k", (73.1, 29.5, 48.1), "transformers"),
    Suggestion("vit_base_patch16_clip_224.openai", 224, 599, 3, "400M web captions", (90.0, 56.2, 40.9)),
)
