"""The results folders that a command reads, and what their subfolders hold."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.results.cells import Cell, gather
from fsbench.results.record import FORMAT, PROTOCOLS, Result
from fsbench.results.store import ResultStore

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Folders:
    named: tuple[Path, ...]
    recursive: bool = False

    @classmethod
    def of(cls, named: PathLike | Sequence[PathLike], recursive: bool = False) -> Self:
        """Text that names no folder, but whose parts between commas all do, is a list."""
        paths = []
        for name in [named] if isinstance(named, str | os.PathLike) else named:
            whole, parts = Path(name).expanduser(), [Path(part).expanduser() for part in os.fspath(name).split(",")]
            paths += parts if not whole.exists() and all(part.is_dir() for part in parts) else [whole]
        return cls(tuple(dict.fromkeys(paths)), recursive)

    def __str__(self) -> str:
        return ", ".join(map(str, self.named))

    @cached_property
    def subfolders(self) -> list[Path]:
        """Those that hold results, at any depth."""
        seen = {folder.resolve() for folder in self.named}
        return [inner for folder in self.named for inner in _below(folder, seen) if _holds_results(inner)]

    @property
    def read(self) -> list[Path]:
        return [*self.named, *(self.subfolders if self.recursive else ())]

    def results(self) -> list[Result]:
        """A named folder may be empty only if its subfolders are read in its place."""
        filled = [
            folder
            for folder in self.read
            if next(folder.glob("*.json"), None) or not any(folder in inner.parents for inner in self.read)
        ]
        return [result for folder in filled for result in ResultStore(folder).read_all()]

    @cached_property
    def cells(self) -> list[Cell]:
        return _ordered(gather(self.results()))

    def unread(self) -> list[Cell]:
        """The cells in the subfolders that are not read. They serve a hint, so a damaged folder is passed over."""
        cells = []
        for folder in () if self.recursive else self.subfolders:
            with suppress(InputError):
                cells += stored_cells(folder)
        return cells


def subfolder_hint(cells: Sequence[Cell], what: str) -> str:
    names = sorted({str(cell.runs[0].file.parent) for cell in cells if cell.runs[0].file})
    return f"Subfolders hold {len(cells)} {what}: {some(names)}. Add --recursive."


def stored_cells(folder: Path, option: str = "--results") -> list[Cell]:
    return _ordered(gather(ResultStore(folder.expanduser(), option).read_all()))


def _ordered(cells: list[Cell]) -> list[Cell]:
    def order(cell: Cell) -> tuple[Any, ...]:
        test = cell.test
        return cell.model.method, test.dataset, PROTOCOLS.index(test.protocol), test.fixed_from, test.fixed_seed or 0

    return sorted(cells, key=order)


def _below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, each to its folder once."""
    with suppress(OSError):
        for inner in sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir()):
            if not inner.name.startswith(".") and inner.resolve() not in seen:
                seen.add(inner.resolve())
                yield inner
                yield from _below(inner, seen)


def _holds_results(folder: Path) -> bool:
    """Analyses and other programs keep JSON files too."""
    for path in folder.glob("*.json"):
        with suppress(OSError), path.open("rb") as file:
            if FORMAT.encode() in file.read(200):
                return True
    return False
