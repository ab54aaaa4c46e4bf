"""torchvision's random colour changes and augmentation policies, in place on a batch [B,3,H,W].

torchvision makes one draw for a whole batch. Here each image has its own, from torch's CPU generator, and the images
that drew the same operation go through it together.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms import v2

from fsbench.methods.backbones.encoders import IMAGENET_MEAN
from fsbench.methods.toolkit import image_ops
from fsbench.methods.toolkit.image_ops import autocontrast, blend, on_device_of, on_some, warp

Operations = Mapping[str, Callable[[Tensor, Tensor], Tensor]]
# By torchvision's names. Each takes images and their amounts [B].
COLOUR_OPERATIONS: Operations = {
    "Brightness": image_ops.brightness,
    "Contrast": image_ops.contrast,
    "Color": image_ops.saturation,
    "Sharpness": image_ops.sharpness,
    "Posterize": image_ops.posterise,
    "Solarize": image_ops.solarise,
    "AutoContrast": lambda images, _: image_ops.autocontrast(images),
    "Equalize": lambda images, _: v2.functional.equalize(images),
    "Invert": lambda images, _: v2.functional.invert(images),
}
WARPS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
BLENDS = ("Brightness", "Contrast", "Color", "Sharpness")
_FILL = tuple(round(255 * value) for value in IMAGENET_MEAN)


def with_chance(count: int, chance: Tensor | float) -> Tensor:
    return torch.rand(count) < chance


def colour_jitter(images: Tensor, strengths: Sequence[float], chance: float) -> Tensor:
    """ColorJitter: brightness, contrast, saturation and hue, in an order of each image's own."""
    chosen = with_chance(len(images), chance)
    if not chosen.any():
        return images
    amounts = torch.tensor([1, 1, 1, 0]) + torch.tensor(strengths) * torch.empty(len(images), 4).uniform_(-1, 1)
    operations = (image_ops.brightness, image_ops.contrast, image_ops.saturation, image_ops.hue)
    for due in torch.rand(len(images), 4).argsort(dim=1).T:
        for kind, operation in enumerate(operations):
            if strengths[kind]:
                on_some(images, chosen & (due == kind), operation, amounts[:, kind])
    return images


def rand_augment(images: Tensor) -> Tensor:
    """RandAugment(2, 10): two operations, at magnitude 10 of 30."""
    steps = [(name, 1.0, 10) for name in v2.RandAugment._AUGMENTATION_SPACE]
    for picks in torch.randint(len(steps), (2, len(images))):
        _take_steps(images, steps, picks, bins=31)
    return images


def auto_augment(images: Tensor) -> Tensor:
    """AutoAugment's CIFAR10 policy: one of 25 pairs of operations."""
    pairs = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)._policies
    picks = torch.randint(len(pairs), (len(images),))
    for steps in zip(*pairs, strict=True):
        _take_steps(images, steps, picks, bins=10)
    return images


def recolour(images: Tensor, names: NDArray[np.str_], amounts: Tensor, operations: Operations) -> None:
    """Give each image the operation that it names [B], if that is one of `operations`."""
    for name, operation in operations.items():
        on_some(images, named(names, name), operation, amounts)


def affine_maps(names: NDArray[np.str_], amounts: Tensor, height: int, width: int) -> Tensor:
    """[B,2,3] for `warp`. Amounts are degrees anticlockwise, slopes from the top left, or pixels right or down."""
    degrees, shear_x, shear_y, right, down = (amounts * named(names, name) for name in WARPS)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    entries = [cos, shear_x - sin, shear_x * height / 2 - right, shear_y + sin, cos, shear_y * width / 2 - down]
    return torch.stack(entries, dim=1).view(-1, 2, 3)


def named(names: NDArray[np.str_], *wanted: str) -> Tensor:
    return torch.from_numpy(np.isin(names, wanted))


def _take_steps(images: Tensor, steps: Sequence[tuple[str, float, int | None]], picks: Tensor, bins: int) -> None:
    """Each image takes the step that it picked [B]: an operation's name, its chance, and one of `bins` magnitudes."""
    height, width = images.shape[-2:]
    table = []
    for name, chance, level in steps:
        scale, signed = (v2.RandAugment._AUGMENTATION_SPACE | v2.AutoAugment._AUGMENTATION_SPACE)[name]
        magnitudes = scale(bins, height, width)
        magnitude = 0.0 if magnitudes is None else float(magnitudes[level])
        if name == "Solarize":
            magnitude *= image_ops.full_scale(images)
        table.append((chance, int(magnitude) if name.startswith("Translate") else magnitude, signed))
    chances, amounts, signed = torch.tensor(table)[picks].T
    names = np.array([name for name, _, _ in steps])[picks.numpy()]
    names = np.where(with_chance(len(images), chances).numpy(), names, "Identity")
    amounts = torch.where(with_chance(len(images), signed / 2), -amounts, amounts) + named(names, *BLENDS)
    recolour(images, names, amounts, COLOUR_OPERATIONS)
    on_some(images, named(names, *WARPS), image_ops.warp, affine_maps(names, amounts, height, width))


def _luma(images: Tensor) -> Tensor:
    """[B,1,H,W]: PIL's grey, which rounds to the nearest byte. torchvision's rounds down."""
    red, green, blue = images.float().split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()


def _solarise_add(images: Tensor, amounts: Tensor) -> Tensor:
    return images + (images < 128) * on_device_of(images, amounts.byte().view(-1, 1, 1, 1))


_TIMM_OPERATIONS: Operations = {
    **COLOUR_OPERATIONS,
    "AutoContrast": lambda images, _: autocontrast(images, exact=True),
    "Color": lambda images, factors: blend(images, _luma(images), factors),
    "Contrast": lambda images, factors: blend(images, _luma(images).mean(dim=(2, 3), keepdim=True).round(), factors),
    "SolarizeAdd": _solarise_add,
}


def timm_rand_augment(images: Tensor) -> Tensor:
    """BECLR's, timm's "rand-n2-p0.5-m10-mstd0.5", on floats. torchvision's has other operations and scales."""
    count, choices = len(images), np.array([*_TIMM_OPERATIONS, *WARPS])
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
    recolour(images, names, amounts, _TIMM_OPERATIONS)
    warped, maps = named(names, *WARPS), affine_maps(names, amounts, height, width)
    on_some(images, warped & ~cubic, partial(warp, resampling="bilinear", fill=_FILL), maps)
    on_some(images, warped & cubic, partial(warp, resampling="bicubic", fill=_FILL), maps)
