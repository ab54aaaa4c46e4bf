import unicodedata

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fsbench.core.errors import InputError
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.loading import DatasetLoader
from helpers import SHARED_DATA, needs_shared_data, split_of, write_folder


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mini-imagenet", [64, 16, 20]),
        ("cifar-fs", [64, 16, 20]),
        ("cub", [140, 30, 30]),
        ("aircraft", [70, 15, 15]),
        ("imagenet-pool", [964, 16, 20]),
        ("tiny-imagenet", [712, 158, 130]),
        ("cub-chen", [100, 50, 50]),
        ("cub-frn", [100, 50, 50]),
        ("meta-inat", [908, 0, 227]),
        ("fungi", [994, 200, 200]),
        ("mscoco", [0, 40, 40]),
        ("imagenet-1k", [1000, 0, 0]),
        ("omniglot", [1028, 172, 423]),
        ("omniglot-md", [883, 81, 659]),
    ],
)
def test_splits_have_their_published_sizes_and_share_no_class(name, counts):
    entry = CATALOGUE[name]
    assert [len(classes) for classes in entry.official["classes"].values()] == counts
    assert len(entry.split_of_class) == sum(counts)


def test_glyph_splits_are_disjoint_and_keep_digits_unseen():
    splits = {name: split_of("glyphs", name).data for name in ("train", "val", "test")}
    characters = {name: {unicodedata.lookup(c) for c in data.class_names} for name, data in splits.items()}
    everything = set().union(*characters.values())
    assert len(everything) == sum(map(len, characters.values()))
    assert all(set(data.sizes) == {16} for data in splits.values())
    assert set("0123456789") <= characters["test"]
    assert "A" in everything and not {"\N{GREEK CAPITAL LETTER ALPHA}", "\N{CYRILLIC CAPITAL LETTER A}"} & everything


def test_digits_are_scikit_learns():
    data, reference = split_of("digits").data, load_digits()
    ink = np.rint((255 - data.images.pixels(np.arange(len(data)), 8)[:, 0].astype(float)) * 16 / 255)
    ours = {(image.tobytes(), int(data.class_names[label])) for image, label in zip(ink, data.labels, strict=True)}
    assert ours == {(image.tobytes(), label) for image, label in zip(reference.images, reference.target, strict=True)}


def test_a_catalogue_name_finds_a_folder_and_imposes_its_split(tmp_path):
    write_folder(tmp_path / "CIFAR_FS" / "test", names=["apple", "baby", "bed"])
    test = split_of("Cifar_FS", data=tmp_path)
    assert sorted(test.data.class_names) == ["baby", "bed"] and test.subset
    write_folder(tmp_path / "cub", names=["cat"])
    with pytest.raises(InputError, match="classes that cub does not: cat"):
        DatasetLoader(tmp_path).open("cub")


@pytest.mark.sweep
@needs_shared_data
@pytest.mark.parametrize(
    ("name", "classes", "images", "subset"),
    [
        ("cifar-fs", 20, 12_000, False),
        ("cifar100", 100, 10_000, False),
        ("mini-imagenet", 20, 3000, True),
        ("cub", 30, 1770, False),
        ("aircraft", 5, 350, True),
        ("imagenet-pool", 20, 30, True),
        ("tiny-imagenet", 27, 1620, True),
        ("omniglot", 4 * 423, 4 * 8460, False),
        ("omniglot-md", 659, 13_180, False),
        ("omniglot-runs", 400, 800, False),
        ("dtd", 7, 560, True),
        ("quickdraw", 52, 3120, True),
        ("vgg-flower", 16, 640, True),
        ("traffic-sign", 43, 1720, True),
        ("mnist", 10, 1000, True),
        ("cifar10", 10, 1000, True),
    ],
)
def test_real_test_splits(name, classes, images, subset):
    split = split_of(name, data=SHARED_DATA)
    assert (len(split.data.sizes), len(split.data) + split.duplicates_left_out, split.subset) == (
        classes,
        images,
        subset,
    )


def test_omniglot_has_rotations_and_meta_datasets_is_inverted(tmp_path):
    write_folder(tmp_path / "omniglot", names=["Tibetan-character01"], per_class=1)
    rotated, inverted = (split_of(name, data=tmp_path).data for name in ("omniglot", "omniglot-md"))
    pixels = dict(zip(rotated.class_names, rotated.images.pixels(np.arange(4), 16), strict=True))
    upright = pixels.pop("Tibetan-character01")
    for turns in (1, 2, 3):
        assert np.array_equal(pixels[f"Tibetan-character01@{90 * turns}"], np.rot90(upright, turns, axes=(1, 2)))
    assert np.array_equal(inverted.images.pixels([0], 16)[0], 255 - upright)
