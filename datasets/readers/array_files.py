"""Files of arrays: .npz, .npy and restricted pickles. Each is unpacked once, and its images are memory-mapped."""

import gzip
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.cache import cache_path, cached_json, digest, file_stamp, store_array, store_json, stored_array
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path
from fsbench.datasets.decoding import as_ppm, to_rgb
from fsbench.datasets.deep_images import DeepImage, PixelRange
from fsbench.datasets.image_info import content_id
from fsbench.datasets.images import Images
from fsbench.datasets.readers.columns import SEVERAL, as_text
from fsbench.datasets.readers.pickles import read_pickle

PICKLE_SUFFIXES = (".pkl", ".pickle")
SUFFIXES = (".npz", ".npy", *PICKLE_SUFFIXES)

_VERSION = 3
_BITMAP_SIDE = 28  # of Quick Draw's flattened rows
_DAMAGE = (
    KeyError,
    ValueError,
    IndexError,
    TypeError,
    AttributeError,
    EOFError,
    MemoryError,
    zlib.error,
    zipfile.BadZipFile,
)

Load = Callable[[Path], dict[str, Any]]


@dataclass(frozen=True)
class ImageArray:
    source: Path
    key: str
    mapped: Path  # a .npy file
    stamp: str
    count: int
    classes: int = 0  # the length of its first axis, if that runs over classes
    is_float: bool = False
    levels: Sequence[Sequence[float]] = ()  # each image's, unless they are bytes


@dataclass(frozen=True)
class Unpacked:
    path: Path
    images: list[ImageArray]
    lists: dict[str, list[str]]
    names: dict[str, dict[str, str]]  # of classes, by number


@dataclass(frozen=True)
class ArrayStore:
    array: ImageArray
    pixel_range: PixelRange | None
    shows_key: bool  # whether its file has other images too

    def read(self, row: int) -> bytes:
        values = _mapped(self.array.mapped, self.array.stamp)[row]
        if values.dtype != np.uint8:
            values = np.asarray(DeepImage.of(values).in_bytes(self.pixel_range))
        return as_ppm(np.asarray(to_rgb(Image.fromarray(values))) if values.shape[2:] == (4,) else values)

    def name(self, row: int) -> str:
        return f"{self.array.source.name}{f':{self.array.key}' if self.shows_key else ''}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {f'{self.array.key} in ' if self.shows_key else ''}{self.array.source}"


def images_of(array: ImageArray, pixel_range: PixelRange | None = None, *, shows_key: bool = False) -> Images:
    store = ArrayStore(array, pixel_range, shows_key)
    key = digest(array.stamp, array.key, array.count, pixel_range)
    ids = stored_array("arrays", key)
    if ids is None:
        ids = np.array([content_id(store.read(row)) for row in range(array.count)], dtype=np.uint64)
        store_array("arrays", key, ids)
    return Images.from_store(store, ids)


def bitmaps_in(path: Path, most: int) -> ImageArray:
    """The first images of a .npy file of bytes."""
    stamp = digest(file_stamp(path))
    pixels = _mapped(path, stamp)
    return ImageArray(path, "", path, stamp, min(most, len(pixels)))


def unpack(path: Path, load: Load | None = None, companions: Sequence[Path] = ()) -> Unpacked:
    """`load` is for a format of its own, and may also read the `companions`."""
    stamp = digest(_VERSION, [file_stamp(file) for file in (path, *companions)])
    compute = partial(_unpack, path, load or _load, stamp)
    index = cached_json("arrays", stamp, compute)
    if any(_checksum(cache_path("arrays", name)) != checksum for name, checksum in index["checksums"].items()):
        store_json("arrays", stamp, index := compute())
        _mapped.cache_clear()
    images = [
        ImageArray(path, mapped=cache_path("arrays", name) if name else path, stamp=stamp, **facts)
        for name, facts in index["images"]
    ]
    return Unpacked(path, images, index["lists"], index["names"])


def array_shapes(path: Path) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """Of a .npz or .npy file, from the headers alone. Empty if it is damaged, which reading it will then explain."""

    def header(stream: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, kind = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(
            stream
        )
        return shape, kind

    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return {"": header(file)}
            with zipfile.ZipFile(file) as archive:
                return {name.removesuffix(".npy"): header(archive.open(name)) for name in archive.namelist()}
    except _DAMAGE:
        return {}


def _load(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return read_pickle(path)
    if any(kind.hasobject for _, kind in array_shapes(path).values()):
        raise InputError(
            f"{path} has an array of Python objects, which is not loaded because that can run code. Save text as "
            "np.array(labels, dtype=str), and images as one array of numbers."
        )
    if path.suffix.lower() == ".npy":
        return {"": np.lib.format.open_memmap(path, "r")}
    with path.open("rb") as stored, np.lib.npyio.NpzFile(stored, allow_pickle=False) as file:
        return dict(file)


def _unpack(path: Path, load: Load, stamp: str) -> dict[str, Any]:
    index: dict[str, Any] = {"images": [], "checksums": {}, "lists": {}, "names": {}}
    try:
        for key, value in _entries(load(path)):
            if isinstance(value, dict):
                index["names"][key] = value
            elif isinstance(value, list):
                index["lists"][key] = value
            else:
                name = "" if isinstance(value, np.memmap) else f"{stamp}.{len(index['images'])}.npy"
                index["images"].append((name, _facts(key, value)))
                if name:
                    with atomic_path(cache_path("arrays", name)) as unfinished, unfinished.open("wb") as file:
                        np.save(file, value)
                    index["checksums"][name] = _checksum(cache_path("arrays", name))
    except InputError:
        raise
    except (*_DAMAGE, gzip.BadGzipFile) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged or in another layout: {cause}.") from error
    return index


def _entries(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Images as an array, a list of text, or the classes' names by their numbers."""
    for name, value in content.items():
        key = f"{prefix}{name}"
        if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
            value = np.stack(value) if len({item.shape for item in value}) == 1 else None
        if isinstance(value, dict) and value:
            yield from _dictionary(key, value)
        elif isinstance(value, np.ndarray) and value.ndim > 2 and value.size:
            yield key, value
        elif isinstance(value, np.ndarray) and value.ndim == 2 and value.shape[1] > 1:
            if value.dtype.kind in "biuf" and np.isin(value, (0, 1)).all():  # one-hot
                yield key, [SEVERAL.join(map(str, np.flatnonzero(row))) or "-1" for row in value]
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


def _facts(key: str, values: NDArray[Any]) -> dict[str, Any]:
    pixels = _as_images(values)
    facts: dict[str, Any] = {"key": key, "count": len(pixels), "classes": len(values) if values.ndim == 5 else 0}
    if pixels.dtype != np.uint8:
        facts |= {"is_float": pixels.dtype.kind == "f", "levels": [DeepImage.of(image).levels for image in pixels]}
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
    try:
        return _as_images(np.asarray(np.lib.format.open_memmap(path, "r")))
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged, or not an array of images: {first_line(error)}.") from error


def _checksum(path: Path) -> int | None:
    running = 0
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                running = zlib.crc32(block, running)
    except FileNotFoundError:
        return None
    return running
