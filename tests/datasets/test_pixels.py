"""Images of more than 8 bits, and files with more in them than is read."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import fsbench
from fsbench.core.errors import InputError
from fsbench.datasets import decoding, image_info
from helpers import Pixels, cli, encode, opened, picture, split_of
from layouts import photo, write


def levels(label, number):
    """[16,16,3], with black and white in it."""
    values = np.array(picture(label, number))
    values[0, :2] = [[0], [255]]
    return values


def tiff(values, **options):
    stored = io.BytesIO()
    tifffile.imwrite(stored, values, photometric="rgb" if values.ndim == 3 else None, **options)
    return stored.getvalue()


def colour_png(values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def twelve_bits(values):
    return np.rint(values * (4095 / 255)).astype(np.uint16)


# How the levels are stored, whether in colour, and the range that should be found.
FORMS = {
    "12-bit png": (lambda v: encode(Image.fromarray(twelve_bits(v))), False, "0..4095"),
    "12-bit colour png": (lambda v: colour_png(twelve_bits(v)), True, "0..4095"),
    "12-bit colour tiff": (lambda v: tiff(twelve_bits(v)), True, "0..4095"),
    "compressed big-endian": (lambda v: tiff(twelve_bits(v), compression="zlib", byteorder=">"), True, "0..4095"),
    "planes": (lambda v: tiff(twelve_bits(v).transpose(2, 0, 1), planarconfig="separate"), True, "0..4095"),
    "bytes in 16 bits": (lambda v: tiff(v.astype(np.uint16)), False, "0..255"),
    "signed": (lambda v: tiff(v.astype(np.int16) * 8 - 1024), False, "-1024..1016"),
    "float32": (lambda v: tiff(v.astype(np.float32)), False, "0..255"),
    "small floats": (lambda v: tiff(v / 255 / 8), False, "0..0.125"),
    "colour floats": (lambda v: tiff(v.astype(np.float32) / 255), True, "0..1"),
    "16 bits": (lambda v: encode(Image.fromarray(v.astype(np.uint16) * 257)), False, "0..65535"),
}


def write_set(root, store, colour=False, classes=5):
    for label, number in np.ndindex(classes, 6):
        values = levels(label, number)
        write(Path(root, f"c{label}", f"{number}.tif"), store(values if colour else values[..., 0]))
    return root


@pytest.mark.parametrize("form", FORMS)
def test_deep_images_become_the_bytes_that_they_were_made_from(form):
    store, colour, expected = FORMS[form]
    dataset = opened(write_set("deep", store, colour))
    assert f"with pixels of {expected}:" in dataset.reading and not dataset.warnings
    images = dataset.listing.images
    for place, (label, number) in enumerate(np.ndindex(5, 6)):
        original = levels(label, number)
        assert np.array_equal(images.open(place), original if colour else original[..., [0, 0, 0]])


def test_one_range_serves_all_splits_so_that_a_dark_image_stays_dark():
    for split, value in (("train", 4000), ("test", 1000)):
        write(Path("set", split, f"a{split}", "0.png"), encode(Image.fromarray(np.full((4, 4), value, np.uint16))))
    assert np.asarray(split_of("set").data.images.open(0)).max() == round(1000 / 4095 * 255)


def test_a_range_is_recorded_and_no_result_or_feature_of_another_answers_for_it():
    write_set("deep", FORMS["12-bit png"][0])
    options = {"dataset": "deep", "preset": "smoke", "shots": 1, "episodes": 10}
    found, given = (fsbench.run("simpleshot", pixel_range=chosen, **options).iloc[0] for chosen in (None, (0, 10**5)))
    assert (found.variant, given.variant) == ("pixels scaled from 0..4095", "pixels scaled from 0..100000")
    assert found.accuracy > 50 and given.accuracy != found.accuracy
    assert cli("check", "--baseline", "results").exit_code == 0


def test_the_whole_sixteen_bits_keep_the_files_own_ids():
    dataset = opened(write_set("deep", FORMS["16 bits"][0]))
    assert dataset.listing.images.ids[0] == image_info.content_id(Path("deep/c0/0.tif").read_bytes())
    assert not dataset.split("test").variant


def test_a_hot_pixel_that_darkens_the_rest_is_warned_of():
    write_set("deep", lambda values: tiff(values.astype(np.uint16)))
    write(Path("deep/c0/hot.tif"), tiff(np.eye(16, dtype=np.uint16) * 65535))
    assert "--pixel-range" in opened("deep").warnings[0] and not opened("deep", pixel_range="0,255").warnings


def test_deep_arrays_and_objects_are_scaled_alike():
    shallow = [(levels(label, number)[..., 0], label) for label, number in np.ndindex(5, 6)]
    np.savez("deep.npz", x=twelve_bits(np.stack([values for values, _ in shallow])), y=[label for _, label in shallow])
    deep = [(Image.fromarray(twelve_bits(values)), label) for values, label in shallow]
    assert split_of(deep).data.digest == split_of("deep.npz").data.digest == split_of(shallow).data.digest


def with_exif(stored, exif):
    segment = b"Exif\0\0" + exif
    return stored[:2] + b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment + stored[2:]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_jpeg_with_damaged_exif_is_read():
    plain, exif = encode(photo(0, 32), "JPEG"), Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x0128: 2, 0x010F: "maker"})
    upright, generator = np.asarray(decoding.decode(plain, "")), np.random.default_rng(0)
    turns = [np.rot90(side, turn) for side in (upright, upright[::-1]) for turn in range(4)]
    for _ in range(400):
        damaged = np.frombuffer(exif.tobytes()[6:], np.uint8).copy()
        damaged[generator.integers(len(damaged), size=3)] = generator.choice([0, 1, 2, 3, 5, 7, 12, 255], 3)
        decoded = decoding.decode(with_exif(plain, damaged.tobytes()), "")
        assert any(np.array_equal(decoded, turned) for turned in turns)


@pytest.fixture
def with_heic(folder):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(photo(0)).save(folder / "class0" / "phone.HEIC", quality=95)
    return folder


def test_heic_is_read_through_its_extra(with_heic):
    images = opened(with_heic).listing.images
    place = images.names(range(len(images))).index("class0/phone.HEIC")
    assert np.abs(np.asarray(images.open(place), int) - np.asarray(photo(0))).mean() < 10


def test_without_the_extra_heic_counts_as_unreadable(with_heic, monkeypatch):
    opened(with_heic)
    for module in (decoding, image_info):
        monkeypatch.setattr(module, "reads_heif", lambda: False)
    with pytest.raises(InputError, match=r"phone\.HEIC .* pillow-heif"):
        fsbench.run(Pixels, dataset=with_heic)
    assert fsbench.run(Pixels, dataset=with_heic, shots=1, episodes=2, skip_unreadable=True).skipped.item() == 1


@pytest.mark.parametrize(("kind", "is_warned"), [("TIFF", True), ("GIF", True), ("MPO", False)])
def test_further_pages_are_warned_of(kind, is_warned, folder):
    write(folder / "class0" / "stack.tif", encode(picture(0, 50), kind, save_all=True, append_images=[picture(1, 50)]))
    assert ["class0/stack.tif" in warning for warning in opened(folder).warnings] == [True] * is_warned


@pytest.mark.parametrize("marked", [1, 100])
def test_a_mark_for_missing_data_is_warned_of(marked):
    write_set("deep", lambda v: tiff(np.where(np.arange(256).reshape(16, 16) < marked, -9999, v.astype(np.float32))))
    assert "--pixel-range" in opened("deep").warnings[0]


def test_a_tiff_whose_zero_is_white_is_no_negative():
    stored = io.BytesIO()
    tifffile.imwrite(stored, np.array([[0, 65535]], np.uint16), photometric="miniswhite")
    assert np.asarray(decoding.decode(stored.getvalue(), ""))[0, :, 0].tolist() == [255, 0]
