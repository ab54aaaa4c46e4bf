"""From a stored file to the RGB picture that a person would see."""

import io
import logging
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fsbench.core.errors import UnreadableImageError, first_line
from fsbench.datasets.deep_images import (
    DeepImage,
    PixelRange,
    from_pillow,
    has_deep_colour,
    has_deep_planes,
    read_colour,
    read_tiff,
)

# An allow-list: Pillow hands some other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm", ".gif"),
    *(".heic", ".heif"),
)
MAX_PIXELS = 80_000_000  # read from the header, before any memory is taken

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_SIGNATURE, _EXIF = b"\xff\xd8", b"Exif\0\0"
_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
# What turns an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow also logs some of what it refuses, without the file's name.
logging.getLogger("PIL").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Loaded:
    """A file's first page."""

    image: Image.Image | DeepImage
    size: tuple[int, int]  # as stored
    turn: Image.Transpose | None = None
    has_more_pages: bool = False

    def rgb(self, pixel_range: PixelRange | None = None) -> Image.Image:
        image = to_rgb(self.image, pixel_range)
        return image if self.turn is None else image.transpose(self.turn)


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
        return _load(stored, ("HEIF",) if is_heif else FORMATS, least_side, deep_colour)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"{name} is not an image in a known format.") from error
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


def _load(stored: bytes, formats: tuple[str, ...], least_side: int | None, deep_colour: bool) -> Loaded:
    image = _open(stored, formats)
    if image is None or has_deep_planes(image):
        deep, has_more_pages = read_tiff(stored, MAX_PIXELS)
        return Loaded(
            deep, (deep.values.shape[1], deep.values.shape[0]), _turn(image) if image else None, has_more_pages
        )
    size = image.size
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    # A camera's MPO holds the photo and its previews.
    has_more_pages = image.format != "MPO" and bool(getattr(image, "is_animated", False))
    if least_side:
        image.draft(None, (least_side, least_side))
    colour = read_colour(stored) if deep_colour and has_deep_colour(image) else None
    image.load()
    return Loaded(colour or from_pillow(image), size, _turn(image), has_more_pages)


def _open(stored: bytes, formats: tuple[str, ...]) -> Image.Image | None:
    """None for a TIFF that Pillow has no mode for, such as one of float64 or of float colour."""
    try:
        return Image.open(io.BytesIO(stored), formats=formats)
    except Exception:
        if stored.startswith(_TIFF_SIGNATURES):
            return None
        if not stored.startswith(_JPEG_SIGNATURE) or _EXIF not in stored:
            raise
    # Pillow gives up on a JPEG if it cannot read the resolution in its EXIF.
    image = Image.open(io.BytesIO(stored.replace(_EXIF, bytes(len(_EXIF)), 1)), formats=formats)
    image.info["exif"] = stored[stored.index(_EXIF) :][: 2**16]
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is damaged as it is stored
        return None


def as_ppm(pixels: NDArray[np.uint8]) -> bytes:
    """[H,W] or [H,W,3] -> a file whose bytes depend on the pixels alone, for images that have no file."""
    rgb = pixels if pixels.ndim == 3 else pixels[..., None].repeat(3, axis=2)
    return b"P6\n%d %d\n255\n" % (rgb.shape[1], rgb.shape[0]) + rgb.tobytes()


def to_rgb(image: Image.Image | DeepImage, pixel_range: PixelRange | None = None) -> Image.Image:
    found: Any = from_pillow(image) if isinstance(image, Image.Image) else image
    shallow: Image.Image = found.in_bytes(pixel_range) if isinstance(found, DeepImage) else found
    if shallow.has_transparency_data:
        shallow = Image.alpha_composite(Image.new("RGBA", shallow.size, "white"), shallow.convert("RGBA"))
    return shallow if shallow.mode == "RGB" else shallow.convert("RGB")
