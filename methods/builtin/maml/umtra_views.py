"""UMTRA's augmentations, of a batch [B,C,H,W] in 0..1."""

import torch
from torch import Tensor
from torchvision.transforms import v2

from fsbench.methods.toolkit.views import shift, sometimes


def drop_and_shift(images: Tensor, drop_chance: float, shift_share: float) -> Tensor:
    """For ink on a background of zeros."""
    kept = torch.rand(images.shape) >= drop_chance
    return shift(images * kept.to(images.device), round(shift_share * images.shape[-1]))


def auto_augment_and_shift(images: Tensor, shift_share: float) -> Tensor:
    """CIFAR's AutoAugment policy, then a flip, a crop, a turn and colour changes, then a shift."""
    side = images.shape[-1]
    transform = v2.Compose(
        [
            v2.ToDtype(torch.uint8, scale=True),
            v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
            v2.RandomHorizontalFlip(),
            v2.RandomResizedCrop(side, scale=(0.64, 1.0)),
            v2.RandomRotation(15),
            v2.ColorJitter(0.2, 0.2, 0.2, 0.05),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    return shift(sometimes(images.clone(), transform, 1.0), round(shift_share * side))
