"""Fast operations on one full-size PIL image. torchvision's would take most of a training step's time."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional

_JITTER = transforms.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.2)


def jittered(image: Image.Image) -> Image.Image:
    order, *factors = _JITTER.get_params(_JITTER.brightness, _JITTER.contrast, _JITTER.saturation, _JITTER.hue)
    changes = brightened, contrasted, functional.adjust_saturation, hue_turned
    for number in order.tolist():
        if number < 2 or image.mode != "L":
            image = changes[number](image, factors[number])
    return image


def brightened(image: Image.Image, factor: float, pivot: int = 0) -> Image.Image:
    """Each level's distance from `pivot` grows by `factor`."""
    levels = pivot + np.float32(factor) * np.arange(-pivot, 256 - pivot, dtype=np.float32)
    return image.point(levels.clip(0, 255).astype(np.uint8).tolist() * len(image.mode))


def contrasted(image: Image.Image, factor: float) -> Image.Image:
    return brightened(image, factor, int(np.asarray(image.convert("L")).mean() + 0.5))


def blurred(image: Image.Image, sigma: float) -> Image.Image:
    """By a 3 × 3 Gaussian in 256ths, with the edges reflected."""
    side = round(256 / (2 + np.exp(0.5 / sigma**2)))
    pixels, step = np.asarray(image), len(image.mode)
    values = np.pad(np.atleast_3d(pixels), ((1, 1), (1, 1), (0, 0)), "reflect").astype(np.uint16)
    values = values.reshape(len(values), -1)

    def blend(before: np.ndarray, own: np.ndarray, after: np.ndarray) -> np.ndarray:
        total = before + after
        total *= side
        total += (256 - 2 * side) * own
        total += 128
        return np.right_shift(total, 8, out=total)

    values = blend(values[:-2], values[1:-1], values[2:])
    values = blend(values[:, : -2 * step], values[:, step:-step], values[:, 2 * step :])
    return Image.fromarray(values.astype(np.uint8).reshape(pixels.shape))


def squashed(image: Image.Image, size: int) -> Tensor:
    """-> bytes [3,size,size], by Pillow's bilinear filter. torch's code for it is three times as fast."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)[0, :3]


def hue_turned(image: Image.Image, turns: float) -> Image.Image:
    """Each pixel keeps its largest and its smallest value. Unlike Pillow's, the hue is not rounded to a byte."""
    red, green, blue = (np.asarray(band).astype(np.int16) for band in image.split())
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    # The hue in sixths of a turn, times the chroma, so that nothing is divided.
    hue = red - green + 4 * chroma
    hue += (top == green) * (blue - red + 2 * chroma - hue)
    hue += (top == red) * (green - blue - hue)
    hue += np.rint(chroma * np.float32(6 * (turns % 1))).astype(np.int16)
    hue += 6 * chroma * ((hue < 0).view(np.int8) - (hue >= 6 * chroma).view(np.int8))
    drops = 2 * chroma - np.abs(hue - 3 * chroma), np.abs(hue - 2 * chroma) - chroma, np.abs(hue - 4 * chroma) - chroma
    bands = [(top - np.maximum(np.minimum(drop, chroma), np.zeros_like(drop))).astype(np.uint8) for drop in drops]
    return Image.merge("RGB", [*map(Image.fromarray, bands)])
