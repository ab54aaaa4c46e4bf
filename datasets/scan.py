"""Reading every image of a split once, to find those that are unreadable and those that are copies."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError, UnreadableImageError
from fsbench.core.processes import pieces
from fsbench.datasets.catalogue import Kind
from fsbench.datasets.image_info import (
    FILES_PER_TASK,
    THUMBNAIL_SIDE,
    ImageInfo,
    cached_info,
    info_key,
    info_of_bytes,
    joined,
)
from fsbench.datasets.images import Images, as_stored, feature_width, known_info
from fsbench.datasets.labelled import LabelledImages

SKIP_REMEDY = "Replace or remove it, or go on without it with --skip-unreadable."
_FILES_PER_SHARD = 128 * FILES_PER_TASK
# The least correlation between copies. Simple drawings by different hands come closer than different photos do.
_THRESHOLDS: dict[Kind, float] = {"photos": 0.975, "characters": 0.995}
_LEAST_CONTRAST = 1.0  # grey levels; below it, a thumbnail is mostly rounding
_BLOCK = 2048
Thumbnails = NDArray[np.uint8]  # [N,12,12]


@dataclass(frozen=True, eq=False)
class ImageIndex:
    files: Images
    file_of: NDArray[np.int64]  # for each of the images scanned, its place in `files`
    sizes: NDArray[np.uint32]  # [files,2]: width and height
    thumbnails: NDArray[np.uint8]  # [files,12,12], grey

    @property
    def readable(self) -> NDArray[np.bool_]:
        """For each of the images scanned."""
        return self.sizes[self.file_of, 0] > 0


def scan(images: Images) -> ImageIndex:
    """Image files were looked at when they were listed. Arrays and objects are looked at now."""
    files, file_of = as_stored(images)
    info, is_known = known_info(files)
    if feature_width(images):  # their reader has checked them, and a blank thumbnail is a copy of none
        info["size"] = 1
    elif not is_known.all():
        info[~is_known] = _info_of(files.select(np.flatnonzero(~is_known)))
    return ImageIndex(files, file_of, info["size"], info["thumbnail"])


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


def _info_of(files: Images) -> ImageInfo:
    def tasks(shard: range) -> Iterator[list[bytes]]:
        return (list(map(files._read, task)) for task in pieces(shard, FILES_PER_TASK))

    shards = pieces(range(len(files)), _FILES_PER_SHARD)
    keys = [digest(files.select(shard).digest, info_key()) for shard in shards]
    work = {key: (len(shard), tasks(shard)) for key, shard in zip(keys, shards, strict=True)}
    return joined(map(cached_info("scans", "Checking", info_of_bytes, work).__getitem__, keys))


def find_copies(thumbnails: Thumbnails, among: Thumbnails, kind: Kind) -> NDArray[np.int64]:
    """[N]: for each thumbnail, the place of its closest copy `among` the others, or -1."""

    def search() -> list[list[int]]:
        closest = _closest(thumbnails, among, _THRESHOLDS[kind], same_set=False)
        return [[place, int(closest[place])] for place in np.flatnonzero(closest >= 0).tolist()]

    key = digest([hashlib.sha256(part.tobytes()).hexdigest() for part in (thumbnails, among)], _THRESHOLDS[kind])
    copies = np.full(len(thumbnails), -1)
    for place, other in cached_json("copies", key, search):
        copies[place] = other
    return copies


def copies_within_classes(data: LabelledImages, kind: Kind) -> list[tuple[int, int]]:
    """Each image that has a near copy in its own class, with that copy, as positions."""

    def search() -> Iterator[list[int]]:
        scanned = scan(data.images)
        for start, size in zip(data.starts.tolist(), data.sizes.tolist(), strict=True):
            members = scanned.thumbnails[scanned.file_of[start : start + size]]
            closest = _closest(members, members, _THRESHOLDS[kind], same_set=True)
            yield from ([start + place, start + int(closest[place])] for place in np.flatnonzero(closest >= 0).tolist())

    return [
        (first, second)
        for first, second in cached_json("copies", digest(data.digest, _THRESHOLDS[kind]), lambda: list(search()))
    ]


def _closest(thumbnails: Thumbnails, among: Thumbnails, threshold: float, same_set: bool) -> NDArray[np.int64]:
    signatures = _signatures(thumbnails)
    best, closest = np.full(len(thumbnails), threshold), np.full(len(thumbnails), -1)
    for first in range(0, len(among), _BLOCK):
        others = _signatures(among[first : first + _BLOCK])
        for start in range(0, len(thumbnails), _BLOCK):
            # The sign is dropped, since white on black is the same drawing as black on white.
            correlation = np.abs(signatures[start : start + _BLOCK] @ others.T)
            if same_set and start == first:
                np.fill_diagonal(correlation, 0)
            rows = np.flatnonzero(correlation.max(axis=1) > best[start : start + _BLOCK])
            best[start + rows], closest[start + rows] = (
                correlation[rows].max(axis=1),
                first + correlation[rows].argmax(axis=1),
            )
    return closest


def _signatures(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """[N,144], of unit length or zero. Fine detail is weighted up, since all photos share broad gradients."""
    from scipy.fft import dctn

    values = thumbnails.astype(np.float32)
    weights = np.sqrt(np.hypot(*np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE), dtype=np.float32)))
    signatures = (dctn(values, axes=(1, 2), norm="ortho") * weights).reshape(len(values), THUMBNAIL_SIDE**2)
    usable = values.std(axis=(1, 2)) >= _LEAST_CONTRAST
    return np.asarray(usable[:, None] * signatures / np.linalg.norm(signatures, axis=1, keepdims=True).clip(min=1e-6))
