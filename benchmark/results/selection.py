"""Naming stored cells on the command line."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, choose
from fsbench.results.cells import Cell, gather
from fsbench.results.record import PROTOCOLS
from fsbench.results.store import ResultStore, read_result


def stored_cells(folder: Path, option: str = "--results") -> list[Cell]:
    def order(cell: Cell) -> tuple[Any, ...]:
        test = cell.test
        return cell.model.method, test.dataset, PROTOCOLS.index(test.protocol), test.fixed_from, test.fixed_seed or 0

    return sorted(gather(ResultStore(folder.expanduser(), option).read_all()), key=order)


def narrow(
    cells: list[Cell],
    method: Sequence[str] = (),
    dataset: Sequence[str] = (),
    protocol: Sequence[str] = (),
    shots: Sequence[str] = (),
) -> list[Cell]:
    """Each list is as typed, with commas, and orders the cells too."""
    cells = _named(cells, "number of shots", shots, lambda cell: str(cell.test.shots or "variable"))
    cells = _named(cells, "protocol", protocol, lambda cell: cell.test.protocol)
    cells = _named(cells, "method", method, lambda cell: cell.model.method)
    return _named(cells, "dataset", dataset, lambda cell: cell.test.dataset)


def side(spec: str, stored: Callable[[], list[Cell]]) -> list[Cell]:
    """`spec` is a results folder, a result file, or `method[:key=value,...]` among the `stored` cells."""
    path = Path(spec).expanduser()
    if path.is_dir() and next(path.glob("*.json"), None):
        return stored_cells(path)
    if path.suffix == ".json":
        return gather([read_result(path)])
    method, _, conditions = spec.partition(":")
    cells = narrow(stored(), method=[method])
    for condition in filter(None, conditions.split(",")):
        typed, equals, wanted = condition.partition("=")
        if not equals:
            raise InputError(f"A condition is key=value, as in {method}:preset=small, not '{condition}'.")
        facts = [cell.model.settings | cell.row() for cell in cells]
        key = choose("column or setting", typed, dict.fromkeys(key for known in facts for key in known))
        cells = [cell for cell, known in zip(cells, facts, strict=True) if _spells(wanted, known.get(key))]
        if not cells:
            values = sorted({str(known.get(key)).replace(",", "+") for known in facts})
            raise InputError(f"No stored {method} result has {condition}. The values are: {', '.join(values)}.")
    return cells


def _spells(typed: str, value: Any) -> bool:
    """Commas part the conditions, so a plus stands for one within a value."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    try:
        return canonical(typed) in (canonical(text), canonical(text.replace(",", "+"))) or json.loads(typed) == value
    except ValueError:
        return False


def _named(cells: list[Cell], kind: str, typed: Sequence[str], name_of: Callable[[Cell], str]) -> list[Cell]:
    if not typed:
        return cells
    stored = sorted(set(map(name_of, cells)))
    parts = [part for text in typed for part in ([text] if text in stored else text.split(","))]
    names = dict.fromkeys(part if part in stored else choose(f"stored {kind}", part, stored) for part in parts)
    return [cell for name in names for cell in cells if name_of(cell) == name]
