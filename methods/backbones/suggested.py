"""The backbones that `fsbench list backbones` suggests. docs/backbones.md says how they were measured."""

from dataclasses import dataclass

SCORED_ON = {"vgg-flower": "Flowers", "aircraft": "Aircraft", "dtd": "Textures"}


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
