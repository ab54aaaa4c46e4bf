"""Image operations on a batch [B,3,H,W] of bytes, or of floats in 0..1, with a parameter [B,...] for each image.

Parameters are on the CPU, and nothing is read back from the images' device. Bytes round as they do in torchvision.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

Resampling = Literal["nearest", "bilinear", "bicubic"]

_CPU_PIECE = 2**18  # values


def on_some(images: Tensor, chosen: Tensor, operation: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
    """In place: the images that the CPU mask `chosen` [B] picks go through `operation`, with their parameters."""
    rows = chosen.nonzero().flatten()
    if not len(rows):
        return images
    # A CPU is several times faster on pieces that stay in its cache.
    for piece in rows.split(max(1, _CPU_PIECE // images[0].numel()) if images.is_cpu else len(rows)):
        index = on_device_of(images, piece)
        images[index] = operation(images.index_select(0, index), *(values[piece] for values in parameters))
    return images


def on_device_of(images: Tensor, values: Tensor) -> Tensor:
    """`values` on the images' device. A blocking copy would wait for all the work that CUDA has queued."""
    return values.to(images.device, non_blocking=images.is_cuda)


def full_scale(images: Tensor) -> int:
    return 1 if images.is_floating_point() else 255


def blend(images: Tensor, other: Tensor, factors: Tensor) -> Tensor:
    """Factor 0 gives `other` and 1 the image. Larger factors lead away from `other`."""
    mixed = (_real(images) - other).mul_(_each(images, factors)).add_(other)
    return mixed.clamp_(0, full_scale(images)).to(images.dtype)


def grey(images: Tensor) -> Tensor:
    """[B,1,H,W]"""
    return v2.functional.rgb_to_grayscale(images)


def brightness(images: Tensor, factors: Tensor) -> Tensor:
    return (_real(images) * _each(images, factors)).clamp_(0, full_scale(images)).to(images.dtype)


def contrast(images: Tensor, factors: Tensor) -> Tensor:
    return blend(images, _real(grey(images)).mean(dim=(1, 2, 3), keepdim=True), factors)


def saturation(images: Tensor, factors: Tensor) -> Tensor:
    return blend(images, _real(grey(images)), factors)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the colour wheel, which keeps each pixel's largest and smallest value."""
    values = images if images.is_floating_point() else v2.functional.to_dtype(images, scale=True)
    red, green, blue = values.split(1, dim=1)
    high, low = values.amax(dim=1, keepdim=True), values.amin(dim=1, keepdim=True)
    chroma = high - low
    # In sixths of a turn from red. Either way round, green or blue rises in the first, red falls in the second,
    # and the other of green and blue rises in the third.
    distance = (green - low).add_(blue - low).add_(high - red).div_(chroma.clamp(min=1e-12))
    angle = distance.copysign_(green - blue).div_(6).add_(_each(images, turns))
    # A channel is at its lowest within a sixth of its opposite colour, and at its highest beyond two sixths.
    offset = angle - on_device_of(images, torch.tensor([1 / 2, 5 / 6, 1 / 6]).view(3, 1, 1))
    shares = offset.sub_(offset.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return v2.functional.to_dtype(shares.mul_(chroma).add_(low), images.dtype, scale=True)


def sharpness(images: Tensor, factors: Tensor) -> Tensor:
    """Blend with a 3×3 smoothing in which the centre counts five times. The border stays."""
    values = _real(images)
    rows = values[..., :-2, :] + values[..., 1:-1, :] + values[..., 2:, :]
    smooth = values.clone()
    smooth[..., 1:-1, 1:-1].mul_(4).add_(rows[..., :-2]).add_(rows[..., 1:-1]).add_(rows[..., 2:]).div_(13)
    return blend(images, smooth if images.is_floating_point() else smooth.round_(), factors)


def posterise(images: Tensor, bits: Tensor) -> Tensor:
    if not images.is_floating_point():
        return images & _each(images, (256 - 2 ** (8 - bits.long())).byte())
    levels = _each(images, 2**bits)
    return (images * levels).floor_().clamp_(max=levels - 1).div_(levels)


def solarise(images: Tensor, thresholds: Tensor) -> Tensor:
    """Invert the values from the threshold up, which is on the images' own scale."""
    return torch.where(images >= _each(images, thresholds), full_scale(images) - images, images)


def autocontrast(images: Tensor, exact: bool = False) -> Tensor:
    """Stretch each channel that is not flat to the full range.

    In torchvision's order of arithmetic a whole result, such as 255, often falls one short. `exact` is nearer to PIL.
    """
    values, top = _real(images), full_scale(images)
    low, high = values.amin(dim=(2, 3), keepdim=True), values.amax(dim=(2, 3), keepdim=True)
    flat = low == high
    raised, span = values - low.masked_fill(flat, 0), (high - low).masked_fill(flat, top)
    stretched = raised.mul_(top).div_(span) if exact else raised.div_((span * (1 / top)).masked_fill(flat, 1))
    return stretched.clamp_(0, top).to(images.dtype)


def blur(images: Tensor, sigmas: Tensor, size: int) -> Tensor:
    """Floats through a Gaussian kernel of odd `size`, with mirrored borders."""
    weights = (-(((torch.arange(size) - size // 2) / sigmas[:, None]) ** 2) / 2).softmax(dim=1)
    # The far tails would make denormal numbers, which are slow on a CPU.
    weights = on_device_of(images, weights.masked_fill(weights < 1e-12, 0).repeat_interleave(images.shape[1], dim=0))
    planes = functional.pad(images, [size // 2] * 4, mode="reflect").flatten(0, 1)[None]
    for kernels in (weights[:, None, :, None], weights[:, None, None, :]):
        planes = functional.conv2d(planes, kernels, groups=len(weights))
    return planes.reshape(images.shape)


def resized_crop(images: Tensor, corners: Tensor, sides: Tensor) -> Tensor:
    """Enlarge a box of each image of bytes to the whole, bilinearly. Both [B,2] are x, y in pixels."""
    axes = []
    for corner, side, whole in zip(corners.T[..., None], sides.T[..., None], images.shape[:1:-1], strict=True):
        within = ((torch.arange(whole) + 0.5) * side / whole).clamp(min=0.5).minimum(side - 0.5)
        axes.append(on_device_of(images, 2 * (corner + within) / whole - 1))
    grid = torch.stack(torch.broadcast_tensors(axes[0][:, None, :], axes[1][:, :, None]), dim=3)
    return functional.grid_sample(images.float(), grid, align_corners=False).round_().byte()


def warp(images: Tensor, maps: Tensor, resampling: Resampling = "nearest", fill: tuple[int, ...] = (0,)) -> Tensor:
    """Resample as PIL does, whose cubic and borders are not grid_sample's.

    `maps` [B,2,3] take a pixel's (x, y, 1) to its source, in pixels from the image's centre.
    """
    height, width = images.shape[-2:]
    maps = on_device_of(images, maps)[..., None, None]
    xs, ys = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    sources = (maps[:, :, 0] * xs + maps[:, :, 2]) + maps[:, :, 1] * ys[:, None]
    x, y = sources.flatten(2).split(1, dim=1)
    inside = (x >= -width / 2) & (x < width / 2) & (y >= -height / 2) & (y < height / 2)
    planes = images.flatten(2) if resampling == "nearest" else _real(images).flatten(2)
    columns, across = _taps(x, width, resampling)
    rows, down = _taps(y, height, resampling)

    def along(row: Tensor) -> Tensor:
        start = row * width
        return _weighted([planes.gather(2, (start + column).expand_as(planes)) for column in columns], across)

    values = _weighted([along(row) for row in rows], down)
    if values.dtype != images.dtype:
        # PIL rounds down. The margin keeps float32's error from costing a flat area one level.
        values = values.add_(1e-3).clamp_(0, 255).byte()
    colour = on_device_of(images, torch.tensor(fill, dtype=images.dtype)[:, None])
    return torch.where(inside, values, colour).view(images.shape)


def _taps(positions: Tensor, side: int, resampling: Resampling) -> tuple[list[Tensor], list[Tensor]]:
    """On one axis, the pixels to read for each position from the centre, and their weights if there are several."""
    positions = positions + (side - 1) / 2
    if resampling == "nearest":
        return [positions.round_().clamp_(0, side - 1).long()], []
    before = positions.floor()
    past = positions - before
    steps, weights = [0, 1], [1 - past, past]
    if resampling == "bicubic":  # Keys' kernel with a = -1
        outer = [-past * (1 - past) * weight for weight in weights]
        steps, weights = [0, 1, -1, 2], [weights[0] - outer[0], weights[1] - outer[1], *outer]
    return [(before + step).clamp_(0, side - 1).long() for step in steps], weights


def _weighted(terms: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Overwrites the first term."""
    total = terms[0].mul_(weights[0]) if weights else terms[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total.addcmul_(term, weight)
    return total


def _real(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images.float()


def _each(images: Tensor, values: Tensor) -> Tensor:
    return on_device_of(images, values.view(-1, 1, 1, 1))
