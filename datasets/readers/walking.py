"""Finding files on disk. Paths are plain strings here, which is several times faster for a million files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.datasets.decoding import SUFFIXES

MOST_LINKS = 8  # to folders, along one path
DEEPEST_FOLDER = 64
_HIDDEN = (".", "__MACOSX", "@eaDir")


def composed(name: str) -> str:
    """macOS spells accents as separate code points."""
    return name if name.isascii() else unicodedata.normalize("NFC", printable(name))


def printable(name: str) -> str:
    """A file name's bytes need not be valid text."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def list_folder(folder: Path | str) -> tuple[list[str], list[str]]:
    """The names of the visible subfolders, and of the visible files."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(_HIDDEN):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def has_images(folder: Path) -> bool:
    """Directly, and not only in its subfolders."""
    with os.scandir(folder) as entries:
        return any(is_image(entry.name) and not entry.name.startswith(_HIDDEN) for entry in entries)


def files_below(root: Path, folder: str = "") -> Iterator[str]:
    """The files below `root/folder`, named from `root`. Links are followed to each folder once, and never upwards."""
    start, visited = os.path.realpath(root / folder), set[str]()

    def walk(prefix: str, real: str, links: int) -> Iterator[str]:
        if links > MOST_LINKS or prefix.count("/") > DEEPEST_FOLDER:
            limit = f"{MOST_LINKS} links to folders" if links > MOST_LINKS else f"{DEEPEST_FOLDER} folders"
            raise InputError(
                f"{printable(f'{root}/{prefix}')} leads through more than the limit of {limit}. Remove any links "
                "that lead from one class to another, or list the images in a table and give it as the --dataset."
            )
        visited.add(real)
        folders, files = list_folder(real)
        yield from (prefix + name for name in files)
        for name in folders:
            inner = os.path.realpath(f"{real}/{name}")
            if inner not in visited and not Path(start).is_relative_to(inner):
                yield from walk(f"{prefix}{name}/", inner, links + (Path(inner) != Path(real, name)))

    return walk(f"{folder}/" if folder else "", start, 0)
