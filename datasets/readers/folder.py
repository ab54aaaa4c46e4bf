"""Trees of `<class>/<image>` or `<split>/<class>/<image>`."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fsbench.core.cache import digest, file_stamp, remembered
from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.core.progress import progress, warn
from fsbench.datasets.decoding import SUFFIXES
from fsbench.datasets.images import Images, content_id
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, Listing

_UNDECODED_IMAGE_SUFFIXES = frozenset({".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dng"})


@dataclass(frozen=True)
class FileStore:
    files: list[Path]

    def read(self, row: int) -> bytes:
        return _read(self.files[row])

    def describe(self, row: int) -> str:
        return str(self.files[row])


def read_folder(root: Path) -> Listing:
    folders = _subfolders(root)
    if not folders:
        raise InputError(f"{root} has no class folders. Lay the images out as {root / '<class>/<image>'}.")
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_SPELLINGS]
    has_splits = bool(split_folders) and all(_subfolders(folder) for folder in split_folders)
    if has_splits:
        _warn_ignored([folder for folder in folders if folder not in split_folders], "outside the splits")
        folders = [folder for split in split_folders for folder in _subfolders(split)]
    parents = split_folders if has_splits else [root]
    loose = [path for parent in parents for path in _entries(parent) if path.suffix.lower() in SUFFIXES]
    _warn_ignored([path for path in loose if path.is_file()], "in no class folder")

    files: list[Path] = []
    ids: list[int] = []
    labels: list[str] = []
    splits: list[str] = []
    for folder in progress(folders, f"Indexing {root.name}", "classes"):
        members = _class_members(folder)
        files += members
        ids += _content_ids(members)
        # macOS spells accents as separate code points.
        labels += [unicodedata.normalize("NFC", folder.name)] * len(members)
        if has_splits:
            splits += [SPLIT_SPELLINGS[folder.parent.name.lower()]] * len(members)
    return Listing(Images.from_store(FileStore(files), ids), labels, splits or None)


def _class_members(folder: Path) -> list[Path]:
    files = list(_files_below(folder, frozenset()))
    undecoded = [path for path in files if path.suffix.lower() in _UNDECODED_IMAGE_SUFFIXES]
    _warn_ignored(undecoded, "in a format that is not read; convert to PNG or JPEG")
    members = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not members:
        raise InputError(f"Class folder {folder} has no images. Add some or remove the folder.")
    return members


def _content_ids(files: list[Path]) -> list[int]:
    stamps = [file_stamp(path) for path in files]
    return list(remembered("folders", digest(stamps), lambda: [content_id(_read(path)) for path in files]))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files_below(folder: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    """Links are followed, except one that leads back to a folder above it."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for path in _entries(folder):
        if path.is_dir():
            yield from _files_below(path, ancestors | {real})
        else:
            yield path


def _warn_ignored(paths: list[Path], reason: str) -> None:
    if paths:
        warn(f"Ignoring {some([str(path) for path in paths])}: {reason}.")
