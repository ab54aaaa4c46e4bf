"""The small networks that the baselines train from scratch: images [B,3,H,W] in 0..1 -> features [B,width]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fsbench.methods.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD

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
        self.body = body.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width = width

    def forward(self, images: Tensor) -> Tensor:
        return self.body(self.standardise(images).contiguous(memory_format=torch.channels_last)).flatten(1)


def conv_block(inputs: int, filters: int, ceil_mode: bool) -> nn.Sequential:
    # Pooling before the ReLU is the same function as after it, on a quarter of the values.
    return nn.Sequential(
        nn.Conv2d(inputs, filters, 3, padding=1, bias=False),
        nn.BatchNorm2d(filters),
        nn.MaxPool2d(2, ceil_mode=ceil_mode),
        nn.ReLU(inplace=True),
    )


def _conv(blocks: int, grey: bool, ceil_mode: bool, image_size: int) -> Encoder:
    standardise = (
        Standardise([OMNIGLOT_MEAN], [OMNIGLOT_STD]) if grey else Standardise(IMAGENET_MEAN, IMAGENET_STD)
    )
    body = nn.Sequential(
        *(conv_block(64 if i else standardise.channels, 64, ceil_mode) for i in range(blocks))
    )
    side = -(-image_size // 2**blocks) if ceil_mode else image_size // 2**blocks
    return Encoder(standardise, body, 64 * side**2)


def _resnet(name: str) -> Encoder:
    from torchvision import models

    body = models.get_model(name)
    width, body.fc = body.fc.in_features, nn.Identity()
    return Encoder(Standardise(IMAGENET_MEAN, IMAGENET_STD), body, width)


_CONV_NETWORKS: dict[str, Callable[[int], Encoder]] = {
    "conv4": lambda size: _conv(4, False, False, size),
    "conv4-grey": lambda size: _conv(4, True, True, size),
    "conv5": lambda size: _conv(5, False, False, size),
}


def build_encoder(architecture: str, image_size: int) -> Encoder:
    if architecture in _CONV_NETWORKS:
        return _CONV_NETWORKS[architecture](image_size)
    return _resnet(architecture)
