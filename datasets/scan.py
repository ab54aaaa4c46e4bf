"""Whether each image decodes, its size, and a thumbnail to find its copies by."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import digest, store_array, stored_array
from fsbench.core.errors import InputError, UnreadableImageError
from fsbench.core.log import progress
from fsbench.datasets.images import Images, as_stored, feature_width, known_looks
from fsbench.datasets.looks import FILES_PER_TASK, LOOK, Looks, look_at_bytes, looks_key, on_all_cores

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
    """Cached in shards, so that an interrupted scan of a large dataset goes on from where it stopped."""
    looks, places = np.zeros(len(files), dtype=LOOK), range(len(files))
    missing: dict[str, range] = {}
    for shard in _pieces(places, _FILES_PER_SHARD):
        key = digest(files.select(shard).digest, looks_key())
        if (stored := stored_array("scans", key)) is None:
            missing[key] = shard
        else:
            looks[shard] = stored
    count = sum(map(len, missing.values()))
    tasks = (list(map(files._read, task)) for shard in missing.values() for task in _pieces(shard, FILES_PER_TASK))
    found = on_all_cores(look_at_bytes, tasks, count)
    with progress(None, "Checking", "images", total=count) as bar:
        for key, shard in missing.items():
            for task in _pieces(shard, FILES_PER_TASK):
                looks[task] = next(found)
                bar.update(len(task))
            store_array("scans", key, looks[shard])
    return looks


def _pieces(places: range, length: int) -> list[range]:
    return [places[start : start + length] for start in range(0, len(places), length)]
