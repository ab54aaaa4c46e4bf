"""The RandAugment of BECLR's code: timm's "rand-n2-p0.5-m10-mstd0.5". torchvision's has other operations and scales."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.methods.backbones.encoders import IMAGENET_MEAN
from fsbench.methods.toolkit.image_ops import autocontrast, blend, on_device_of, on_some, warp
from fsbench.methods.toolkit.policies import (
    BLENDS,
    COLOUR_OPERATIONS,
    WARPS,
    Operations,
    affine_maps,
    named,
    recolour,
    with_chance,
)

_FILL = tuple(round(255 * value) for value in IMAGENET_MEAN)


def _luma(images: Tensor) -> Tensor:
    """[B,1,H,W]: PIL's grey, which rounds to the nearest byte. torchvision's rounds down."""
    red, green, blue = images.float().split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()


def _solarise_add(images: Tensor, amounts: Tensor) -> Tensor:
    return images + (images < 128) * on_device_of(images, amounts.byte().view(-1, 1, 1, 1))


_OPERATIONS: Operations = {
    **COLOUR_OPERATIONS,
    "AutoContrast": lambda images, _: autocontrast(images, exact=True),
    "Color": lambda images, factors: blend(images, _luma(images), factors),
    "Contrast": lambda images, factors: blend(images, _luma(images).mean(dim=(2, 3), keepdim=True).round(), factors),
    "SolarizeAdd": _solarise_add,
}


def timm_rand_augment(images: Tensor) -> Tensor:
    """[B,3,H,W] in 0..1 -> the same shape. Two operations, each with chance 0.5, at full magnitude less some noise."""
    count, choices = len(images), np.array([*_OPERATIONS, *WARPS])
    views = (255 * images).round_().clamp_(0, 255).byte()
    for picks in torch.randint(len(choices), (2, count)):
        names = np.where(with_chance(count, 0.5).numpy(), choices[picks.numpy()], "Identity")
        levels = (1 + 0.05 * torch.randn(count)).clamp(0, 1)
        _operate(views, names, levels, signs=1 - 2 * with_chance(count, 0.5), cubic=with_chance(count, 0.5))
    return views.to(images.dtype).div_(255)


def _operate(images: Tensor, names: NDArray[np.str_], levels: Tensor, signs: Tensor, cubic: Tensor) -> None:
    """In place, on bytes. The others are [B]: levels are in 0..1, and only warps have a sign and a resampling."""
    height, width = images.shape[-2:]
    amounts = torch.where(named(names, *BLENDS), 0.1 + 1.8 * levels, 0)
    for name, most in {"Posterize": 4, "Solarize": 256, "SolarizeAdd": 110}.items():
        amounts += named(names, name) * (most * levels).floor()
    for name, most_moved in zip(WARPS, (30, 0.3, 0.3, -0.45 * width, -0.45 * height), strict=True):
        amounts += named(names, name) * most_moved * levels * signs
    recolour(images, names, amounts, _OPERATIONS)
    warped, maps = named(names, *WARPS), affine_maps(names, amounts, height, width)
    on_some(images, warped & ~cubic, partial(warp, resampling="bilinear", fill=_FILL), maps)
    on_some(images, warped & cubic, partial(warp, resampling="bicubic", fill=_FILL), maps)
