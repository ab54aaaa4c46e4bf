"""Finding the files that a table names, with or without their folders and suffixes."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.readers.listing import words_of
from fsbench.datasets.readers.walking import composed, files_below, is_image, list_folder, printable

_ROWS_TRIED = 60
# Where a name usually lies, from the table's folder or from the dataset's.
_PLACES = ("images/", "", "images/{label}/", "{label}/", "{split}/", "{split}/{label}/", "../images/", "../")
_JPEG_FIRST = (".JPEG", ".jpg")
_CONTAINERS = frozenset(
    {"image", "images", "img", "imgs", "jpg", "jpeg", "jpegimages", "png", "data", "part", "photos"}
)


class Named(NamedTuple):
    """A row. Its label and split may be the names of its folders."""

    name: str
    label: str = ""
    split: str = ""


class Place(NamedTuple):
    prefix: str  # may hold {label} and {split}
    dropped: int = 0  # how many of a name's leading folders are another machine's

    def of(self, row: Named) -> str:
        prefix = self.prefix.replace("{label}", row.label).replace("{split}", row.split)
        return posixpath.normpath(prefix + row.name.split("/", self.dropped)[-1])


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images."""
    return bool(words_of(name)) and _CONTAINERS.issuperset(words_of(name))


def sample_of(count: int) -> range:
    return range(0, count, count // _ROWS_TRIED + 1)


class Locator:
    """Its answers are paths from `root`. The whole tree is searched only if the usual places fail."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: dict[str, dict[str, list[str]]] = {}

    def share_found(self, names: Sequence[str], table_folder: str) -> float:
        """Roughly, of the cells of a column."""
        rows = [Named(self._plain(names[row])) for row in sample_of(len(names))]
        places = self._usual_places(table_folder)
        found = [
            bool(row.name) and (any(self._at(place.of(row)) for place in places) or bool(self._anywhere(row.name)))
            for row in rows
        ]
        return sum(found) / len(found)

    def files(self, rows: Sequence[Named], table_folder: str, where: object) -> list[str]:
        """For a file that is missing, the path where it should be."""
        rows = [Named(self._plain(row.name), row.label, row.split) for row in rows]
        sample = [rows[row] for row in sample_of(len(rows))]
        place = max(self._usual_places(table_folder), key=lambda place: self._hits(place, sample))
        found = [self._at(place.of(row)) for row in rows]
        if not all(found):
            if all(len(self._anywhere(row.name)) < 2 for row in sample):  # a file's name alone tells which it is
                twins = (
                    self._anywhere(row.name) if file is None else [file] for row, file in zip(rows, found, strict=True)
                )
                found = [files[0] if len(files) == 1 else None for files in twins]
            elif self._hits(place, sample) < len(sample):
                place = self._best_place(place, sample, where)
                found = [self._at(place.of(row)) for row in rows]
        place = place if self._hits(place, sample) else Place(f"{table_folder}/" if table_folder else "")
        return [file or self._outside(row.name) or place.of(row) for row, file in zip(rows, found, strict=True)]

    def folder(self, name: str) -> str | None:
        """The class folder that `name` spells, also if it is given from above the root."""
        parts = self._plain(name).strip("/").split("/")
        for start in range(len(parts)):
            for path in (prefix + "/".join(parts[start:]) for prefix in ("", "images/")):
                if parts[-1].strip(".") and not path.startswith("..") and os.path.isdir(self.root / path):  # noqa: PTH112
                    return path
        return None

    def _usual_places(self, table_folder: str) -> list[Place]:
        near = [f"{table_folder}/{prefix}" for prefix in _PLACES] if table_folder else []
        return [Place(prefix) for prefix in (*near, *_PLACES)]

    def _best_place(self, usual: Place, sample: Sequence[Named], where: object) -> Place:
        votes = Counter(place for row in sample for place in set(self._places_of(row)))
        hits = {place: self._hits(place, sample) for place, _ in votes.most_common(20)}
        most = max(hits.values())
        if most <= self._hits(usual, sample):
            return usual
        best = sorted((place for place in hits if hits[place] == most), key=lambda place: place.dropped)
        best = [place for place in best if place.dropped == best[0].dropped]
        best = [place for place in best if any(map(is_container, place.prefix.split("/")))] or best
        if len({self._at(place.of(sample[0])) for place in best}) > 1:
            raise InputError(
                f"The names in {where} fit the images in several folders: "
                f"{printable(some(sorted(place.prefix for place in best)))}. Give one of them as the --dataset, and "
                "the table with --labels."
            )
        return best[0]

    def _places_of(self, row: Named) -> Iterator[Place]:
        listed = _key(row.name).split("/")[:-1]
        for file in self._anywhere(row.name)[: _ROWS_TRIED * 20]:
            folders, kept = file.split("/")[:-1], 0
            while kept < min(len(folders), len(listed)) and _key(folders[-1 - kept]) == listed[-1 - kept]:
                kept += 1
            above = folders[: len(folders) - kept]
            roles = {row.split: "{split}", row.label: "{label}"}
            yield Place("".join(f"{roles.get(composed(name), name)}/" for name in above), len(listed) - kept)

    def _hits(self, place: Place, rows: Sequence[Named]) -> int:
        return sum(self._at(place.of(row)) is not None for row in rows)

    def _plain(self, name: str) -> str:
        name = name.replace("\\", "/").removeprefix("./")
        return name.removeprefix(f"{self.root.as_posix()}/")

    def _outside(self, name: str) -> str | None:
        is_there = os.path.isabs(name) and os.path.isfile(name)  # noqa: PTH113, PTH117 (Path raises on a long name)
        return Path(os.path.relpath(name, self.root.resolve())).as_posix() if is_there else None

    def _at(self, path: str) -> str | None:
        """The file at `path`, forgiving a missing suffix, its case, and the spelling of accents."""
        folder, _, name = path.rpartition("/")
        if path.startswith("/"):
            return None
        if folder not in self._folders:
            self._folders[folder] = _by_key(self._listed(folder))
        files = self._folders[folder].get(_key(name), ())
        if len(files) > 1:
            exact = (
                file for suffix in ("", *_JPEG_FIRST) for file in files if file.rpartition("/")[2] == name + suffix
            )
            return next(exact, None)
        return files[0] if files else None

    def _listed(self, folder: str) -> list[str]:
        for spelling in (folder, *(unicodedata.normalize(form, folder) for form in ("NFC", "NFD"))):
            if os.path.isdir(self.root / spelling):  # noqa: PTH112
                return [posixpath.join(spelling, name) for name in list_folder(self.root / spelling)[1]]
        return []

    def _anywhere(self, name: str) -> Sequence[str]:
        inside = self._everything.get(_key(name.rpartition("/")[2]), ())
        return inside or ([outside] if (outside := self._outside(name)) else [])

    @cached_property
    def _everything(self) -> dict[str, list[str]]:
        return _by_key([name for name in files_below(self.root) if is_image(name)])


def _by_key(paths: Sequence[str]) -> dict[str, list[str]]:
    """By each file's name, and by an image's name without its suffix."""
    files: dict[str, list[str]] = {}
    for path in paths:
        key = _key(path.rpartition("/")[2])
        files.setdefault(key, []).append(path)
        if is_image(key):
            files.setdefault(key.rpartition(".")[0], []).append(path)
    return files


def _key(name: str) -> str:
    return composed(name).lower()
