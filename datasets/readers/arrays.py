"""Datasets stored as arrays: learn2learn's miniImageNet, CIFAR, MNIST and Quick Draw. All are memory-mapped."""

import gzip
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import cache_path, cached_json, digest, file_stamp
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path
from fsbench.core.log import progress
from fsbench.datasets.decoding import as_ppm
from fsbench.datasets.images import Images, content_id
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, Listing
from fsbench.datasets.readers.pickles import read_pickle

LEARN2LEARN_CACHES = "*-cache-*.pkl"
# All 50 million drawings would take hours to index and gigabytes to list.
QUICKDRAW_PER_CLASS = 5000
_SIDE = 28

Pixels = NDArray[np.uint8]  # [N,H,W] or [N,H,W,3]
Contents = tuple[Pixels, list[str]]


@dataclass(frozen=True)
class ArrayStore:
    source: Path
    array: Path
    stamp: str

    def read(self, row: int) -> bytes:
        return as_ppm(_mapped(self.array, self.stamp)[row])

    def name(self, row: int) -> str:
        return f"{self.source.name}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.source}"


def read_learn2learn(caches: Sequence[Path]) -> Listing:
    if len({path.name.rpartition("-")[0] for path in caches}) > 1:
        raise InputError(f"{caches[0].parent} holds the caches of several datasets. Give each its own folder.")
    parts = [(path, SPLIT_SPELLINGS.get(path.stem.rpartition("-")[2].lower(), "test")) for path in caches]
    return _read_converted("learn2learn's cache", parts, _learn2learn_contents)


def read_cifar(root: Path) -> Listing:
    names = [name for name in ("train", *(f"data_batch_{n}" for n in range(1, 6))) if (root / name).is_file()]
    parts = [(root / name, "train") for name in names] + [
        (root / ("test" if (root / "meta").exists() else "test_batch"), "test")
    ]
    listing = _read_converted("CIFAR's archive", parts, _cifar_contents)
    return replace(listing, splits=None, partitions=listing.splits)


def read_mnist(root: Path) -> Listing:
    found = [
        (sorted(root.glob(f"{prefix}-images?idx3-ubyte*")), part)
        for prefix, part in (("train", "train"), ("t10k", "test"))
    ]
    listing = _read_converted("MNIST's files", [(paths[0], part) for paths, part in found if paths], _mnist_contents)
    return replace(listing, splits=None, partitions=listing.splits)


def read_quickdraw(root: Path) -> Listing:
    parts: list[Images] = []
    labels: list[str] = []
    for path in progress(sorted(root.glob("[!.]*.npy")), f"Indexing {root.name}", "classes"):
        store = ArrayStore(path, path, digest(file_stamp(path), QUICKDRAW_PER_CLASS))
        ids = cached_json("arrays", store.stamp, partial(_content_ids, store, QUICKDRAW_PER_CLASS))
        parts.append(Images.from_store(store, ids))
        labels += [path.stem.removeprefix("full_numpy_bitmap_")] * len(ids)
    return Listing("Quick Draw's bitmaps", Images.join(parts), labels)


def _read_converted(layout: str, parts: Sequence[tuple[Path, str]], convert: Callable[[Path], Contents]) -> Listing:
    """Each file is unpacked once, into an array in the cache."""
    images: list[Images] = []
    labels: list[str] = []
    splits: list[str] = []
    for path, split in parts:
        stamp = digest([file_stamp(file) for file in (path, *_companions(path))])
        store = ArrayStore(path, cache_path("arrays", f"{stamp}.npy"), stamp)
        if not store.array.exists():
            cache_path("arrays", f"{stamp}.json").unlink(missing_ok=True)
        index = cached_json("arrays", stamp, partial(_convert, store, convert))
        images.append(Images.from_store(store, index["ids"]))
        labels += index["labels"]
        splits += [split] * len(index["labels"])
    return Listing(layout, Images.join(images), labels, splits)


def _companions(path: Path) -> list[Path]:
    """The file that holds the labels, or the class names, for the images in `path`."""
    if "idx3" in path.name:
        return sorted(path.parent.glob(f"{path.name.partition('-')[0]}-labels?idx1-ubyte*"))[:1]
    return [] if path.suffix else [file for name in ("meta", "batches.meta") if (file := path.with_name(name)).exists()]


def _convert(store: ArrayStore, convert: Callable[[Path], Contents]) -> dict[str, list[int] | list[str]]:
    try:
        pixels, labels = convert(store.source)
        if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((), (3,)) or pixels.ndim < 3:
            raise ValueError(f"its images are {pixels.dtype} of shape {list(pixels.shape)}, not bytes [N,H,W,3]")
        if len(pixels) != len(labels):
            raise ValueError(f"it has {len(pixels)} images and {len(labels)} labels")
    except (
        KeyError,
        ValueError,
        IndexError,
        TypeError,
        AttributeError,
        EOFError,
        zlib.error,
        gzip.BadGzipFile,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{store.source} is damaged or in another layout: {cause}.") from error
    with atomic_path(store.array) as unfinished, unfinished.open("wb") as file:
        np.save(file, pixels)
    return {"ids": _content_ids(store, len(labels)), "labels": labels}


def _content_ids(store: ArrayStore, most: int) -> list[int]:
    return [content_id(store.read(row)) for row in range(min(most, len(_mapped(store.array, store.stamp))))]


@lru_cache(maxsize=32)  # each map holds a file open
def _mapped(path: Path, stamp: str) -> Pixels:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.dtype != np.uint8 or (array.ndim < 3 and array.shape[1:] != (_SIDE**2,)):
            raise ValueError(f"it holds {array.dtype} of shape {list(array.shape)}")
    except (ValueError, EOFError) as error:
        reason = "it is not an array file" if "pickle" in str(error) else first_line(error)
        raise InputError(f"{path} is damaged, or not an array of images: {reason}.") from error
    return np.asarray(array.reshape(-1, _SIDE, _SIDE) if array.ndim == 2 else array)


def _learn2learn_contents(path: Path) -> Contents:
    stored = read_pickle(path)
    labels = {int(row): str(name) for name, rows in stored["class_dict"].items() for row in rows}
    if sorted(labels) != list(range(sum(map(len, stored["class_dict"].values())))):
        raise ValueError("its class_dict does not name each image once")
    return stored["image_data"], [labels[row] for row in range(len(labels))]


def _cifar_contents(path: Path) -> Contents:
    stored, meta = read_pickle(path), read_pickle(_companions(path)[0])
    prefix = "fine_" if "fine_labels" in stored else ""
    names = meta[f"{prefix}label_names"]
    return stored["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), [names[n] for n in stored[f"{prefix}labels"]]


def _mnist_contents(path: Path) -> Contents:
    if not _companions(path):
        raise KeyError("its labels file")
    images, labels = (
        gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        for file in (path, *_companions(path))
    )
    shape = np.frombuffer(images, ">u4", count=4)[1:]
    return np.frombuffer(images, np.uint8, offset=16).reshape(shape), list(map(str, labels[8:]))
