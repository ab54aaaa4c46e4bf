"""The small networks that the baselines train from scratch: images [B,3,H,W] in 0..1 -> features [B,width]."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision import models

from fsbench.core.device import in_mixed_precision
from fsbench.methods.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from fsbench.methods.runtime.distributed import divided

FILTERS = 64
OMNIGLOT_MEAN, OMNIGLOT_STD = 0.92206, 0.08426


class Standardise(nn.Module):
    """With a single mean, the three channels are averaged into one."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.channels = len(mean)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.channels == 1:
            images = images.mean(dim=-3, keepdim=True)
        return (images - self.mean) / self.std


class Encoder(nn.Module):
    def __init__(self, standardise: Standardise, body: nn.Module, width: int) -> None:
        super().__init__()
        self.standardise = standardise
        self.body = body.to(memory_format=torch.channels_last)
        self.width = width

    def forward(self, images: Tensor) -> Tensor:
        return divided(self._features, images, batch_norm=True)

    def _features(self, images: Tensor) -> Tensor:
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


def resnet_input(cnaps_stem: bool) -> Standardise:
    return Standardise([0.5] * 3, [0.5] * 3) if cnaps_stem else Standardise(IMAGENET_MEAN, IMAGENET_STD)


def build_encoder(architecture: str, image_size: int) -> Encoder:
    """`architecture` is one of `fsbench.methods.families.encoder_method.Architecture`."""
    family, *variants = architecture.split("-")
    imagenet = Standardise(IMAGENET_MEAN, IMAGENET_STD)
    if family.startswith("resnet"):
        resnet = models.get_model(family)
        width, resnet.fc = resnet.fc.in_features, nn.Identity()
        if "cnaps" in variants:
            resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 5, stride=2, padding=1, bias=False), nn.Identity()
        return Encoder(resnet_input("cnaps" in variants), resnet, width)
    blocks, ceil_mode = int(family.removeprefix("conv")), "ceil" in variants
    standardise = Standardise([OMNIGLOT_MEAN], [OMNIGLOT_STD]) if "grey" in variants else imagenet
    body = [conv_block(FILTERS if i else standardise.channels, FILTERS, ceil_mode) for i in range(blocks)]
    side = math.ceil(image_size / 2**blocks) if ceil_mode else image_size // 2**blocks
    return Encoder(standardise, nn.Sequential(*body), FILTERS * side**2)


def mlp_head(*widths: int, last_norm: bool = False, last_affine: bool = True) -> nn.Sequential:
    """Bias-free linear layers, with batch norm and a ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=False))
    if last_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=last_affine))
    return nn.Sequential(*layers)
