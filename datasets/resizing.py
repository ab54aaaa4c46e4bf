"""From an image of any shape to the square that a network takes."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

PREPROCESSING = SQUASH, NATIVE = "squash", "native"
_CROP_TRIALS, _MOST_ASPECT = 10, 4 / 3


@dataclass(frozen=True)
class Transform:
    apply: Callable[[Image.Image], Image.Image | NDArray[Any]]  # RGB -> [size,size,3]
    description: str
    gives_floats: bool = False  # in 0..1, where a pipeline does not round to bytes


@dataclass(frozen=True)
class Resizing:
    key: str  # names it in the cache
    make: Callable[[int], Transform] = field(compare=False, repr=False)  # for a size; it may import a library
    _made: dict[int, Transform] = field(default_factory=dict, compare=False, repr=False)

    @property
    def key_parts(self) -> list[str]:
        """What it adds to a hash. Squashing has no parameters."""
        return [] if self.key == SQUASH else [self.key]

    def at(self, size: int) -> Transform:
        if size not in self._made:
            self._made[size] = self.make(size)
        return self._made[size]

    def __call__(self, image: Image.Image, size: int) -> NDArray[np.uint8]:
        """-> [3,size,size]."""
        square = self.exactly(image, size)
        return np.rint(255 * square.clip(0, 1)).astype(np.uint8) if self.at(size).gives_floats else square

    def exactly(self, image: Image.Image, size: int) -> NDArray[Any]:
        """The same in bytes, or in floats if its transform gives those."""
        return np.asarray(self.at(size).apply(image)).transpose(2, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Lookup(Resizing):
    """It takes a resizing's place where a file has the images' features: no image is opened."""

    features: Callable[[Sequence[str]], NDArray[np.float32]] = field(compare=False, repr=False)  # by path
    width: int


def _squash(size: int) -> Transform:
    return Transform(
        lambda image: image.resize((size, size), Image.Resampling.BILINEAR), f"bilinear to {size} × {size}"
    )


SQUASHING = Resizing(SQUASH, _squash)


def centre_crop(share: float, interpolation: str) -> Resizing:
    """The crop keeps this `share` of the shorter side."""
    return Resizing(f"{interpolation} crop {share}", partial(_centre_crop, share, interpolation))


def _centre_crop(share: float, interpolation: str, size: int) -> Transform:
    from torchvision import transforms

    scale = transforms.Resize(round(size / share), transforms.InterpolationMode(interpolation))
    return torchvision_steps(transforms.Compose([scale, transforms.CenterCrop(size)]))


def random_view(least_area: float, seed: int) -> Resizing:
    """A random crop and flip. The same image and `seed` give the same view, in any episode, so it can be cached."""
    return Resizing(f"view {least_area} {seed}", partial(_random_view, least_area, seed))


def _random_view(least_area: float, seed: int, size: int) -> Transform:
    def apply(image: Image.Image) -> Image.Image:
        """As torchvision's RandomResizedCrop, whose global generator the decoding threads would share."""
        generator, whole = np.random.default_rng([seed, zlib.crc32(image.tobytes())]), np.array(image.size)
        areas = whole.prod() * generator.uniform(least_area, 1, _CROP_TRIALS)
        aspects = _MOST_ASPECT ** generator.uniform(-1, 1, _CROP_TRIALS)
        trials = np.sqrt([areas * aspects, areas / aspects]).T.round()
        if len(fitting := trials[((trials > 0) & (trials <= whole)).all(axis=1)]):
            sides, corner = fitting[0], generator.integers(whole - fitting[0] + 1)
        else:
            sides = np.minimum(whole, (whole[::-1] * _MOST_ASPECT).round())
            corner = (whole - sides) // 2
        view = image.crop((*corner, *corner + sides)).resize((size, size), Image.Resampling.BICUBIC)
        return ImageOps.mirror(view) if generator.random() < 0.5 else view

    return Transform(apply, "a random resized crop and flip")


def torchvision_steps(pipeline: object) -> Transform:
    """The steps of a `Compose` that come before it makes a tensor."""
    steps = []
    for step in vars(pipeline)["transforms"]:
        if "ToTensor" in type(step).__name__:
            break
        steps.append(step)

    def apply(image: Image.Image) -> Image.Image:
        for step in steps:
            image = step(image)
        return image

    described = [step for step in steps if any(word in type(step).__name__ for word in ("Resize", "Crop"))]
    return Transform(apply, ", ".join(map(repr, described)))
