"""Random views of a batch of images [B,3,H,W] in 0..1, each image with its own draw."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.toolkit.image_ops import grey, on_device_of, on_some
from fsbench.methods.toolkit.policies import colour_jitter, with_chance
from fsbench.methods.toolkit.settings import ViewSettings

_MAX_ASPECT = 4 / 3
# At distortion 1: radians, shear, and shares of half the image's side.
_TURN, _SHEAR, _SHIFT, _ZOOM_OUT, _WARP = 0.25, 0.25, 0.12, 0.25, 0.1
_WARP_GRID = 4


def weak_view(images: Tensor, settings: ViewSettings) -> Tensor:
    """A resized crop and a flip, with any distortion, in one resampling."""
    count = len(images)
    area = settings.min_crop + (1 - settings.min_crop) * torch.rand(count)
    # Only aspects whose crop fits inside the image.
    aspect = (_symmetric(count) * (-area.log()).clamp(max=math.log(_MAX_ASPECT))).exp()
    sides = torch.stack([area * aspect, area / aspect], dim=1).sqrt()
    centre = _symmetric(count, 2) * (1 - sides)
    if settings.flip:
        sides[:, 0] *= _symmetric(count).sign()
    matrix = torch.diag_embed(sides)
    strength = settings.distortion
    if strength:
        turn, shear = strength * _TURN * _symmetric(count), strength * _SHEAR * _symmetric(count)
        rows = [turn.cos(), shear - turn.sin(), turn.sin(), turn.cos()]
        zoom = 1 + strength * _ZOOM_OUT * torch.rand(count, 1, 1)
        matrix = zoom * matrix @ torch.stack(rows, dim=1).view(count, 2, 2)
        centre += strength * _SHIFT * _symmetric(count, 2)
    maps = on_device_of(images, torch.cat([matrix, centre[..., None]], dim=2))
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    if strength:
        coarse = on_device_of(images, strength * _WARP * torch.randn(count, 2, _WARP_GRID, _WARP_GRID))
        grid += functional.interpolate(coarse, images.shape[-2:], mode="bilinear", align_corners=True).permute(
            0, 2, 3, 1
        )
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def strong_view(images: Tensor, settings: ViewSettings) -> Tensor:
    """A weak view, then colour jitter and greyscale."""
    views = colour_jitter(weak_view(images, settings), settings.jitter, settings.jitter_chance)
    return on_some(views, with_chance(len(views), settings.grey_chance), grey)


def shift(images: Tensor, pixels: int) -> Tensor:
    """Move each image by up to `pixels` on both axes, filling with zeros."""
    height, width = images.shape[-2:]
    padded = functional.pad(images, [pixels] * 4)
    corners = torch.randint(2 * pixels + 1, (len(images), 2))
    top, left = on_device_of(images, corners).T[..., None, None, None]
    rows, columns = (torch.arange(side, device=images.device) for side in (height, width))
    index = (top + rows[:, None]) * padded.shape[-1] + (left + columns)
    return padded.flatten(2).gather(2, index.flatten(2).expand(-1, images.shape[1], -1)).view(images.shape)


def mask_patches(images: Tensor, patch: int, share: float, spread: float = 0.0, fill: Tensor | float = 0.0) -> Tensor:
    """Set a random share of each image's square patches to `fill`. The share is uniform in `share` ± `spread`."""
    side = math.ceil(images.shape[-1] / patch)
    ranks = torch.rand(len(images), side * side).argsort(dim=1)
    masked: Tensor | int = round(share * side * side)
    if spread:
        masked = ((share + spread * _symmetric(len(images), 1)) * side * side).round()
    kept = on_device_of(images, (ranks >= masked).view(-1, 1, side, side))
    kept = kept.repeat_interleave(patch, dim=2).repeat_interleave(patch, dim=3)
    return torch.where(kept[..., : images.shape[-2], : images.shape[-1]], images, fill)


def _symmetric(*shape: int) -> Tensor:
    return 2 * torch.rand(shape) - 1
