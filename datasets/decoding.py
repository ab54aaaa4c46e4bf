"""From a stored file to the RGB picture that a person would see."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fsbench.core.errors import UnreadableImageError, first_line

# An allow-list: Pillow hands some other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm", ".gif"}
)
MAX_PIXELS = 80_000_000  # read from the header, before any memory is taken


def decode(stored: bytes, name: str) -> Image.Image:
    """An upright 8-bit RGB image, with any transparency laid on white."""
    return decode_sized(stored, name)[0]


def decode_sized(stored: bytes, name: str, least_side: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
    """Also the stored width and height. With `least_side`, a JPEG may come shrunk towards it, which is faster."""
    try:
        image: Image.Image = Image.open(io.BytesIO(stored), formats=FORMATS)
        size = image.size
        if size[0] * size[1] > MAX_PIXELS:
            raise Image.DecompressionBombError
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image), size
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"{name} is not an image in a known format.") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImageError(f"Cannot decode {name}: {first_line(error)}.") from error


def as_ppm(pixels: NDArray[np.uint8]) -> bytes:
    """[H,W] or [H,W,3] -> a file whose bytes depend on the pixels alone, for images that have no file."""
    rgb = pixels if pixels.ndim == 3 else pixels[..., None].repeat(3, axis=2)
    return b"P6\n%d %d\n255\n" % (rgb.shape[1], rgb.shape[0]) + rgb.tobytes()


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit image white."""
    values = np.asarray(image, dtype=np.float64)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values lie outside 0..{white}, so its scale is unknown")
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
