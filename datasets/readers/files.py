"""Image files on disk. Paths are plain strings here, which is several times faster for a million files."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsbench.core.cache import cached_json
from fsbench.core.errors import InputError
from fsbench.core.log import logger, progress
from fsbench.core.names import some
from fsbench.datasets.decoding import SUFFIXES
from fsbench.datasets.images import Images
from fsbench.datasets.readers.listing import Gap, Listing

_HIDDEN = (".", "__MACOSX", "@eaDir")
_UNDECODED_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dng")
_IMAGE_SUFFIXES = tuple(SUFFIXES)
_FILES_PER_INDEX = 2048


class File(NamedTuple):
    name: str  # within the dataset's root, with forward slashes
    label: str
    split: str | None = None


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


def composed(name: str) -> str:
    """macOS spells accents as separate code points."""
    return name if name.isascii() else unicodedata.normalize("NFC", printable(name))


def printable(name: str) -> str:
    """A file name's bytes need not be valid text."""
    return os.fsencode(name).decode(errors="backslashreplace")


def list_folder(folder: Path | str) -> tuple[list[str], list[str]]:
    """The names of the visible subfolders, and of the visible files."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(_HIDDEN):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def images_below(root: Path, folder: str = "") -> list[str]:
    """The images in `root/folder` and its subfolders, named from `root`."""
    files = list(_files_below(str(root), f"{folder}/" if folder else "", frozenset()))
    images = [name for name in files if is_image(name)]
    if len(images) < len(files):
        undecoded = [name for name in files if name.lower().endswith(_UNDECODED_SUFFIXES)]
        warn_ignored(root, undecoded, "in a format that is not read; convert to PNG or JPEG")
    return images


def warn_ignored(root: Path, names: Sequence[str], reason: str) -> None:
    if names:
        logger.warning(f"Ignoring {printable(some(names))} in {root}: {reason}.")


def list_files(layout: str, root: Path, files: Sequence[File], gaps: Sequence[Gap] = ()) -> Listing:
    """Gives each file its content id. A file is read again only if it, or one listed near it, has changed."""
    present: list[File] = []
    ids, gaps = [np.empty(0, dtype=np.uint64)], list(gaps)
    with progress(None, f"Indexing {root.name}", "files", total=len(files)) as bar:
        for batch in _batches(files):
            found, stamp = _stamp(root, batch, gaps)
            hashed = cached_json("files", stamp, partial(_content_ids, root, found))
            ids.append(np.frombuffer(bytes.fromhex(hashed), dtype="<u8"))
            present += found
            bar.update(len(batch))
    images = Images.from_store(FileStore(root, [file.name for file in present]), np.concatenate(ids))
    splits = [file.split for file in present if file.split]
    return Listing(layout, images, [file.label for file in present], splits or None, gaps=gaps)


def _batches(files: Sequence[File]) -> Iterator[Sequence[File]]:
    """They end with a class where they can, so that adding a file to one class leaves the later batches alone."""
    start = 0
    for end in range(1, len(files) + 1):
        class_ends = end == len(files) or (end - start >= 64 and files[end].label != files[end - 1].label)
        if class_ends or end - start == _FILES_PER_INDEX:
            yield files[start:end]
            start = end


def _stamp(root: Path, files: Sequence[File], gaps: list[Gap]) -> tuple[list[File], str]:
    """The files that exist, and a name for their state. The change time catches edits that restore size and mtime."""
    found, lines, prefix = [], [str(root)], f"{root}/"
    for file in files:
        try:
            status = os.stat(prefix + file.name)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            gaps.append(Gap(file.label, f"{printable(prefix + file.name)} is listed or linked, but missing."))
        else:
            found.append(file)
            lines.append(f"{file.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return found, hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:32]


def _content_ids(root: Path, files: Sequence[File]) -> str:
    """In hexadecimal. Each equals `content_id` of the file's bytes, without holding them."""
    ids = []
    for file in files:
        with open(f"{root}/{file.name}", "rb", buffering=0) as stream:  # noqa: PTH123
            running = hashlib.sha256()
            while block := stream.read(2**16):
                running.update(block)
        ids.append(running.hexdigest()[:16])
    return "".join(ids)


def _files_below(root: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Links are followed, except one that leads back to a folder above it."""
    real = os.path.realpath(f"{root}/{prefix}")
    if real not in ancestors:
        folders, files = list_folder(real)
        yield from (prefix + name for name in files)
        for name in folders:
            yield from _files_below(root, f"{prefix}{name}/", ancestors | {real})
