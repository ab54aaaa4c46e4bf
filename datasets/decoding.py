"""From a stored file to the RGB picture that a person would see."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fsbench.core.errors import UnreadableImageError, first_line
from fsbench.datasets.deep_images import (
    DeepImage,
    PixelRange,
    from_pillow,
    has_deep_colour,
    read_colour,
    read_deep_tiff,
)

# An allow-list: Pillow hands some other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF", "JPEG2000", "QOI", "TGA")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".gif", ".avif", ".jp2", ".j2k", ".qoi", ".tga", ".heic", ".heif"),
    # These are not decoded. They count as images so that they stop a run, and are not passed over.
    *(".jxl", ".svg", ".psd", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
)
MAX_PIXELS = 80_000_000  # read from the header, before any memory is taken

_LOSSLESS = ("PNG", "TIFF", "BMP", "PPM", "QOI", "TGA")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_LEAST_PLAIN_OPACITY = 0.1  # the share of a picture's pixels that are wholly clear or wholly opaque

# Pillow also logs some of what it refuses, without the file's name.
logging.getLogger("PIL").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Loaded:
    """A file's picture, or the first frame of an animation."""

    image: Image.Image | DeepImage
    size: tuple[int, int]  # as stored
    is_animated: bool = False
    is_lossy: bool = False

    def rgb(self, pixel_range: PixelRange | None = None) -> Image.Image:
        return to_rgb(self.image, pixel_range)


def has_image_header(path: Path) -> bool:
    """For a file whose name does not say."""
    try:
        with Image.open(path, formats=_formats()):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def decode(stored: bytes, name: str, pixel_range: PixelRange | None = None) -> Image.Image:
    """An upright 8-bit RGB image, with any transparency laid on white."""
    loaded = load(stored, name, deep_colour=pixel_range is not None)
    try:
        return loaded.rgb(pixel_range)
    except ValueError as error:
        raise UnreadableImageError(f"Cannot decode {name}: {first_line(error)}.") from error


def load(stored: bytes, name: str, least_side: int | None = None, *, deep_colour: bool = True) -> Loaded:
    """With `least_side`, a JPEG may come shrunk towards it, which is faster.

    Without `deep_colour`, 16-bit colour comes as its high bytes, which is right for the whole range.
    """
    is_heif = stored.startswith(_HEIF_SIGNATURES, 4)
    if is_heif and not reads_heif():
        raise UnreadableImageError(f"{name} is a HEIC image, which needs `pip install pillow-heif`.")
    try:
        return _load(stored, ("HEIF",) if is_heif else _formats(), least_side, deep_colour)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"{name} is not an image in a format that is read, such as PNG or JPEG.") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from error
    except MemoryError:
        raise
    except Exception as error:  # a decoder can raise nearly anything on a damaged file
        raise UnreadableImageError(f"Cannot decode {name}: {first_line(error).removesuffix('.')}.") from error


@cache
def reads_heif() -> bool:
    if find_spec("pillow_heif") is None:
        return False
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return True


@cache
def _formats() -> tuple[str, ...]:
    """An older Pillow lacks AVIF."""
    return tuple(name for name in FORMATS if name in Image.registered_extensions().values())


def _load(stored: bytes, formats: tuple[str, ...], least_side: int | None, deep_colour: bool) -> Loaded:
    # Pillow has no mode for some TIFFs, such as those of float colour, and misreads some others.
    if stored.startswith(_TIFF_SIGNATURES) and (deep := read_deep_tiff(stored, MAX_PIXELS)):
        return Loaded(deep, (deep.values.shape[1], deep.values.shape[0]))
    image = Image.open(io.BytesIO(stored), formats=formats)
    size, kind = image.size, image.format
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    # A camera's MPO holds the photo and its previews.
    is_animated = kind not in ("MPO", "TIFF") and bool(getattr(image, "is_animated", False))
    is_lossy = kind not in _LOSSLESS or "jpeg" in str(image.info.get("compression"))
    if least_side:
        image.draft(None, (least_side, least_side))
    if deep_colour and has_deep_colour(image):
        return Loaded(read_colour(stored), size)
    image.load()
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged as it is stored
        ImageOps.exif_transpose(image, in_place=True)
    return Loaded(from_pillow(image), size, is_animated, is_lossy)


def as_ppm(pixels: NDArray[np.uint8]) -> bytes:
    """[H,W] or [H,W,3] -> a file whose bytes depend on the pixels alone, for images that have no file."""
    rgb = pixels if pixels.ndim == 3 else pixels[..., None].repeat(3, axis=2)
    return b"P6\n%d %d\n255\n" % (rgb.shape[1], rgb.shape[0]) + rgb.tobytes()


def to_rgb(image: Image.Image | DeepImage, pixel_range: PixelRange | None = None) -> Image.Image:
    found: Any = from_pillow(image) if isinstance(image, Image.Image) else image
    shallow: Image.Image = found.in_bytes(pixel_range) if isinstance(found, DeepImage) else found
    if shallow.has_transparency_data:
        layer = shallow.convert("RGBA")
        opacities, varies = (
            layer.getchannel("A").histogram(),
            [low < high for low, high in np.array(layer.getextrema())],
        )
        if varies[3] and any(varies[:3]) and opacities[0] + opacities[255] < _LEAST_PLAIN_OPACITY * sum(opacities):
            raise ValueError(
                "its fourth band is marked as opacity, but looks like a measurement, such as infrared. Save the three "
                "bands that you want as RGB"
            )
        shallow = Image.alpha_composite(Image.new("RGBA", shallow.size, "white"), layer)
    return shallow if shallow.mode == "RGB" else shallow.convert("RGB")
