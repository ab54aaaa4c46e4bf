"""UMTRA's augmentations, of a batch [B,C,H,W] in 0..1."""

import math

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from fsbench.methods.toolkit.image_ops import on_device_of, on_some, resized_crop, warp
from fsbench.methods.toolkit.policies import affine_maps, auto_augment, colour_jitter, with_chance
from fsbench.methods.toolkit.views import shift

_MIN_AREA, _MAX_ASPECT, _CROP_TRIES = 0.64, 4 / 3, 10
_MAX_DEGREES = 15
_JITTER = (0.2, 0.2, 0.2, 0.05)


def drop_and_shift(images: Tensor, drop_chance: float, shift_share: float) -> Tensor:
    """For ink on a background of zeros."""
    kept = torch.rand(images.shape) >= drop_chance
    return shift(images * on_device_of(images, kept), round(shift_share * images.shape[-1]))


def auto_augment_and_shift(images: Tensor, shift_share: float) -> Tensor:
    """CIFAR's AutoAugment policy, then a flip, a crop, a turn and colour changes, then a shift."""
    count, side = len(images), images.shape[-1]
    everyone = torch.ones(count, dtype=torch.bool)
    views = auto_augment(v2.functional.to_dtype(images, torch.uint8, scale=True))
    views = on_some(views, with_chance(count, 0.5), lambda group: group.flip(3))
    views = on_some(views, everyone, resized_crop, *_crop_boxes(count, side))
    degrees = torch.empty(count).uniform_(-_MAX_DEGREES, _MAX_DEGREES)
    views = on_some(views, everyone, warp, affine_maps(np.full(count, "Rotate"), degrees, side, side))
    views = shift(colour_jitter(views, _JITTER, 1.0), round(shift_share * side))
    return v2.functional.to_dtype(views, images.dtype, scale=True)


def _crop_boxes(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Corners and sides [count,2] as RandomResizedCrop draws them: the first try that fits, or the whole image."""
    areas = side**2 * torch.empty(count, _CROP_TRIES).uniform_(_MIN_AREA, 1)
    aspects = torch.empty(count, _CROP_TRIES).uniform_(-math.log(_MAX_ASPECT), math.log(_MAX_ASPECT)).exp()
    tries = torch.stack([areas * aspects, areas / aspects], dim=2).sqrt().round()
    tries = torch.cat([tries, torch.full((count, 1, 2), side)], dim=1)
    sides = tries[torch.arange(count), (tries <= side).all(dim=2).byte().argmax(dim=1)]
    return (torch.rand(count, 2) * (side - sides + 1)).floor(), sides
