"""The small networks that the baselines train from scratch: images [B,3,H,W] in 0..1 -> features [B,width]."""

import math

import torch
from torch import Tensor, nn

from fsbench.core.device import in_mixed_precision
from fsbench.methods.api.backbone import IMAGENET, normalisation_of_encoder
from fsbench.methods.api.extractor import Standardise

FILTERS = 64
IMAGENET_MEAN, IMAGENET_STD = IMAGENET


class Encoder(nn.Module):
    """`architecture` is one of those that the setting `network` offers."""

    def __init__(self, architecture: str, image_size: int) -> None:
        super().__init__()
        family, *variants = architecture.split("-")
        self.standardise = Standardise(*normalisation_of_encoder(architecture))
        if family.startswith("resnet"):
            from torchvision import models  # slow to import

            body = models.get_model(family)
            self.width, body.fc = int(body.fc.in_features), nn.Identity()
            if "cnaps" in variants:
                body.conv1, body.maxpool = nn.Conv2d(3, 64, 5, stride=2, padding=1, bias=False), nn.Identity()
        else:
            blocks, ceil_mode = int(family.removeprefix("conv")), "ceil" in variants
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
