"""Collections of images that are decoded only when they are used."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.processes import pieces, usable_cores
from fsbench.core.seeds import counter_hash
from fsbench.datasets.decoding import decode
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.image_info import INFO, ImageInfo, content_id
from fsbench.datasets.resizing import SQUASHING, Lookup, Resizing

# One record per image. `id` names the content; `store` and `row` say where it lies, and `stored_id` what lies
# there; `turns` (quarter turns) and `inverted` are applied after decoding.
RECORD = np.dtype(
    [("id", "<u8"), ("stored_id", "<u8"), ("store", "<u2"), ("row", "<i8"), ("turns", "u1"), ("inverted", "?")]
)

_MOST_WORKERS = 16
_FILES_PER_WORKER = 32
_LEAST_THREADED_BYTES = 2048  # smaller files take mostly Python's own time, which threads cannot share

_Value = TypeVar("_Value")
Square = Callable[[Image.Image, int], NDArray[Any]]


class Store(Protocol):
    """Encoded image files, by row."""

    def read(self, row: int) -> bytes: ...

    def name(self, row: int) -> str:
        """The image's path within its dataset."""

    def describe(self, row: int) -> str:
        """Where a user would find this image."""


@dataclass(frozen=True)
class FeatureStore:
    """Features [N,D] in place of files."""

    features: NDArray[np.float32]
    path: Path
    prefix: str  # of its rows' names

    def read(self, row: int) -> bytes:
        raise InputError("This needs images, and the dataset holds precomputed features.")

    def name(self, row: int) -> str:
        return f"{self.prefix}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.path}"


class _Source(NamedTuple):
    store: Store
    info: ImageInfo | None = None  # by row, if its reader took them
    pixel_range: PixelRange | None = None


def rotated_name(name: str, turns: int) -> str:
    return f"{name}@{90 * turns}" if turns else name


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """Images without labels."""

    _sources: tuple[_Source, ...]
    _records: NDArray[np.void]
    _parts: tuple["Images", ...] = ()
    _hides_paths: bool = False
    _resizing: Resizing = SQUASHING

    @classmethod
    def from_store(cls, store: Store, ids: ArrayLike) -> Self:
        content_ids = np.asarray(ids, dtype=np.uint64)
        records = np.zeros(len(content_ids), dtype=RECORD)
        records["id"] = records["stored_id"] = content_ids
        records["row"] = np.arange(len(records))
        return cls((_Source(store),), records)

    @classmethod
    def join(cls, parts: Sequence["Images"]) -> Self:
        sources: list[_Source] = []
        blocks = []
        for part in parts:
            records = part._records.copy()
            records["store"] += len(sources)
            sources += part._sources
            blocks.append(records)
        hides_paths = any(part._hides_paths for part in parts)
        return cls(tuple(sources), np.concatenate(blocks), (), hides_paths, parts[0]._resizing)

    @classmethod
    def pool(cls, datasets: Sequence["Images"]) -> Self:
        """All their images, with no trace of their classes. Which dataset an image is from stays known."""
        parts = tuple(replace(part.in_content_order(), _hides_paths=True) for part in datasets)
        return replace(cls.join(parts).in_content_order(), _parts=parts)

    @property
    def parts(self) -> tuple["Images", ...]:
        return self._parts or (self,)

    def __len__(self) -> int:
        return len(self._records)

    @cached_property
    def ids(self) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self._records["id"])

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.ids.tobytes()).hexdigest()[:32]

    def select(self, positions: ArrayLike) -> Self:
        return replace(self, _records=self._records[np.asarray(positions, dtype=np.int64)], _parts=())

    def in_content_order(self) -> Self:
        """Each distinct image once, in an order that says nothing of its class or file name."""
        return self.select(np.unique(self.ids, return_index=True)[1])

    def altered(self, *, turns: int = 0, inverted: bool = False) -> Self:
        """The stored images rotated or inverted; these are other images, with other ids."""
        if not turns and not inverted:
            return self
        records = self._records.copy()
        records["id"] = counter_hash(self.ids, turns, inverted)
        records["turns"], records["inverted"] = turns, inverted
        return replace(self, _records=records)

    def open(self, position: int) -> Image.Image:
        """One image in RGB, at its stored size."""
        return self._decode(position, self._read(position))

    def _decode(self, position: int, stored: bytes) -> Image.Image:
        _, _, store, _, turns, inverted = self._records[position].item()
        image = decode(stored, self._describe(position), self._sources[store].pixel_range)
        if turns:
            image = image.rotate(90 * turns, expand=True)
        return ImageOps.invert(image) if inverted else image

    def pixels(self, positions: ArrayLike, size: int) -> NDArray[np.uint8]:
        """positions [...] -> [...,3,size,size], each image made square as the method's test images are."""
        return self._squares(positions, size, self._resizing, np.uint8)

    def _squares(self, positions: ArrayLike, size: int, square: Square, kind: type) -> NDArray[Any]:
        wanted = np.asarray(positions, dtype=np.int64)
        distinct, inverse = np.unique(wanted, return_inverse=True)
        decoded: NDArray[Any] = np.empty((len(distinct), 3, size, size), dtype=kind)
        order = storage_order(self, distinct)
        self._resizing.at(size)  # any library is imported here, and not in the workers
        squares = self.map_files(lambda position, stored: square(self._decode(position, stored), size), distinct[order])
        for slot, pixels in zip(order, progress(squares, "Decoding", "images", total=len(order)), strict=True):
            decoded[slot] = pixels
        return decoded[inverse.reshape(wanted.shape)]

    def map_files(self, work: Callable[[int, bytes], _Value], positions: Iterable[int]) -> Iterator[_Value]:
        """`work(position, stored bytes)` for each, in order. Workers do it; stores are read from this thread alone."""

        def do_share(share: list[tuple[int, bytes]]) -> list[_Value]:
            return [work(position, stored) for position, stored in share]

        workers, remaining = min(usable_cores(), _MOST_WORKERS), iter(positions)
        with ThreadPoolExecutor(workers) as pool:
            while chosen := list(islice(remaining, workers * _FILES_PER_WORKER)):
                files = [(position, self._read(position)) for position in chosen]
                if workers == 1 or sum(len(stored) for _, stored in files) < _LEAST_THREADED_BYTES * len(files):
                    yield from do_share(files)
                else:
                    length = math.ceil(len(files) / workers)
                    shares = pieces(files, length)
                    yield from chain.from_iterable(pool.map(do_share, shares))

    def names(self, positions: ArrayLike) -> list[str]:
        """Each image's path within its dataset. In a `pool`, where that could show its class, its content id."""
        if self._hides_paths:
            return [f"{image_id:016x}" for image_id in self.ids[np.asarray(positions, dtype=np.int64)].tolist()]
        records = self._records[np.asarray(positions, dtype=np.int64)][["store", "row", "turns"]].tolist()
        return [rotated_name(self._sources[store].store.name(row), turns) for store, row, turns in records]

    def _read(self, position: int) -> bytes:
        _, _, store, row, _, _ = self._records[position].item()
        return self._sources[store].store.read(row)

    def _describe(self, position: int) -> str:
        _, _, store, row, _, _ = self._records[position].item()
        return self._sources[store].store.describe(row)


def resized_by(images: Images, resizing: Resizing) -> Images:
    if resizing == images._resizing:
        return images
    return replace(images, _resizing=resizing, _parts=tuple(resized_by(part, resizing) for part in images._parts))


def resizing_of(images: Images) -> Resizing:
    return images._resizing


def indexed(store: Store, info: ImageInfo) -> Images:
    return replace(Images.from_store(store, info["id"]), _sources=(_Source(store, info),))


def features_in(values: NDArray[Any], path: Path, prefix: str) -> Images:
    features = checked_features(values, path)
    return Images.from_store(FeatureStore(features, path, prefix), [content_id(row.tobytes()) for row in features])


def checked_features(values: NDArray[Any], path: Path) -> NDArray[np.float32]:
    """[N,D], with any axes of length 1."""
    if values.dtype.kind not in "biuf" or sum(side > 1 for side in values.shape[1:]) != 1 or not values.size:
        raise InputError(
            f"The features of {path} must be numbers of shape [N, D], and are {values.dtype} of shape "
            f"{list(values.shape)}. Pool any feature maps first."
        )
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(values.reshape(len(values), -1), dtype="<f4")
    if len(broken := np.flatnonzero(~np.isfinite(features).all(axis=1))):
        raise InputError(f"Row {broken[0]} of {path} has a NaN or infinite feature; {len(broken)} rows do in all.")
    # Beyond these, squares overflow or the heads' small constants take over, and scores would sink without an error.
    largest = float(max(features.max(), -features.min()))
    if not 1e-4 <= largest <= 1e6:
        raise InputError(f"The largest feature in {path} is {largest:g}. Rescale them, so that it is from 1e-4 to 1e6.")
    return features


def scaled_by(images: Images, pixel_range: PixelRange, is_deep: NDArray[np.bool_]) -> Images:
    """Those of more than 8 bits, which `is_deep` marks, then have other pixels, and so other ids."""
    records = images._records.copy()
    records["id"][is_deep] = counter_hash(images.ids[is_deep], *np.array(pixel_range, "<f8").view("<u8"))
    sources = tuple(source._replace(pixel_range=pixel_range) for source in images._sources)
    return replace(images, _sources=sources, _records=records)


def known_info(images: Images) -> tuple[ImageInfo, NDArray[np.bool_]]:
    """[len]: what the readers saw of each image, and whether they looked."""
    info, is_known = np.zeros(len(images), dtype=INFO), np.zeros(len(images), dtype=bool)
    stores, rows = np.ascontiguousarray(images._records["store"]), images._records["row"]
    for number, source in enumerate(images._sources):
        if source.info is not None:
            places = np.flatnonzero(stores == number)
            info[places], is_known[places] = source.info[rows[places]], True
    return info, is_known


def feature_width(images: Images) -> int:
    """0 unless they are precomputed features."""
    if isinstance(images._resizing, Lookup):
        return images._resizing.width
    store = images._sources[0].store if images._sources else None
    return store.features.shape[1] if isinstance(store, FeatureStore) else 0


def are_bytes(images: Images, size: int) -> bool:
    """Whether `inputs_of` gives bytes."""
    return not (feature_width(images) or images._resizing.at(size).gives_floats)


def inputs_of(images: Images, positions: ArrayLike, size: int) -> NDArray[np.uint8] | NDArray[np.float32]:
    """positions [...] -> their pixels [...,3,size,size], as bytes or in 0..1; or their precomputed features [...,D]."""
    if are_bytes(images, size):
        return images.pixels(positions, size)
    if isinstance(images._resizing, Lookup):
        names = replace(images, _hides_paths=False).names(np.ravel(positions))
        return images._resizing.features(names).reshape(*np.shape(positions), images._resizing.width)
    if not feature_width(images):
        return images._squares(positions, size, images._resizing.exactly, np.float32)
    records = images._records[np.asarray(positions, dtype=np.int64)]
    features = np.empty((*records.shape, feature_width(images)), dtype=np.float32)
    for number, (store, _, _) in enumerate(images._sources):
        assert isinstance(store, FeatureStore)
        features[records["store"] == number] = store.features[records["row"][records["store"] == number]]
    return features


# Storage order reveals the classes, so these are not methods of `Images`, which an unsupervised `fit` receives.


def storage_order(images: Images, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The permutation of `positions` that reads each store front to back."""
    records = images._records[positions]
    return np.lexsort((records["row"], records["store"]))


def as_stored(images: Images) -> tuple[Images, NDArray[np.int64]]:
    """The distinct files behind the images, unaltered and in storage order; and each image's file [len]."""
    _, first, file_of = np.unique(images._records["stored_id"], return_index=True, return_inverse=True)
    order = storage_order(images, first)
    records = images._records[first[order]]
    records["id"], records["turns"], records["inverted"] = records["stored_id"], 0, False
    return replace(images, _records=records), np.argsort(order)[file_of]
