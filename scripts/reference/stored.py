"""Finding cells among the reference results, and writing Markdown tables."""

import csv
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fsbench.papers.catalogue import find_suite
from fsbench.papers.figures import Figures
from fsbench.papers.matching import stored_figures
from fsbench.report.style import Style
from fsbench.stats.cells import Cell
from fsbench.stats.intervals import IMAGES
from fsbench.stats.selection import Folders, stored_cells

REFERENCE = Path(__file__).parents[2] / "results" / "reference"
_EVERYTHING = Folders((REFERENCE,), recursive=True)


@cache
def figures_of(table: str) -> Figures:
    return stored_figures(find_suite(table), _EVERYTHING)


def cells_of(folder: str, method: str, changed: dict[str, Any] | None = None, **test: Any) -> list[Cell]:
    """Those of `method` with exactly the `changed` settings, and with these facts of their episodes."""
    return [
        cell
        for cell in cells_in(folder, **test)
        if cell.model.method == method
        and {key: cell.model.settings[key] for key in cell.model.changed} == (changed or {})
    ]


def cells_in(folder: str, **test: Any) -> list[Cell]:
    return [cell for cell in _cells_in(folder) if all(getattr(cell.test, key) == test[key] for key in test)]


def score(cell: Cell) -> str:
    return Style().number(cell.accuracy, cell.interval(IMAGES))


def evidence(name: str) -> list[dict[str, str]]:
    """The rows of a measurement that is no result. There are none until it has been made."""
    path = REFERENCE / "evidence" / f"{name}.csv"
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return tabulate(list(rows), headings, tablefmt="github", disable_numparse=True)


def signed(value: float, half_width: float | None = None) -> str:
    text = f"{round(value, 1) + 0:.1f}".replace("-", "−")  # adding 0 turns -0.0 into 0.0
    return text if half_width is None else f"{text} ± {half_width:.1f}"


@cache
def _cells_in(folder: str) -> list[Cell]:
    return stored_cells(REFERENCE / folder) if (REFERENCE / folder).is_dir() else []
