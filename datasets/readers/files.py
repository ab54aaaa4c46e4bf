"""Finding files on disk, and reading each image file once. Paths are strings, which is faster for a million files."""

import fnmatch
import hashlib
import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.processes import pieces
from fsbench.datasets.catalogue import Entry
from fsbench.datasets.decoding import SUFFIXES
from fsbench.datasets.image_info import FILES_PER_TASK, INFO, Box, ImageInfo, cached_info, info_key, joined, read_info
from fsbench.datasets.images import indexed
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, LayoutOptions, Listing, MissingFile

MOST_LINKS = 8  # to folders, along one path
DEEPEST_FOLDER = 64
_HIDDEN = (".", "__MACOSX", "@eaDir")
_DEEPEST_WRAPPING = 4
_MOST_FOLDERS = 12  # more than this are classes, and are not searched for tables or shards
TABLE_FOLDERS = frozenset({"split", "splits", "label", "labels", "annotations", "meta", "metadata", "lists", "csv"})
_FILES_PER_INDEX = 2048


class File(NamedTuple):
    name: str  # from the dataset's root, with forward slashes
    label: str
    split: str = ""
    boxes: tuple[Box, ...] = ()  # the parts of it that are used in its place


class Exclusions:
    """The globs of `--exclude`. Each is tried on a path, on its last parts and on each of its folders."""

    def __init__(self, globs: Sequence[str] | None) -> None:
        plain = {glob: composed(glob).replace("\\", "/").removeprefix("./").strip("/") for glob in globs or ()}
        self._patterns = {glob: re.compile(fnmatch.translate(f"*/{text}/*")) for glob, text in plain.items()}
        self.used: set[str] = set()

    def __contains__(self, path: str) -> bool:
        found = [glob for glob, pattern in self._patterns.items() if pattern.match(f"/{composed(path)}/")]
        self.used.update(found)
        return bool(found)

    def __bool__(self) -> bool:
        return bool(self._patterns)


class Tree:
    """A dataset's path as readers see it: without hidden and excluded files, and with nothing above it."""

    def __init__(self, path: Path, options: LayoutOptions, entry: Entry | None = None) -> None:
        self.options, self.entry = options, entry
        self.file = None if path.is_dir() else path
        self.root = path.parent if self.file else path
        self.excluded, self._listed = Exclusions(options.exclude), dict[str, tuple[list[str], list[str]]]()

    def at(self, root: Path) -> "Tree":
        inner = Tree(root, self.options, self.entry)
        inner.excluded = self.excluded
        return inner

    def inside(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The paths of its subfolders, and of its files."""
        if folder not in self._listed:
            found: tuple[list[str], list[str]] = [], []
            prefix, excluded = f"{folder}/" if folder else "", self.excluded or ()
            with os.scandir(self.root / folder) as entries:
                for entry in entries:
                    if not entry.name.startswith(_HIDDEN) and prefix + entry.name not in excluded:
                        found[not entry.is_dir()].append(prefix + entry.name)
            self._listed[folder] = sorted(found[0]), sorted(found[1])
        return self._listed[folder]

    def below(self, folder: str = "") -> Iterator[str]:
        """The files at any depth. Links are followed to each folder once, and never upwards."""
        start, visited = os.path.realpath(self.root / folder), set[str]()

        def walk(folder: str, real: str, links: int) -> Iterator[str]:
            if links > MOST_LINKS or folder.count("/") >= DEEPEST_FOLDER:
                limit = f"{MOST_LINKS} links to folders" if links > MOST_LINKS else f"{DEEPEST_FOLDER} folders"
                raise InputError(
                    f"{printable(f'{self.root}/{folder}')} leads through more than the limit of {limit}. Remove any "
                    "links that lead from one class to another, or list the images in a table, as the --dataset."
                )
            visited.add(real)
            folders, files = self.inside(folder)
            yield from files
            for inner in folders:
                target = os.path.realpath(plain := f"{real}/{base_name(inner)}")
                if target not in visited and not Path(start).is_relative_to(target):
                    yield from walk(inner, target, links + (Path(target) != Path(plain)))

        return walk(folder, start, 0)

    def has_images(self, folder: str) -> bool:
        """Directly, and not only in its subfolders."""
        return any(map(is_image, self.inside(folder)[1]))

    @cached_property
    def wrappers(self) -> list[str]:
        """The root, and then each lone folder that unpacking put around the data."""
        chain = [""]
        while len(chain) < _DEEPEST_WRAPPING and len(inner := self.inside(chain[-1])[0]) == 1:
            if (
                self.has_images(chain[-1])
                or self.has_images(inner[0])
                or base_name(inner[0]).lower() in SPLIT_SPELLINGS
            ):
                break
            chain += inner
        return chain

    @cached_property
    def coop_lists(self) -> list[Path]:
        """Whoever has put CoOp's list into a dataset means it, and not the lists that came with the archive."""
        if self.file or self.entry or self.options.ignores_tables:
            return []
        return [path for wrapper in self.wrappers for path in sorted((self.root / wrapper).glob("split_zhou_*.json"))]

    @cached_property
    def top_files(self) -> list[str]:
        """Where tables, shards and arrays lie: down to two folders below the wrappers."""
        if self.file:
            return [self.file.name]
        folders, level = list(self.wrappers), self.wrappers[-1:]
        for _ in range(2):
            level = [inner for folder in level for inner in self.inside(folder)[0]]
            if len(level) > _MOST_FOLDERS:
                level = [folder for folder in level if base_name(folder).lower() in TABLE_FOLDERS]
            folders += level
        return [name for folder in folders for name in self.inside(folder)[1] if not is_image(name)]


class FileStore(NamedTuple):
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


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def list_files(
    layout: str, root: Path, files: Sequence[File], gaps: Sequence[MissingFile] = (), **more: Any
) -> Listing:
    """`more` are fields of the listing."""
    present, info, missing = info_of_files(root, files)
    images = indexed(FileStore(root, [file.name for file in present]), info)
    labels, splits = [file.label for file in present], [file.split for file in present]
    return Listing(layout, images, labels, splits, gaps=[*gaps, *missing], **more)


def info_of_files(root: Path, files: Sequence[File]) -> tuple[list[File], ImageInfo, list[MissingFile]]:
    """The files that exist, what they or their boxes hold, and a gap for each of the others.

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
            gaps.append(MissingFile(f"{printable(prefix + file.name)} is listed or linked, but missing.", file.label))
    return found, hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:32]
