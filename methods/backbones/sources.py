"""From a `--backbone` value to a `Backbone`, and those that `list` suggests."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fsbench.core.errors import InputError, no_effect
from fsbench.datasets.resizing import NATIVE, SQUASH, SQUASHING
from fsbench.methods.api.backbone import Backbone, unknown_normalisation
from fsbench.methods.backbones import feature_files, files, hub, objects, open_clip_models, repositories, timm_models
from fsbench.methods.backbones.loading import GELU, WITH_GELU
from fsbench.methods.backbones.networks import Choice

# The first that knows the value answers. The last knows every value, if only to refuse it.
SOURCES: tuple[Callable[[Choice], Backbone | None], ...] = (
    objects.find,
    feature_files.find,
    open_clip_models.find,
    files.find,
    files.find_dinov2,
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
    choice = of_preset(choice, preset)
    backbone = as_chosen(describe(choice), choice, preset, image_size)
    if choice.weights_key and not backbone.takes_weights_key:
        raise InputError(f"--weights-key chooses within a training script's file, which {backbone.name} is not.")
    return settled(backbone)


def of_preset(choice: Choice, preset: str) -> Choice:
    if choice.named is not None:
        return choice
    return replace(choice, named=PRESET_BACKBONES[preset][0], preprocess=choice.preprocess or SQUASH)


def describe(choice: Choice) -> Backbone:
    """As its source knows it. It may not be able to run yet."""
    if isinstance(choice.named, str) and choice.named.endswith(WITH_GELU):
        choice = replace(choice, named=choice.named.removesuffix(WITH_GELU), gelu=True)
    backbone = next(filter(None, (find(choice) for find in SOURCES)))
    if choice.gelu and backbone.activation != GELU:
        raise no_effect(WITH_GELU, f"on {backbone.name}")
    return backbone


def as_chosen(backbone: Backbone, choice: Choice, preset: str, image_size: int | None) -> Backbone:
    """Whatever the user leaves open is as its publishers have it."""
    preset_name, preset_size = PRESET_BACKBONES[preset]
    if backbone is choice.named:
        return replace(backbone, image_size=image_size or backbone.image_size)
    preprocess = choice.preprocess or (SQUASH if backbone.native == SQUASHING else NATIVE)
    size = image_size or (preset_size if (backbone.name, preprocess) == (preset_name, SQUASH) else backbone.image_size)
    chosen = replace(backbone, image_size=size, preprocess=preprocess, told=choice.normalisation)
    return replace(chosen, source=choice.named, is_recorded=choice.is_recorded)


def settled(backbone: Backbone) -> Backbone:
    """Refuses one that has two readings, or does not load whole, before anything stored can answer for it."""
    if len(backbone.normalisations) > 1 and not (backbone.told or backbone.is_recorded):
        is_timm = backbone.architecture.startswith("vit_") and "." not in backbone.architecture
        tag = f" Or name the weights that it is like, as in {backbone.architecture}.dino:FILE." if is_timm else ""
        tag += " In Python, those are pixel_mean= and pixel_std=." if backbone.weights is None else ""
        raise InputError(unknown_normalisation(backbone.name, backbone.normalisations) + tag)
    if backbone.weights and backbone.revision not in hub.PINNED.values() and not backbone.is_recorded:
        backbone.verify()
    return backbone


@dataclass(frozen=True)
class Suggestion:
    name: str
    image_size: int
    megabytes: int  # to download
    images_a_second: int
    trained_on: str
    scores: tuple[float, ...]  # SimpleShot's at 1 shot; a test holds them to results/reference/suggested
    extra: str = ""
    scored_with: str = ""  # what followed its name when the scores were measured


SUGGESTED = (
    Suggestion("resnet18.a1_in1k", 224, 47, 188, "ImageNet-1k", (70.5, 30.4, 47.3)),
    Suggestion("resnet50.a1_in1k", 224, 102, 15, "ImageNet-1k", (72.8, 28.8, 50.2)),
    Suggestion("facebook/dinov2-small", 224, 88, 7, "142M web images", (98.2, 43.4, 61.4), "transformers"),
    Suggestion("microsoft/resnet-50", 224, 102, 13, "ImageNet-1k", (73.1, 29.5, 48.1), "transformers"),
    Suggestion(
        "vit_base_patch16_clip_224.openai", 224, 599, 3, "400M web captions", (90.0, 56.2, 40.9), scored_with=WITH_GELU
    ),
)
