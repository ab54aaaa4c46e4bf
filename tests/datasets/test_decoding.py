import numpy as np
import pytest
from PIL import Image

from fsbench.core.errors import InputError
from fsbench.datasets.decoding import decode
from helpers import encode, picture


def decoded(image, kind="PNG", **options):
    return np.asarray(decode(encode(image, kind, **options), "test"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(kind):
    levels = np.array([[0, 100 * 257, 65535]], dtype=np.uint16)
    assert decoded(Image.fromarray(levels), kind)[0, :, 0].tolist() == [0, 100, 255]


def test_floats_between_zero_and_one_are_scaled_and_others_refused():
    assert decoded(Image.fromarray(np.float32([[0, 0.2, 1]])), "TIFF")[0, :, 1].tolist() == [0, 51, 255]
    with pytest.raises(InputError, match="scale is unknown"):
        decoded(Image.fromarray(np.float32([[0, 300]])), "TIFF")


def test_transparency_lies_on_white():
    assert decoded(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).tolist() == [[[255, 255, 255]]]
    assert decoded(Image.new("RGBA", (1, 1), (255, 0, 0, 51))).tolist() == [[[255, 204, 204]]]
    assert decoded(Image.new("LA", (1, 1), (0, 0))).tolist() == [[[255, 255, 255]]]
    assert decoded(Image.new("P", (1, 1), 0), transparency=0).tolist() == [[[255, 255, 255]]]
    assert decoded(Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3)).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("1", (2, 2), 1), "PNG", [255, 255, 255]),
        (Image.new("L", (2, 2), 70), "BMP", [70, 70, 70]),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", [255, 0, 0]),
        (Image.new("RGB", (2, 2), (10, 20, 30)).quantize(), "GIF", [10, 20, 30]),
    ],
)
def test_other_modes_keep_their_colour(image, kind, colour):
    assert decoded(image, kind)[0, 0].tolist() == colour


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_exif_rotation_is_applied_once(kind):
    upright = picture(0, 0).crop((0, 0, 16, 8))
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer must turn it clockwise
    assert np.array_equal(decoded(upright.rotate(90, expand=True), kind, exif=exif), np.asarray(upright))


@pytest.mark.parametrize("stored", [b"", b"<html>404</html>", encode(picture(0, 0))[:200]])
def test_an_unreadable_file_is_named(stored):
    with pytest.raises(InputError, match="cats/7"):
        decode(stored, "cats/7.png")
