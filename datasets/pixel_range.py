"""Choosing one black and one white for all of a dataset's images of more than 8 bits."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fsbench.datasets.deep_images import FLOAT_RANGE, SIXTEEN_BITS, PixelRange

_LEAST_USED_SHARE = 1 / 4  # of their type's range, for values to be taken as having that range
_NO_DATA = -9999  # values this low usually mark missing data, as -9999 and -32768 do
_LEAST_CONTRAST = 1 / 16  # of the range; below it, a typical image keeps under 16 grey levels


@dataclass(frozen=True)
class Scaling:
    pixel_range: PixelRange
    is_usual: bool  # whether it is the whole range of the values' type, which is how release 1 read them
    warnings: tuple[str, ...]


def choose_scaling(levels: ArrayLike, are_floats: bool, given: PixelRange | None) -> Scaling:
    """`levels` [N,4] has each image's `DeepImage.levels`."""
    lows, highs, darks, lights = np.asarray(levels, dtype=np.float64).T
    usual = FLOAT_RANGE if are_floats else SIXTEEN_BITS
    chosen = given or _range_for(float(lows.min()), float(highs.max()), usual)
    spans = lights.clip(*chosen) - darks.clip(*chosen)
    warnings = []
    if np.median(spans) < _LEAST_CONTRAST * (chosen.high - chosen.low):
        typical = PixelRange(float(np.median(darks)), float(np.median(lights)))
        warnings.append(
            f"Its pixels are scaled from {chosen}, but a typical image holds {typical}, so it will have little "
            "contrast. --pixel-range LOW,HIGH sets black and white."
        )
    elif not given and chosen.low <= _NO_DATA:
        warnings.append(
            f"Its pixels are scaled from {chosen}. If the least of them marks missing data, set black and white with "
            "--pixel-range LOW,HIGH."
        )
    is_usual = chosen == usual and lows.min() >= 0 and highs.max() <= usual.high
    return Scaling(chosen, bool(is_usual), tuple(warnings))


def _range_for(least: float, most: float, usual: PixelRange) -> PixelRange:
    """A sensor's whole range where that shows, so that a further image seldom changes it."""
    if least < 0:
        return PixelRange(least, max(most, 0))
    if _LEAST_USED_SHARE * usual.high < most <= usual.high or most == 0:
        return usual
    if usual == FLOAT_RANGE and most < 128:
        return PixelRange(0, most)
    return PixelRange(0, 2 ** math.ceil(most).bit_length() - 1)
