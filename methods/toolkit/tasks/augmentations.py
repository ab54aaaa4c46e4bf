"""CAMeLU's augmentations of a full-size image."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

Augmentation = Callable[[Image.Image], Image.Image]

_JITTER = transforms.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.2)


def paper_augmentations(size: int) -> list[Augmentation]:
    """The paper's Table 4. torchvision's own blur and hue would take most of a training step's time."""
    return [
        transforms.RandomResizedCrop(size, scale=(0.2, 0.8), ratio=(0.75, 1.33)),
        transforms.RandomRotation(60),
        transforms.RandomHorizontalFlip(p=1.0),
        lambda image: image.convert("L").convert("RGB"),
        _jittered,
        lambda image: blurred(image, transforms.GaussianBlur.get_params(0.1, 2.0)),
        transforms.RandomAffine(degrees=0, shear=[-45, 45, -45, 45]),
    ]


def _jittered(image: Image.Image) -> Image.Image:
    order, *factors = _JITTER.get_params(_JITTER.brightness, _JITTER.contrast, _JITTER.saturation, _JITTER.hue)
    changes = functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation, hue_turned
    for number in order.tolist():
        image = changes[number](image, factors[number])
    return image


def blurred(image: Image.Image, sigma: float) -> Image.Image:
    """By a 3 × 3 Gaussian, with the edges reflected."""
    side = np.float32(1 / (2 + np.exp(0.5 / sigma**2)))
    values = np.pad(np.asarray(image), ((1, 1), (1, 1), (0, 0)), "reflect").astype(np.float32)
    for _ in range(2):  # down the columns, and then along the rows
        outer = values[:-2] + values[2:]
        outer *= side
        outer += (1 - 2 * side) * values[1:-1]
        values = outer.swapaxes(0, 1)
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


def hue_turned(image: Image.Image, turns: float) -> Image.Image:
    """Each pixel keeps its largest and its smallest value. Unlike Pillow's, the hue is not rounded to a byte."""
    red, green, blue = (np.asarray(band).astype(np.int16) for band in image.split())
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    # The hue in sixths of a turn, times the chroma, so that nothing is divided.
    hue = np.where(top == red, green - blue, np.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma))
    hue += np.rint(chroma * np.float32(6 * (turns % 1))).astype(np.int16)
    circle, bands = 6 * chroma, []
    for own in (0, 2, 4):  # each primary's hue
        away = np.abs(hue - own * chroma)
        away = np.minimum(away, np.abs(away - circle))
        away = np.minimum(away, circle - away)
        bands.append(Image.fromarray((top - np.minimum(np.maximum(away - chroma, 0), chroma)).astype(np.uint8)))
    return Image.merge("RGB", bands)
