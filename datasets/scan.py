"""One look at every stored file: whether it decodes, its size, and a thumbnail to find its copies by."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from fsbench.core.cache import store_array, stored_array
from fsbench.core.errors import InputError, UnreadableImageError
from fsbench.core.log import progress
from fsbench.datasets.decoding import decode_sized
from fsbench.datasets.images import Images, as_stored, feature_width

THUMBNAIL_SIDE = 12
SKIP_REMEDY = "Replace or remove it, or go on without it with --skip-unreadable."

# An unreadable file has the size 0 by 0.
_FACTS = np.dtype([("size", "<u4", 2), ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE))])
_FILES_PER_SHARD = 8192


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
    """Cached in shards, so that an interrupted scan of a large dataset goes on from where it stopped."""
    files, file_of = as_stored(images)
    facts = np.zeros(len(files), dtype=_FACTS)
    if feature_width(images):  # their reader has checked them, and a blank thumbnail is a copy of none
        return Scan(files, file_of, facts["size"] + 1, facts["thumbnail"])
    with progress(None, "Checking", "images", total=len(files)) as bar:
        for start in range(0, len(files), _FILES_PER_SHARD):
            shard = files.select(range(start, min(start + _FILES_PER_SHARD, len(files))))
            facts[start : start + len(shard)] = _cached_facts(shard)
            bar.update(len(shard))
    return Scan(files, file_of, facts["size"], facts["thumbnail"])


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


def _cached_facts(files: Images) -> NDArray[np.void]:
    facts = stored_array("scans", files.digest)
    if facts is None:
        facts = np.fromiter(files.map_files(_facts, range(len(files)), partial(_read, files)), _FACTS, len(files))
        store_array("scans", files.digest, facts)
    return facts


def _read(files: Images, position: int) -> bytes:
    try:
        return files._read(position)
    except UnreadableImageError:  # a crop of a broken file
        return b""


def _facts(position: int, stored: bytes) -> tuple[ArrayLike, ArrayLike]:
    try:
        image, size = decode_sized(stored, "", least_side=8 * THUMBNAIL_SIDE)
    except UnreadableImageError:
        return 0, 0
    return size, np.asarray(image.convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR))
