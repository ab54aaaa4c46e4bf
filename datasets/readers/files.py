"""Image files on disk, each looked at once."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.processes import pieces
from fsbench.datasets.image_info import FILES_PER_TASK, INFO, Box, ImageInfo, cached_info, info_key, joined, read_info
from fsbench.datasets.images import indexed
from fsbench.datasets.readers.listing import Listing, MissingFile
from fsbench.datasets.readers.walking import composed, printable

_FILES_PER_INDEX = 2048


class File(NamedTuple):
    name: str  # from the dataset's root, with forward slashes
    label: str
    split: str | None = None
    boxes: tuple[Box, ...] = ()  # the parts of it that are used in its place


@dataclass(frozen=True)
class FileStore:
    root: Path
    names: Sequence[str]

    def read(self, row: int) -> bytes:
        try:
            return (self.root / self.names[row]).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.describe(row)}: {error.strerror}.") from error

    def name(self, row: int) -> str:
        return composed(self.names[row])

    def describe(self, row: int) -> str:
        return printable(str(self.root / self.names[row]))


def list_files(
    layout: str, root: Path, files: Sequence[File], gaps: Sequence[MissingFile] = (), warnings: Sequence[str] = ()
) -> Listing:
    present, info, missing = info_of_files(root, files)
    images = indexed(FileStore(root, [file.name for file in present]), info)
    labels, splits = [file.label for file in present], [file.split for file in present if file.split]
    return Listing(layout, images, labels, splits or None, gaps=[*gaps, *missing], warnings=warnings)


def info_of_files(root: Path, files: Sequence[File]) -> tuple[list[File], ImageInfo, list[MissingFile]]:
    """The files that exist, the looks at them or at their boxes, and a gap for each of the others.

    A file is read again only if it, or one listed near it, has changed.
    """
    gaps: list[MissingFile] = []
    batches = [_stamp(root, batch, gaps) for batch in progress(list(_batches(files)), f"Listing {root.name}", "parts")]
    shards = {stamp: (len(batch), pieces(batch, FILES_PER_TASK)) for batch, stamp in batches}
    info = cached_info("files", f"Indexing {root.name}", partial(_info_of, str(root)), shards)
    return [file for batch, _ in batches for file in batch], joined(info[stamp] for _, stamp in batches), gaps


def _info_of(root: str, files: Sequence[File]) -> ImageInfo:
    info = []
    for file in files:
        with open(f"{root}/{file.name}", "rb", buffering=0) as stream:  # noqa: PTH123
            info += read_info(stream.read(), file.boxes)
    return np.array(info, dtype=INFO)


def _batches(files: Sequence[File]) -> Iterator[Sequence[File]]:
    """They end with a class where they can, so that adding a file to one class leaves the later batches alone."""
    start = 0
    for end in range(1, len(files) + 1):
        class_ends = end == len(files) or (end - start >= 256 and files[end].label != files[end - 1].label)
        if class_ends or end - start == _FILES_PER_INDEX:
            yield files[start:end]
            start = end


def _stamp(root: Path, files: Sequence[File], gaps: list[MissingFile]) -> tuple[list[File], str]:
    """The files that exist, and a name for their state. The change time catches edits that restore size and mtime."""
    found, lines, prefix = [], [f"{root} {info_key()}"], f"{root}/"
    for file in files:
        try:
            status = os.stat(prefix + file.name)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError, ValueError):
            status = None
        if status and stat.S_ISREG(status.st_mode):
            found.append(file)
            lines.append(f"{file.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file.boxes}")
        else:
            gaps.append(MissingFile(file.label, f"{printable(prefix + file.name)} is listed or linked, but missing."))
    return found, hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:32]
