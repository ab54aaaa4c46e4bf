"""Each reader, on a small tree in the true layout."""

import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

import layouts
from fsbench.core.errors import InputError
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.readers.pickles import read_pickle
from helpers import split_of

LAYOUTS = [
    ("mini-imagenet", layouts.ravi),
    ("mini-imagenet", layouts.easyfsl),
    ("mini-imagenet", layouts.learn2learn),
    ("mini-imagenet", partial(layouts.learn2learn, protocol=5)),
    ("cifar-fs", layouts.cifar_fs),
    ("cifar-fs", lambda root, names: layouts.class_folders(root / "processed" / "test", names)),
    ("cub", layouts.cub),
    ("cub-chen", layouts.cub),
    ("cub-frn", lambda root, names: layouts.class_folders(root, names, lambda name: name[4:].replace("_", " "))),
    ("dtd", layouts.dtd),
    ("vgg-flower", layouts.flowers),
    ("traffic-sign", layouts.gtsrb),
    ("fungi", layouts.fungi),
    ("meta-inat", layouts.meta_inat),
    ("imagenet-md", layouts.kaggle_imagenet),
    ("imagenet-964", layouts.torchvision_imagenet),
    ("tiny-imagenet", layouts.tiny_imagenet),
    ("cifar100", layouts.cifar),
    ("cifar10", partial(layouts.cifar, fine=False)),
]


def laid_out(name, write, root, names=None, split="test"):
    names = names or CATALOGUE[name].official["classes"][split][-2:]
    write(root / name, names)
    return names, split_of(name, split, data=root)


def pixels_by_class(split):
    data = split.data
    opened = [np.asarray(data.images.open(position)) for position in range(len(data))]
    return {
        (data.class_names[label], image.shape, image.tobytes())
        for label, image in zip(data.labels, opened, strict=True)
    }


def expected(names, change=lambda pixels, number: pixels, size=32):
    changed = [(name, change(np.asarray(image), number)) for name, _, number, image in layouts.images(names, size)]
    return {(name, pixels.shape, pixels.tobytes()) for name, pixels in changed}


@pytest.mark.parametrize(("name", "write"), LAYOUTS)
def test_every_layout_gives_the_same_pixels_under_the_official_names(name, write, tmp_path):
    names, split = laid_out(name, write, tmp_path)
    assert pixels_by_class(split) == expected(names) and split.subset
    assert len(set(split.data.images.names(range(6)))) == 6


@pytest.mark.parametrize(
    ("name", "write"),
    [("quickdraw", layouts.quickdraw), ("mnist", layouts.mnist), ("mnist", partial(layouts.mnist, compressed=False))],
)
def test_grey_arrays(name, write, tmp_path):
    names, split = laid_out(name, write, tmp_path)
    rgb = layouts.grey(names)[..., None].repeat(3, axis=3)
    assert pixels_by_class(split) == expected(names, lambda _, number: rgb[number - 1]) and split.resized is None


@pytest.mark.parametrize(
    ("name", "write", "change"),
    [
        ("aircraft", layouts.aircraft, lambda pixels, n: pixels[:12]),
        ("aircraft-md", layouts.aircraft, lambda pixels, n: pixels[2:22, n : n + 10]),
        ("cub-frn-cropped", layouts.cub, lambda pixels, n: pixels[2:22, n : n + 10]),
        ("omniglot-md", layouts.omniglot, lambda pixels, n: 255 - pixels),
    ],
)
def test_crops_and_inversion(name, write, change, tmp_path):
    names, split = laid_out(name, write, tmp_path)
    assert pixels_by_class(split) == expected(names, change)


def test_mscoco_is_cropped_as_meta_dataset_does_and_whole_for_camelu(tmp_path):
    """The large box grows to x 4.2..28.2, y -1.8..34.2, and the small one to 10.2..16.2."""
    names, split = laid_out("mscoco", layouts.coco, tmp_path)
    large, small = (
        expected(names, lambda pixels, _: pixels[:, 4:29]),
        expected(names[::-1], lambda pixels, _: pixels[10:17, 10:17]),
    )
    assert pixels_by_class(split) == large | small
    assert pixels_by_class(split_of("mscoco-whole", "train", data=tmp_path)) == expected(names)
    (tmp_path / "mscoco/annotations/instances_train2017.json").rename(tmp_path / "mscoco/instances_train2017.json")
    assert split_of("mscoco", data=tmp_path).digest == split.digest


def test_variants_with_a_slash_are_found_in_the_archive_and_in_folders(tmp_path):
    names = ["F-16A/B", "F/A-18", "Cessna 172"]
    layouts.aircraft(tmp_path / "a", names)
    layouts.class_folders(tmp_path / "b" / "aircraft", names, lambda name: name.replace("/", "_"))
    assert all(set(DatasetLoader(tmp_path / data).open("aircraft").listing.labels) == set(names) for data in "ab")
    with pytest.raises(InputError, match="cropped to boxes"):
        DatasetLoader(tmp_path / "b").open("aircraft-md")


def test_layouts_with_the_same_files_give_the_same_episodes(tmp_path):
    writers = (layouts.ravi, layouts.easyfsl, layouts.class_folders, layouts.kaggle_imagenet)
    splits = [laid_out("mini-imagenet", write, tmp_path / str(place))[1] for place, write in enumerate(writers)]
    assert len({split.digest for split in splits}) == 1


def test_torchvision_reads_the_same_images_from_these_trees(tmp_path, monkeypatch):
    layouts.mnist(tmp_path / "MNIST", ["3", "7"], compressed=False)
    ours, theirs = split_of("mnist", data=tmp_path), split_of(datasets.MNIST(tmp_path, train=False))
    assert ours.data.digest == theirs.data.digest


def test_cifar_fs_pools_both_parts_and_cifar100_is_refused_where_it_cannot_tell_them_apart(tmp_path):
    layouts.cifar(tmp_path / "a", ["baby", "bed"])
    assert len(split_of("cifar-fs", data=tmp_path / "a").data) == 12
    for split, name in (("train", "apple"), ("test", "baby")):
        layouts.photo_folders(tmp_path / "b" / "cifar-fs" / split, [name], first_seed=len(name) * 1000)
    with pytest.raises(InputError, match="this copy marks none as such"):
        split_of("cifar100", data=tmp_path / "b")


def test_learn2learns_caches_are_found_in_its_own_root(tmp_path):
    layouts.learn2learn(tmp_path, CATALOGUE["mini-imagenet"].official["classes"]["test"][:2])
    assert split_of("mini-imagenet", data=tmp_path).resized == 32


def test_meta_datasets_imagenet_drops_the_files_that_cub_has(tmp_path):
    layouts.class_folders(tmp_path / "imagenet", ["n01531178"])
    (tmp_path / "imagenet/n01531178/1.png").rename(tmp_path / "imagenet/n01531178/n01531178_12730.JPEG")
    assert [len(split_of(name, "train", data=tmp_path).data) for name in ("imagenet-md", "imagenet-1k")] == [2, 3]


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"image_data": Hostile()}), "could run code"),
        (pickle.dumps({"image_data": np.array([None, "x"])}), "not a pickle of plain"),
        (
            pickle.dumps({"image_data": np.zeros((2, 4, 4, 3), np.uint8), "class_dict": {"a": [0]}}),
            "2 images and 1 labels",
        ),
        (pickle.dumps({"image_data": np.zeros((1, 7, 7, 7)), "class_dict": {"a": [0]}}), "float64 of shape"),
        (pickle.dumps({"images": 1}), "no array of images"),
        (pickle.dumps({"image_data": np.zeros(999)})[:200], "not a pickle of plain"),
        (b"<!DOCTYPE html>", "not a pickle of plain"),
    ],
)
def test_a_bad_pickle_is_named_and_runs_nothing(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        DatasetLoader().open(layouts.write(tmp_path / "x-cache-test.pkl", content))
    assert not (tmp_path / "ran").exists()


def test_python_2s_arrays_are_read(tmp_path):
    """Its strings are bytes, which Python 3's pickler cannot write."""
    stored = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xff\x07tbs."
    )
    assert read_pickle(layouts.write(tmp_path / "batch", stored))["data"].tolist() == [255, 7]


@pytest.mark.parametrize(
    ("name", "write", "file", "message"),
    [
        ("quickdraw", layouts.quickdraw, "*.npy", "damaged"),
        ("mnist", layouts.mnist, "raw/t10k-images*", "damaged"),
        ("vgg-flower", layouts.flowers, "*.mat", "damaged"),
        ("fungi", layouts.fungi, "val.json", "damaged"),
        ("cub", layouts.cub, "*/images.txt", "Line 1"),
    ],
)
def test_an_error_page_in_an_archives_place_is_named_and_poisons_nothing(name, write, file, message, tmp_path):
    write(tmp_path / name, CATALOGUE[name].official["classes"]["test"][:2])
    path = next((tmp_path / name).glob(file))
    good = path.read_bytes()
    path.write_text("<html>403 Forbidden</html>")
    with pytest.raises(InputError, match=message) as refused:
        split_of(name, data=tmp_path)
    assert path.name in str(refused.value)
    path.write_bytes(good)
    assert len(split_of(name, data=tmp_path).data) == 6


@pytest.mark.parametrize(
    ("name", "folder"), [("cub-frn", "CUB_fewshot_raw"), ("cub-frn-cropped", "CUB_fewshot_cropped")]
)
def test_frns_copies_of_cub_are_found(name, folder):
    layouts.frn(Path("data", folder), CATALOGUE[name].official["classes"]["test"][:2])
    assert len(split_of(name, data="data").data) == 6


def test_learn2learns_caches_are_not_read_as_the_archive_beside_them():
    layouts.learn2learn(Path("data"), CATALOGUE["mini-imagenet"].official["classes"]["test"][:2])
    layouts.cub(Path("data"), CATALOGUE["cub"].official["classes"]["test"][:3])
    assert [len(split_of(name, data="data").data) for name in ("mini-imagenet", "cub")] == [6, 9]


@pytest.mark.parametrize(("official", "is_marked"), [(5, True), (6, False), (7, True)])
def test_any_other_number_of_images_than_the_official_one_is_marked(official, is_marked, monkeypatch):
    monkeypatch.setitem(CATALOGUE["mini-imagenet"].official["images"], "test", official)
    layouts.class_folders(Path("data/mini-imagenet"), CATALOGUE["mini-imagenet"].official["classes"]["test"][:2])
    assert split_of("mini-imagenet", data="data").subset == is_marked
