"""Naming stored cells on the command line."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, choose, split_list
from fsbench.results.cells import Cell, gather
from fsbench.results.folders import Folders, subfolder_hint
from fsbench.results.record import PROTOCOLS
from fsbench.results.store import read_result
from fsbench.results.superseded import current

_FACETS: dict[str, tuple[str, Callable[[Cell], str]]] = {
    "shots": ("number of shots", lambda cell: str(cell.test.shots or "variable")),
    "protocol": ("protocol", lambda cell: cell.test.protocol),
    "split": ("split", lambda cell: cell.test.split),
    "dataset": ("dataset", lambda cell: cell.test.dataset),
}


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
        below = _matching(unread, method, facets, is_strict=False) if unread else []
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
        return bool(_matching(folders.cells, method, facets))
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
    records = _matching(stored, method, facets)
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


def _matching(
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
    cells = [cell for cell in stored if method in (cell.model.method, _origin(cell))]
    if not cells:
        name, colon, rest = method.partition(":")
        if colon and canonical(name) in map(canonical, names):
            raise InputError(f"A condition is key=value, as in {name}:preset=small or {name}:tuned=true, not '{rest}'.")
        name = choose("stored method", method, names)
        cells = [cell for cell in stored if cell.model.method == name]
    for condition in conditions:
        typed, _, wanted = condition.partition("=")
        facts = [{"tuned": bool(cell.model.grid)} | cell.settings | cell.row() for cell in cells]
        key = choose("column or setting", typed, dict.fromkeys(key for known in facts for key in known))
        cells = [cell for cell, known in zip(cells, facts, strict=True) if _spells(wanted, key, known.get(key))]
        if not cells:
            values = sorted({str(known.get(key)).replace(",", "+") for known in facts})
            raise InputError(f"No stored {method} result has {condition}. The values are: {', '.join(values)}.")
    return cells


def _origin(cell: Cell) -> str | None:
    """As `run` was given it, such as file.py:Class."""
    return cell.runs[0].request.get("method")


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
        if key in cell.changed_settings or key in cell.named_settings
    ]
    trial = PROTOCOLS.index(test.protocol), test.fixed_from, test.fixed_seed or 0
    return model.method, model.train_on, model.preset, model.backbone, bool(model.grid), settings, *trial


def short_backbone(name: str) -> str:
    """Without a repository's owner, or the tag of timm's weights. A file keeps its name."""
    if re.search(r"\.(pt|pth|ckpt|bin|tar|safetensors)$", name):
        return name
    return re.sub(r"^open_clip:|^[\w-]+/|(?<=\w)\.[a-z]\w*$", "", name)
