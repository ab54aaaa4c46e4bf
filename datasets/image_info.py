"""The first look at a stored file: its content id, size, thumbnail and bit depth, all from one read."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.cache import store_array, stored_array
from fsbench.core.errors import UnreadableImageError
from fsbench.core.log import progress
from fsbench.core.processes import in_parallel
from fsbench.datasets.decoding import load, reads_heif
from fsbench.datasets.deep_images import DeepImage

THUMBNAIL_SIDE = 12
FILES_PER_TASK = 64
BYTES, WHOLE_NUMBERS, FLOATS = range(3)

INFO = np.dtype(
    [
        ("id", "<u8"),
        ("size", "<u4", 2),  # width and height; 0 if it is unreadable
        ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # grey, to find its copies by
        ("depth", "u1"),  # BYTES, WHOLE_NUMBERS or FLOATS
        ("levels", "<f8", 4),  # `DeepImage.levels`, for the last two
        ("is_animated", "?"),
        ("is_lossy", "?"),  # whether its format may have changed its pixels
        ("is_flat", "?"),  # whether it has only a few colours, as a mask has
    ]
)
ImageInfo = NDArray[np.void]
# Left, top, right, bottom; the last two are exclusive. A negative bottom counts up from the lower edge.
Box = tuple[int, int, int, int]

_VERSION = 3
_MOST_FLAT_COLOURS = 32
# Threads share only the decoder's own time. For fewer files than this, processes would not repay their start.
_LEAST_FOR_PROCESSES = 4000
_Task = TypeVar("_Task")


def content_id(stored: bytes) -> int:
    return int.from_bytes(hashlib.sha256(stored).digest()[:8], "little")


def info_key() -> tuple[int, bool]:
    """What a look depends on beside its file."""
    return _VERSION, reads_heif()


def on_all_cores(read_files: Callable[[_Task], ImageInfo], tasks: Iterable[_Task], files: int) -> Iterator[ImageInfo]:
    """In order. `files` is their number in all the tasks."""
    return in_parallel(read_files, tasks, in_processes=files >= _LEAST_FOR_PROCESSES)


def cached_info(
    kind: str,
    description: str,
    read_files: Callable[[Any], ImageInfo],
    shards: Mapping[str, tuple[int, Iterable[Sized]]],
) -> dict[str, ImageInfo]:
    """`shards` has, by cache key, the number of files and the tasks that hold them. Only new shards' tasks are read.

    Each shard is stored as it ends, so an interrupted look at a large dataset goes on from there.
    """
    info = {key: stored for key in shards if (stored := stored_array(kind, key)) is not None}
    new = {key: shard for key, shard in shards.items() if key not in info}
    total, sizes = sum(count for count, _ in new.values()), deque[int]()

    def tasks() -> Iterator[Sized]:
        for task in chain.from_iterable(own for _, own in new.values()):
            sizes.append(len(task))
            yield task

    found = on_all_cores(read_files, tasks(), total)
    with progress(None, description, "files", total=total) as bar:
        for key, (missing, _) in new.items():
            parts = []
            while missing:
                parts.append(next(found))
                missing -= sizes[0]
                bar.update(sizes.popleft())
            info[key] = joined(parts)
            store_array(kind, key, info[key])
    return info


def joined(parts: Iterable[ImageInfo]) -> ImageInfo:
    return np.concatenate([np.empty(0, INFO), *parts])


def info_of_bytes(files: Sequence[bytes]) -> ImageInfo:
    return np.array([read_info(stored)[0] for stored in files], dtype=INFO)


def read_info(stored: bytes, boxes: Sequence[Box] = ()) -> list[tuple[Any, ...]]:
    """One INFO for the file; or one for each of its boxes, with the file's id."""
    file_id = content_id(stored)
    unreadable = (file_id, 0, 0, BYTES, 0, False, False, False)
    try:
        loaded = load(stored, "", least_side=None if boxes else 8 * THUMBNAIL_SIDE)
        deep = loaded.image if isinstance(loaded.image, DeepImage) and not boxes else None
        # The dataset's range is not known yet, and copies are found by correlation, which no range changes.
        image = loaded.rgb(deep.extremes if deep else None)
    except (UnreadableImageError, ValueError):
        return [unreadable] * (len(boxes) or 1)
    if boxes:
        parts = [image.crop(box) if (box := within(image.size, given)) else None for given in boxes]
        return [
            (file_id, part.size, _thumbnail(part), BYTES, 0, False, False, False) if part else unreadable
            for part in parts
        ]
    depth = BYTES if deep is None else FLOATS if deep.is_float else WHOLE_NUMBERS
    is_flat = image.getcolors(min(_MOST_FLAT_COLOURS, image.width * image.height // 16)) is not None
    facts = loaded.is_animated, loaded.is_lossy, is_flat
    return [(file_id, loaded.size, _thumbnail(image), depth, deep.levels if deep else 0, *facts)]


def within(size: tuple[int, int], box: Box) -> Box | None:
    """The part of the box that lies in an image of this size."""
    columns, rows = range(size[0])[max(box[0], 0) : max(box[2], 0)], range(size[1])[max(box[1], 0) : box[3]]
    return (columns.start, rows.start, columns.stop, rows.stop) if columns and rows else None


def _thumbnail(image: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(image.convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR))
