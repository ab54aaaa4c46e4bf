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


@pytest.mark.parametrize(("hot", "is_clear"), [([(0, 0)], True), (list(np.ndindex(5, 6)), False)])
def test_a_hot_pixel_sets_no_range_unless_most_images_have_one(hot, is_clear):
    for label, number in np.ndindex(5, 6):
        values = levels(label, number)[..., 0].astype(np.uint16)
        values[5, 5] = 65535 if (label, number) in hot else 0
        write(Path(f"deep/c{label}/{number}.tif"), tiff(values))
    if not is_clear:
        with pytest.raises(InputError, match="--pixel-range"):
            opened("deep")
    assert "pixels of 0..255" in opened("deep", pixel_range=None if is_clear else "0,255").reading


def test_deep_arrays_and_objects_are_scaled_alike():
    shallow = [(levels(label, number)[..., 0], label) for label, number in np.ndindex(5, 6)]
    np.savez("deep.npz", x=twelve_bits(np.stack([values for values, _ in shallow])), y=[label for _, label in shallow])
    deep = [(Image.fromarray(twelve_bits(values)), label) for values, label in shallow]
    assert split_of(deep).data.digest == split_of("deep.npz").data.digest == split_of(shallow).data.digest


def with_exif(stored, exif):
    segment = b"Exif\0\0" + exif
    return stored[:2] + b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment + stored[2:]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_jpeg_with_damaged_exif_is_read_as_it_is_stored():
    plain = encode(photo(0, 32), "JPEG")
    damaged = with_exif(plain, b"MM\0*\xff\xff\xff\xff")
    assert np.array_equal(decoding.decode(damaged, ""), decoding.decode(plain, ""))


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


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "MPO"])
def test_a_stack_of_pages_is_refused_and_an_animation_is_its_first_frame(kind, folder):
    write(folder / "class0" / "stack.tif", encode(picture(0, 50), kind, save_all=True, append_images=[picture(1, 50)]))
    if kind == "TIFF":
        with pytest.raises(InputError, match=r"stack\.tif: it is a stack of 2 pages"):
            fsbench.run(Pixels, dataset=folder, episodes=2)
    else:
        assert ("first frames of 1" in opened(folder).reading) == (kind == "GIF") and len(split_of(folder).data) == 73


@pytest.mark.parametrize("extra", [["unassalpha"], ["unspecified"], ["unspecified"] * 2])
def test_further_bands_are_refused_whatever_they_are_tagged_as(extra):
    stored = tiff(np.dstack([levels(0, 0), levels(1, 0)[..., : len(extra)] // 2]), extrasamples=extra)
    with pytest.raises(InputError, match="band"):
        decoding.decode(stored, "tile.tif")


@pytest.mark.parametrize("marked", [1, 100])
def test_a_mark_for_missing_data_needs_a_range(marked):
    write_set("deep", lambda v: tiff(np.where(np.arange(256).reshape(16, 16) < marked, -9999, v.astype(np.float32))))
    with pytest.raises(InputError, match="--pixel-range"):
        opened("deep")


def test_a_tiff_whose_zero_is_white_is_no_negative():
    stored = io.BytesIO()
    tifffile.imwrite(stored, np.array([[0, 65535]], np.uint16), photometric="miniswhite")
    assert np.asarray(decoding.decode(stored.getvalue(), ""))[0, :, 0].tolist() == [255, 0]
