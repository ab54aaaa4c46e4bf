"""The results folders that a command reads, and naming their cells on the command line."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.config import PROTOCOLS
from fsbench.core.errors import InputError
from fsbench.core.names import canonical, choose, some, split_list
from fsbench.stats.cells import Cell, gather
from fsbench.stats.superseded import current
from fsbench.storage.results import FORMAT, Result, ResultStore, read_result

PathLike = str | os.PathLike[str]
_FACETS: dict[str, tuple[str, Callable[[Cell], str]]] = {
    "shots": ("number of shots", lambda cell: str(cell.test.shots or "variable")),
    "protocol": ("protocol", lambda cell: cell.test.protocol),
    "split": ("split", lambda cell: cell.test.split),
    "dataset": ("dataset", lambda cell: cell.test.dataset),
}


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


@dataclass(frozen=True)
class Selection:
    """`records` has all that matches. `cells` lacks what is superseded, and is in the order of a table's rows."""

    records: list[Cell]
    cells: list[Cell]
    datasets: list[str]  # in the order of its columns
    superseded: list[str]  # notes on what `cells` lacks
    elsewhere: Sequence[str] = ()  # a note on what subfolders hold

    @property
    def advice(self) -> list[str]:
        return [*self.superseded, *self.elsewhere]

    @property
    def current_records(self) -> list[Cell]:
        shown = set(map(id, self.cells))
        return [cell for cell in self.records if id(cell) in shown]


def select(folders: Folders, method: Sequence[str] = (), **facets: Sequence[str]) -> Selection:
    """Each list is as typed, with commas, and orders the cells too."""
    unread, below = folders.unread(), list[Cell]()
    with suppress(InputError):
        below = matching(unread, method, facets, is_strict=False) if unread else []
    try:
        selection = _select(folders.cells, method, facets)
    except InputError as error:
        if below and _would_match(replace(folders, recursive=True), method, facets):
            raise InputError(f"{error} {subfolder_hint(below, 'matching cells')}") from error
        raise
    what = f"more cells of {', '.join(method)}" if method else "more cells"
    return replace(selection, elsewhere=[subfolder_hint(below, what)] if below else [])


def _would_match(folders: Folders, method: Sequence[str], facets: dict[str, Sequence[str]]) -> bool:
    with suppress(InputError):
        return bool(matching(folders.cells, method, facets))
    return False


def side(spec: str, folders: Folders, **facets: Sequence[str]) -> Selection:
    """`spec` is a results folder, a result file, or `method[:key=value,...]` in the `folders`."""
    path = Path(spec).expanduser()
    if path.is_dir() and (next(path.glob("*.json"), None) or Folders((path,)).subfolders):
        return select(Folders((path,), folders.recursive), **facets)
    if path.suffix == ".json":
        return _select(gather([read_result(path)]), (), facets)
    return select(folders, [spec], **facets)


def _select(stored: list[Cell], method: Sequence[str], facets: dict[str, Sequence[str]]) -> Selection:
    records = matching(stored, method, facets)
    kept, cells, advice = set(map(id, records)), dict[int, Cell](), []
    for chosen in [_chosen(stored, *selector) for selector in _selectors(method, stored)] or [stored]:
        shown, notes = current([cell for cell in chosen if id(cell) in kept], stored)
        cells |= {id(cell): cell for cell in sorted(shown, key=_row_order)}
        advice += notes
    datasets = list(dict.fromkeys(cell.test.dataset for cell in records))
    is_ordered = bool(facets.get("dataset"))
    return Selection(
        records, list(cells.values()), datasets if is_ordered else sorted(datasets), [*dict.fromkeys(advice)]
    )


def matching(
    cells: list[Cell], method: Sequence[str], facets: dict[str, Sequence[str]], is_strict: bool = True
) -> list[Cell]:
    """Unless it `is_strict`, a name that matches nothing is no error."""
    if method:
        found: dict[int, Cell] = {}
        for selector in _selectors(method, cells):
            with suppress(*([] if is_strict else [InputError])):
                found |= {id(cell): cell for cell in _chosen(cells, *selector)}
        cells = list(found.values())
    for key, (kind, name_of) in _FACETS.items():
        if typed := facets.get(key):
            stored = sorted(set(map(name_of, cells)))
            parts = [part for text in typed for part in ([text] if text in stored else split_list(text))]
            parts = [Path(part).name if part not in stored and Path(part).name in stored else part for part in parts]
            parts = [part for part in parts if is_strict or canonical(part) in map(canonical, stored)]
            names = dict.fromkeys(part if part in stored else choose(f"stored {kind}", part, stored) for part in parts)
            cells = [cell for name in names for cell in cells if name_of(cell) == name]
    return cells


def _selectors(typed: Sequence[str], stored: Sequence[Cell]) -> list[tuple[str, list[str]]]:
    """Each method with its conditions: `a:k=v,l=w,b` is `a` with two of them, and `b`."""
    names, selectors = {cell.model.method for cell in stored}, list[tuple[str, list[str]]]()
    for part in (part for text in typed for part in ([text] if text in names else split_list(text))):
        before, equals, value = (part, "", "") if part in names else part.partition("=")
        method, colon, key = before.rpartition(":")
        if not equals:
            selectors.append((part.removesuffix(":"), []))
        elif colon:
            selectors.append((method, [f"{key}={value}"]))
        elif selectors:
            selectors[-1][1].append(part)
        else:
            raise InputError(f"A condition follows its method, as in camelu:{part}.")
    return selectors


def _chosen(stored: list[Cell], method: str, conditions: Sequence[str]) -> list[Cell]:
    names = sorted({cell.model.method for cell in stored})
    cells = [cell for cell in stored if method in (cell.model.method, cell.model.sources.method)]
    if not cells:
        name, colon, rest = method.partition(":")
        if colon and canonical(name) in map(canonical, names):
            raise InputError(f"A condition is key=value, as in {name}:preset=small or {name}:tuned=true, not '{rest}'.")
        name = choose("stored method", method, names)
        cells = [cell for cell in stored if cell.model.method == name]
    for condition in conditions:
        typed, _, wanted = condition.partition("=")
        facts = [{"tuned": bool(cell.model.grid)} | cell.model.settings | cell.row() for cell in cells]
        key = choose("column or setting", typed, dict.fromkeys(key for known in facts for key in known))
        cells = [
            cell
            for cell, known in zip(cells, facts, strict=True)
            if _spells(wanted, key, known.get(key)) or (key == "backbone" and wanted == cell.model.sources.backbone)
        ]
        if not cells:
            values = sorted({str(known.get(key)).replace(",", "+") for known in facts})
            raise InputError(f"No stored {method} result has {condition}. The values are: {', '.join(values)}.")
    return cells


def _spells(typed: str, key: str, value: Any) -> bool:
    """Commas part the conditions, so a plus stands for one within a value."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    spellings = [text, text.replace(",", "+"), short_backbone(text) if key == "backbone" else text]
    try:
        return canonical(typed) in map(canonical, spellings) or json.loads(typed) == value
    except ValueError:
        return False


def _row_order(cell: Cell) -> tuple[Any, ...]:
    model, test = cell.model, cell.test
    settings = [
        (key, (0, value, "") if isinstance(value, int | float) else (1, 0, str(value)))
        for key, value in model.settings.items()
        if key in model.changed or key in cell.named_settings
    ]
    episode_set = PROTOCOLS.index(test.protocol), test.fixed_from, test.fixed_seed or 0
    return model.method, model.train_on, model.preset, model.backbone, bool(model.grid), settings, *episode_set


def short_backbone(name: str) -> str:
    """Without a repository's owner, or the tag of timm's weights. A file keeps its name."""
    if re.search(r"\.(pt|pth|ckpt|bin|tar|safetensors)$", name):
        return name
    return re.sub(r"^open_clip:|^[\w-]+/|(?<=\w)\.[a-z]\w*$", "", name)
