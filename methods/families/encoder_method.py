"""What the methods that train an image encoder from scratch share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fsbench.core.errors import InputError
from fsbench.methods.backbones.finding import find_resnet
from fsbench.methods.base import ForeignLayout
from fsbench.methods.families.trainable import NetworkMethod, OptimiserSettings

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.methods.runtime.pixels import PixelSource

# Conv networks have 64 filters a block. "grey" reads one channel, and "ceil" rounds sizes up when pooling.
Architecture = Literal[
    "conv4",
    "conv4-grey",
    "conv4-grey-ceil",
    "conv5",
    "resnet18",
    "resnet18-cnaps",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
]

CHARACTER_NETWORK = {"image_size": 28, "network": "conv4-grey-ceil"}
CPU_PHOTO_NETWORK = {"image_size": 32, "network": "conv4"}


@dataclass(frozen=True)
class EncoderSettings(OptimiserSettings):
    network: Architecture = "conv5"


def check_image_size(architecture: str, image_size: int) -> None:
    smallest = 32 if architecture == "conv5" else 16
    if image_size < smallest:
        raise InputError(f"{architecture} needs --image-size {smallest} or more, not {image_size}.")


class EncoderMethod(NetworkMethod):
    """`network["encoder"]` gives the features. Parts that only training needs are not stored."""

    _mixes_precision = True
    settings: Any

    def build(self) -> None:
        from torch import nn

        from fsbench.methods.networks.encoders import build_encoder

        self.encoder = build_encoder(self.settings.network, self.image_size)
        self.network = nn.ModuleDict({"encoder": self.encoder}).to(self.device)

    def embed(self, images: Tensor, state: Any) -> Tensor:
        return self.encoder(images)

    def _pixels(self, images: Images) -> PixelSource:
        from fsbench.methods.runtime.pixels import PixelSource

        return PixelSource.for_training(images, self.image_size, self.device)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        check_image_size(settings.network, image_size)

    @classmethod
    def _encoder_architecture(cls, settings: Any) -> str:
        return str(settings.network)

    @classmethod
    def _describe_foreign(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """A ResNet under any prefix, as SimCLR, SwAV and BECLR weights are published."""
        prefix, resnet = find_resnet(shapes) or ("", None)
        if resnet is None:
            raise InputError("it is neither an fsbench checkpoint nor a standard ResNet's state dict")
        parts = {key.removeprefix(prefix).partition(".")[0] for key in shapes if key.startswith(prefix)}
        heads = tuple(f"{part}." for part in parts - {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"})
        return ForeignLayout(prefix, "encoder.body.", {"network": resnet}, image_size=224, ignored=heads)
