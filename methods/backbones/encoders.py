"""The small networks that the baselines train from scratch: images [B,3,H,W] in 0..1 -> features [B,width]."""

import math

import torch
from torch import Tensor, nn

from fsbench.core.device import in_mixed_precision
from fsbench.methods.api.extractor import Standardise

FILTERS = 64
_IMAGENET = IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OMNIGLOT = (0.92206,), (0.08426,)


class Encoder(nn.Module):
    """`architecture` is one of those that the setting `network` offers."""

    def __init__(self, architecture: str, image_size: int) -> None:
        super().__init__()
        family, *variants = architecture.split("-")
        if family.startswith("resnet"):
            from torchvision import models  # slow to import

            body = models.get_model(family)
            self.standardise = resnet_input("cnaps" in variants, "unit" in variants)
            self.width, body.fc = int(body.fc.in_features), nn.Identity()
            if "cnaps" in variants:
                body.conv1, body.maxpool = nn.Conv2d(3, 64, 5, stride=2, padding=1, bias=False), nn.Identity()
        else:
            blocks, ceil_mode = int(family.removeprefix("conv")), "ceil" in variants
            self.standardise = Standardise(*_OMNIGLOT if "grey" in variants else _IMAGENET)
            inputs = [self.standardise.channels] + [FILTERS] * (blocks - 1)
            body = nn.Sequential(*(conv_block(count, FILTERS, ceil_mode) for count in inputs))
            self.width = FILTERS * (math.ceil(image_size / 2**blocks) if ceil_mode else image_size // 2**blocks) ** 2
        self.body = body.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.standardise(images).contiguous(memory_format=torch.channels_last)
        return in_mixed_precision(self.body, inputs).flatten(1)


def conv_block(inputs: int, filters: int, ceil_mode: bool) -> nn.Sequential:
    # Pooling before the ReLU is the same function as after it, on a quarter of the values.
    return nn.Sequential(
        nn.Conv2d(inputs, filters, 3, padding=1, bias=False),
        nn.BatchNorm2d(filters),
        nn.MaxPool2d(2, ceil_mode=ceil_mode),
        nn.ReLU(inplace=True),
    )


def resnet_input(cnaps_stem: bool, unit_range: bool = False) -> Standardise:
    if unit_range:
        return Standardise([0.0] * 3, [1.0] * 3)
    return Standardise([0.5] * 3, [0.5] * 3) if cnaps_stem else Standardise(*_IMAGENET)
