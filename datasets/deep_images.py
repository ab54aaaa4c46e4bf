"""Images of more than 8 bits a channel: reading them, and choosing one black and one white for a dataset."""

import io
import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from fsbench.core.errors import InputError

_VALUES_SAMPLED = 10_000
_DEEP_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16")
_LEAST_USED_SHARE = 1 / 4  # of their type's range, for values to be taken as having that range
_NO_DATA = -9999  # values this low usually mark missing data, as -9999 and -32768 do
_STRAY_DISTANCE = 2  # beyond nearly all the dataset's values, in their range
_LEAST_CONTRAST = 1 / 16  # of the range; below it, a typical image keeps under 16 grey levels


class PixelRange(NamedTuple):
    """The values that become black and white."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.9g}..{self.high:.9g}"


FLOAT_RANGE, SIXTEEN_BITS = PixelRange(0, 1), PixelRange(0, 65535)


@dataclass(frozen=True, eq=False)
class DeepImage:
    values: NDArray[Any]  # [H,W] or [H,W,3]
    opacity: NDArray[np.uint8] | None = None  # [H,W]
    is_negative: bool = False  # whether its least value is white

    def __post_init__(self) -> None:
        if self.is_float and not np.isfinite(self.values).all():
            raise ValueError("it has NaN or infinite values")

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """[H,W], or [H,W,C] with 1 or 3 channels."""
        if values.dtype.kind not in "biuf" or values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,)):
            raise ValueError(f"it holds {values.dtype} of shape {list(values.shape)}, and not grey or RGB values")
        return cls(values[..., 0] if values.shape[2:] == (1,) else values)

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def extremes(self) -> PixelRange:
        return PixelRange(float(self.values.min()), float(self.values.max()))

    @property
    def levels(self) -> list[float]:
        """Its extremes, and then the range of all but its outliers."""
        sample = self.values.ravel()[:: self.values.size // _VALUES_SAMPLED + 1].astype(np.float64)
        return [*self.extremes, *np.percentile(sample, [1, 99], method="nearest").tolist()]

    def in_bytes(self, pixel_range: PixelRange | None) -> Image.Image:
        """Values outside the range are clipped. Without one, it is that of the values' type."""
        if pixel_range is None:
            pixel_range, (least, most) = FLOAT_RANGE if self.is_float else SIXTEEN_BITS, self.extremes
            if least < 0 or most > pixel_range.high:
                raise ValueError(f"its values lie outside {pixel_range}, so its scale is unknown")
        low, high = pixel_range
        levels = np.rint((self.values.astype(np.float64) - low) * (255 / (high - low or 1)))
        image = Image.fromarray((255 - levels if self.is_negative else levels).clip(0, 255).astype(np.uint8))
        if self.opacity is not None:
            image.putalpha(Image.fromarray(self.opacity))
        return image


def from_pillow(image: Image.Image) -> Image.Image | DeepImage:
    """Pillow's own conversion of deep grey clips at 255, which turns nearly all of a 16-bit image white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if "transparency" not in image.info:
        return DeepImage(values, is_negative=getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0)
    return DeepImage(values, np.where(values == image.info["transparency"], 0, 255).astype(np.uint8))


def has_deep_colour(image: Any) -> bool:
    """Of an image that is opened, and not yet loaded."""
    return image.format in ("PNG", "TIFF") and bool(image.tile) and _raw_mode(image.tile[0])[:-1] in _DEEP_COLOUR


def read_colour(stored: bytes) -> DeepImage:
    """Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it keeps the low ones.

    tifffile would need another package for LZW, and torchvision would load torch.
    """
    high, low = (Image.open(io.BytesIO(stored), formats=("PNG", "TIFF")) for _ in range(2))
    low.tile = list(map(_in_other_order, low.tile))
    upper, lower = np.asarray(ImageOps.exif_transpose(high)), np.asarray(ImageOps.exif_transpose(low))
    return DeepImage(
        upper[..., :3].astype(np.uint16) << 8 | lower[..., :3], upper[..., 3] if high.mode == "RGBA" else None
    )


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _in_other_order(tile: Any) -> Any:
    mode = _raw_mode(tile)
    is_little = mode.endswith("L") or (mode.endswith("N") and sys.byteorder == "little")
    other = mode[:-1] + ("B" if is_little else "L")
    return tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))


def read_deep_tiff(stored: bytes, most_pixels: int) -> DeepImage | None:
    """None for one that is left to Pillow. Refuses one with more pages or bands than a picture has."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(stored)) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > most_pixels:
            raise Image.DecompressionBombError
        if (pages := sum(not (one.aspage().is_reduced or one.aspage().is_mask) for one in file.pages)) > 1:
            raise ValueError(f"it is a stack of {pages} pages. Save each page that you want as a file")
        if len(page.extrasamples) > 1 or tifffile.EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
            raise ValueError(f"it has {page.samplesperpixel} bands. Save the one or three that you want")
        is_plain = page.sampleformat == tifffile.SAMPLEFORMAT.UINT and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        if page.bitspersample <= 8 or (
            page.bitspersample <= 32 if page.samplesperpixel == 1 else is_plain and page.bitspersample == 16
        ):
            return None
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise ValueError("it is a TIFF of neither grey nor RGB values")
        values = page.asarray()
        return DeepImage.of(np.moveaxis(values, 0, -1) if page.axes == "SYX" else values)


@dataclass(frozen=True)
class Scaling:
    pixel_range: PixelRange
    is_usual: bool  # whether it is the whole range of the values' type, so that nothing need be scaled


def choose_scaling(levels: ArrayLike, are_floats: bool, given: PixelRange | None) -> Scaling:
    """`levels` [N,4] has each image's `DeepImage.levels`."""
    lows, highs, darks, lights = np.asarray(levels, dtype=np.float64).T
    usual = FLOAT_RANGE if are_floats else SIXTEEN_BITS
    chosen = given or _range_of(lows, highs, darks, lights, usual)
    return Scaling(chosen, bool(chosen == usual and lows.min() >= 0 and highs.max() <= usual.high))


def _range_of(
    lows: NDArray[Any], highs: NDArray[Any], darks: NDArray[Any], lights: NDArray[Any], usual: PixelRange
) -> PixelRange:
    """Hot or dead pixels in a few images set no range. In most images they could be the subject, as stars are."""
    whole, bulk = PixelRange(float(lows.min()), float(highs.max())), PixelRange(float(darks.min()), float(lights.max()))
    reach, typical = _STRAY_DISTANCE * (bulk.high - bulk.low), float(np.median(lights - darks))
    is_stray = ((highs > bulk.high + reach) | (lows < bulk.low - reach)) & (typical > 0)
    if is_stray.mean() < 0.5:
        least, most = min(float(lows[~is_stray].min()), bulk.low), max(float(highs[~is_stray].max()), bulk.high)
        for found in (_range_for(least, most, usual), PixelRange(least, most)):
            if least > _NO_DATA and not 0 < typical < _LEAST_CONTRAST * (found.high - found.low):
                return found
    held = PixelRange(float(np.median(darks)), float(np.median(lights)))
    raise InputError(
        f"The pixels reach over {whole}, but a typical image holds {held}, so black and white are in doubt. "
        "Set them with --pixel-range LOW,HIGH; values beyond are clipped."
    )


def _range_for(least: float, most: float, usual: PixelRange) -> PixelRange:
    """A sensor's whole range where that shows, so that a further image seldom changes it."""
    if least < 0:
        return PixelRange(least, max(most, 0))
    if _LEAST_USED_SHARE * usual.high < most <= usual.high or most == 0:
        return usual
    if usual == FLOAT_RANGE and most < 128:
        return PixelRange(0, most)
    return PixelRange(0, 2 ** math.ceil(most).bit_length() - 1)
