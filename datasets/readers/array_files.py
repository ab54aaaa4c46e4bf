"""Files of arrays: .npz, .npy, .safetensors and restricted pickles. Images are unpacked once, and memory-mapped."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError

from fsbench.core.cache import cache_path, cached_json, digest, file_stamp, store_array, store_json, stored_array
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path
from fsbench.datasets.decoding import MAX_PIXELS, as_ppm, to_rgb
from fsbench.datasets.deep_images import DeepImage, PixelRange
from fsbench.datasets.image_info import content_id
from fsbench.datasets.images import Images, features_in
from fsbench.datasets.readers.columns import SEVERAL, as_text
from fsbench.datasets.readers.listing import words_of
from fsbench.datasets.readers.pickles import read_pickle

SUFFIXES = (".npz", ".npy", ".safetensors", ".pkl", ".pickle")
FEATURE_WORDS = frozenset({"feature", "features", "feats", "embedding", "embeddings"})

_VERSION = 4
_BITMAP_SIDE = 28  # of Quick Draw's flattened rows
_DAMAGE = (LookupError, ValueError, TypeError, AttributeError, EOFError, MemoryError, SafetensorError)
_BAD_ARCHIVE = (zlib.error, zipfile.BadZipFile, gzip.BadGzipFile)

Load = Callable[[Path], dict[str, Any]]


@dataclass(frozen=True)
class Array:
    """Of images, or of features."""

    source: Path
    key: str
    mapped: Path | None  # a .npy file of images
    stamp: str
    count: int
    classes: int = 0  # the length of its first axis, if that runs over classes
    is_float: bool = False
    levels: Sequence[Sequence[float]] = ()  # each image's, unless they are bytes
    may_be_features: bool = False  # as a transformer's tokens [N,T,D] are


class Unpacked(NamedTuple):
    path: Path
    arrays: list[Array]
    lists: dict[str, list[str]]
    names: dict[str, dict[str, str]]  # of classes, by number


class ArrayStore(NamedTuple):
    array: Array
    pixel_range: PixelRange | None
    prefix: str  # of its rows' names

    def read(self, row: int) -> bytes:
        values = _mapped(self.array.mapped, self.array.stamp)[row]
        try:
            if values.dtype != np.uint8:
                values = np.asarray(DeepImage.of(values).in_bytes(self.pixel_range))
            return as_ppm(np.asarray(to_rgb(Image.fromarray(values))) if values.shape[2:] == (4,) else values)
        except ValueError as error:
            raise InputError(f"Cannot decode {self.describe(row)}: {first_line(error)}.") from error

    def name(self, row: int) -> str:
        return f"{self.prefix}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.array.source.with_name(self.prefix.replace('/', '.'))}"


def images_of(array: Array, pixel_range: PixelRange | None = None, *, shows_key: bool = False) -> Images:
    """`shows_key` is for a file that has other images too."""
    prefix = array.source.name + (f":{array.key}" if shows_key else "")
    if array.mapped is None:
        return features_in(dict(_entries(_load(array.source)))[array.key], array.source, prefix)
    store, key = ArrayStore(array, pixel_range, prefix), digest(array.stamp, array.key, array.count, pixel_range)
    ids = stored_array("arrays", key)
    if ids is None:
        ids = np.array([content_id(store.read(row)) for row in range(array.count)], dtype=np.uint64)
        store_array("arrays", key, ids)
    return Images.from_store(store, ids)


def unpack(path: Path, load: Load | None = None, companions: Sequence[Path] = ()) -> Unpacked:
    """`load` is for a format of its own, and may also read the `companions`."""
    stamp = digest(_VERSION, [file_stamp(file) for file in (path, *companions)])
    compute = partial(_unpack, path, load or _load, stamp)
    index = cached_json("arrays", stamp, compute)
    if any(_checksum(cache_path("arrays", name)) != checksum for name, checksum in index["checksums"].items()):
        store_json("arrays", stamp, index := compute())
        _mapped.cache_clear()
    places = {None: None, "": path} | {name: cache_path("arrays", name) for name in index["checksums"]}
    arrays = [Array(path, mapped=places[name], stamp=stamp, **facts) for name, facts in index["arrays"]]
    return Unpacked(path, arrays, index["lists"], index["names"])


def array_shapes(path: Path) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Of a .npz or .npy file, from the headers alone. Empty if it is damaged, which reading it will then explain."""

    def header(stream: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
        npy = np.lib.format
        is_first = npy.read_magic(stream) == (1, 0)
        shape, _, kind = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
        return shape, kind

    try:
        with path.open("rb") as file:
            if path.suffix.lower() != ".npz":
                return [header(file)]
            with zipfile.ZipFile(file) as archive:
                return [header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")]
    except (*_DAMAGE, *_BAD_ARCHIVE):
        return []


def _load(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".pkl", ".pickle"):
        return read_pickle(path)
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file  # NumPy has no bfloat16

        return {key: (one.float() if one.is_floating_point() else one).numpy() for key, one in load_file(path).items()}
    for shape, kind in array_shapes(path):
        _require_within_limit(shape, path)
        if kind.hasobject:
            raise InputError(
                f"{path} has an array of Python objects, which is not loaded because that can run code. Save text as "
                "np.array(labels, dtype=str), and images as one array of numbers."
            )
    if path.suffix.lower() == ".npy":
        return {"": np.lib.format.open_memmap(path, "r")}
    with path.open("rb") as stored, np.lib.npyio.NpzFile(stored, allow_pickle=False) as file:
        return dict(file)


def _require_within_limit(shape: tuple[int, ...], path: Path) -> None:
    sides = list(shape[2:] if len(shape) == 5 else shape[1:] or shape)
    if len(sides) == 3 and min(sides[0], sides[2]) <= 4:
        sides.remove(min(sides[0], sides[2]))  # the channels
    if math.prod(sides) > MAX_PIXELS:
        raise InputError(
            f"{path} has an array of shape {list(shape)}, beyond the limit of {MAX_PIXELS:,} pixels an image."
        )


def _unpack(path: Path, load: Load, stamp: str) -> dict[str, Any]:
    index: dict[str, Any] = {"arrays": [], "checksums": {}, "lists": {}, "names": {}}
    try:
        for key, value in _entries(load(path)):
            if isinstance(value, dict | list):
                index["names" if isinstance(value, dict) else "lists"][key] = value
                continue
            _require_within_limit(value.shape, path)
            if _are_features(value, key or path.stem):
                index["arrays"].append((None, {"key": key, "count": len(value)}))
                continue
            name = "" if isinstance(value, np.memmap) else f"{stamp}.{len(index['arrays'])}.npy"
            index["arrays"].append((name, _facts(key, value)))
            if name:
                with atomic_path(cache_path("arrays", name)) as unfinished, unfinished.open("wb") as file:
                    np.save(file, value)
                index["checksums"][name] = _checksum(cache_path("arrays", name))
    except InputError:
        raise
    except (*_DAMAGE, *_BAD_ARCHIVE) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged or in another layout: {cause}.") from error
    return index


def _entries(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Images or features as an array, a list of text, or the classes' names by their numbers."""
    for name, value in content.items():
        key = f"{prefix}{name}"
        if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
            if len({item.shape for item in value}) > 1:
                raise ValueError(f"the arrays in '{key}' differ in size")
            value = np.stack(value)
        if isinstance(value, dict) and value:
            yield from _dictionary(key, value)
        elif isinstance(value, np.ndarray) and value.ndim > 1 and value.size > len(value):
            is_one_hot = (
                value.ndim == 2
                and np.isin(value[:100], (0, 1)).all()
                and value[:100].mean() <= 0.5
                and np.isin(value, (0, 1)).all()
            )
            if is_one_hot and FEATURE_WORDS.isdisjoint(words_of(key)):
                yield key, [SEVERAL.join(map(str, np.flatnonzero(row))) for row in value]
            elif value.dtype.kind in "biuf":
                yield key, value
        elif isinstance(value, np.ndarray | list):
            yield key, list(map(as_text, value.ravel().tolist() if isinstance(value, np.ndarray) else value))


def _dictionary(key: str, content: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    values = list(content.values())
    if all(isinstance(value, int) for value in values):
        yield key, {str(number): str(name) for name, number in content.items()}
    elif all(isinstance(value, str) for value in values):
        yield key, {str(number): name for number, name in content.items()}
    elif key.endswith("class_dict"):  # learn2learn's: each class's rows
        labels = {int(row): str(name) for name, rows in content.items() for row in rows}
        if sorted(labels) != list(range(sum(map(len, values)))):
            raise ValueError("its class_dict does not name each image once")
        yield key.removesuffix("class_dict") + "label", [labels[row] for row in range(len(labels))]
    else:
        yield from _entries(content, f"{key}/")


def _are_features(values: NDArray[Any], name: str) -> bool:
    """No image is one pixel high. Some libraries call images "features", but those are bytes."""
    is_flat = sum(side > 1 for side in values.shape[1:]) == 1
    if values.dtype == np.uint8:
        return is_flat and values.shape[1:] != (_BITMAP_SIDE**2,)
    return is_flat or not FEATURE_WORDS.isdisjoint(words_of(name))


def _facts(key: str, values: NDArray[Any]) -> dict[str, Any]:
    pixels = _as_images(values)
    facts: dict[str, Any] = {"key": key, "count": len(pixels), "classes": len(values) if values.ndim == 5 else 0}
    if pixels.dtype != np.uint8:
        facts |= {"is_float": pixels.dtype.kind == "f", "levels": [DeepImage.of(image).levels for image in pixels]}
        short, long = sorted(pixels.shape[1:3])
        facts["may_be_features"] = facts["is_float"] and bool(long > 3 * short or pixels.min() < 0)
    return facts


def _as_images(values: NDArray[Any]) -> NDArray[Any]:
    """-> [N,H,W] or [N,H,W,C], from those, from [N,C,H,W], or from [classes,images,...] of either."""
    pixels = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    if pixels.shape[1:] == (_BITMAP_SIDE**2,):
        return pixels.reshape(-1, _BITMAP_SIDE, _BITMAP_SIDE)
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3, 4) and pixels.shape[1] in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.dtype.kind not in "biuf" or pixels.ndim < 3 or pixels.shape[3:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"it holds {values.dtype} of shape {list(values.shape)}, and not images [N,H,W] or [N,H,W,3]")
    return pixels[..., 0] if pixels.shape[3:] == (1,) else pixels


@lru_cache(maxsize=32)  # each map holds a file open
def _mapped(path: Path, stamp: str) -> NDArray[Any]:
    return _as_images(np.asarray(np.lib.format.open_memmap(path, "r")))


def _checksum(path: Path) -> int | None:
    running = 0
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                running = zlib.crc32(block, running)
    except FileNotFoundError:
        return None
    return running
