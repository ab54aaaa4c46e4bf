"""Whether each image decodes, its size, and a thumbnail to find its copies by."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import digest
from fsbench.core.errors import InputError, UnreadableImageError
from fsbench.core.processes import pieces
from fsbench.datasets.images import Images, as_stored, feature_width, known_looks
from fsbench.datasets.looks import FILES_PER_TASK, Looks, cached_looks, joined, look_at_bytes, looks_key

SKIP_REMEDY = "Replace or remove it, or go on without it with --skip-unreadable."

_FILES_PER_SHARD = 128 * FILES_PER_TASK


@dataclass(frozen=True, eq=False)
class Scan:
    files: Images
    file_of: NDArray[np.int64]  # for each of the images scanned, its place in `files`
    sizes: NDArray[np.uint32]  # [files,2]: width and height
    thumbnails: NDArray[np.uint8]  # [files,12,12], grey

    @property
    def readable(self) -> NDArray[np.bool_]:
        """For each of the images scanned."""
        return self.sizes[self.file_of, 0] > 0


def scan(images: Images) -> Scan:
    """Image files were looked at when they were listed. Arrays and objects are looked at now."""
    files, file_of = as_stored(images)
    looks, is_known = known_looks(files)
    if feature_width(images):  # their reader has checked them, and a blank thumbnail is a copy of none
        looks["size"] = 1
    elif not is_known.all():
        looks[~is_known] = _look_at(files.select(np.flatnonzero(~is_known)))
    return Scan(files, file_of, looks["size"], looks["thumbnail"])


def why_unreadable(images: Images, position: int) -> str:
    try:
        images.open(position)
    except UnreadableImageError as error:
        return str(error)
    raise InputError(f"{images._describe(position)} changed while it was being read. Run the command again.")


def require_readable(images: Images) -> None:
    broken = np.flatnonzero(~scan(images).readable)
    if len(broken):
        others = (
            f" {len(broken) - 1} more are unreadable; `fsbench data inspect` lists them." if len(broken) > 1 else ""
        )
        raise InputError(f"{why_unreadable(images, broken[0])} {SKIP_REMEDY}{others}")


def _look_at(files: Images) -> Looks:
    def tasks(shard: range) -> Iterator[list[bytes]]:
        return (list(map(files._read, task)) for task in pieces(shard, FILES_PER_TASK))

    shards = pieces(range(len(files)), _FILES_PER_SHARD)
    keys = [digest(files.select(shard).digest, looks_key()) for shard in shards]
    work = {key: (len(shard), tasks(shard)) for key, shard in zip(keys, shards, strict=True)}
    return joined(map(cached_looks("scans", "Checking", look_at_bytes, work).__getitem__, keys))
