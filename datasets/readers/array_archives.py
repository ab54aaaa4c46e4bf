"""The official archives that hold arrays in a format of their own: CIFAR, MNIST and Quick Draw."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.images import Images
from fsbench.datasets.readers.array_files import Load, bitmaps_in, images_of, unpack
from fsbench.datasets.readers.listing import Listing
from fsbench.datasets.readers.pickles import read_pickle

# All 50 million drawings would take hours to index and gigabytes to list.
QUICKDRAW_PER_CLASS = 5000


def read_cifar(root: Path) -> Listing:
    names = [name for name in ("train", *(f"data_batch_{n}" for n in range(1, 6))) if (root / name).is_file()]
    parts = [(root / name, "train") for name in names] + [
        (root / ("test" if (root / "meta").exists() else "test_batch"), "test")
    ]
    return _read_partitions("CIFAR's archive", parts, _cifar_contents)


def read_mnist(root: Path) -> Listing:
    found = [
        (sorted(root.glob(f"{prefix}-images?idx3-ubyte*")), part)
        for prefix, part in (("train", "train"), ("t10k", "test"))
    ]
    return _read_partitions("MNIST's files", [(paths[0], part) for paths, part in found if paths], _mnist_contents)


def read_quickdraw(files: Sequence[Path]) -> Listing:
    arrays = [bitmaps_in(path, QUICKDRAW_PER_CLASS) for path in files]
    images = Images.join([images_of(array) for array in progress(arrays, "Indexing", "classes")])
    labels = [name for array in arrays for name in [array.source.stem.removeprefix("full_numpy_bitmap_")] * array.count]
    return Listing(f"an array for each class, of which at most {QUICKDRAW_PER_CLASS:,} rows are used", images, labels)


def _read_partitions(layout: str, parts: Sequence[tuple[Path, str]], load: Load) -> Listing:
    images: list[Images] = []
    labels: list[str] = []
    partitions: list[str] = []
    for path, partition in parts:
        unpacked = unpack(path, load, _companions(path))
        counts = sum(array.count for array in unpacked.images), len(unpacked.lists["labels"])
        if counts[0] != counts[1]:
            raise InputError(f"{path} is damaged: it has {counts[0]} images and {counts[1]} labels.")
        images += map(images_of, unpacked.images)
        labels += unpacked.lists["labels"]
        partitions += [partition] * counts[0]
    return Listing(layout, Images.join(images), labels, partitions=partitions)


def _companions(path: Path) -> list[Path]:
    """The file that holds the labels, or the class names, for the images in `path`."""
    if "idx3" in path.name:
        return sorted(path.parent.glob(f"{path.name.partition('-')[0]}-labels?idx1-ubyte*"))[:1]
    return [file for name in ("meta", "batches.meta") if (file := path.with_name(name)).exists()]


def _cifar_contents(path: Path) -> dict[str, Any]:
    stored, meta = read_pickle(path), read_pickle(_companions(path)[0])
    prefix = "fine_" if "fine_labels" in stored else ""
    names = meta[f"{prefix}label_names"]
    images = np.ascontiguousarray(stored["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return {"images": images, "labels": [names[n] for n in stored[f"{prefix}labels"]]}


def _mnist_contents(path: Path) -> dict[str, Any]:
    if not _companions(path):
        raise KeyError("its labels file")
    images, labels = (
        gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        for file in (path, *_companions(path))
    )
    shape = np.frombuffer(images, ">u4", count=4)[1:]
    return {"images": np.frombuffer(images, np.uint8, offset=16).reshape(shape), "labels": list(labels[8:])}
