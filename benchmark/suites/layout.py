"""A paper's table, with the measured figures beside the published ones."""

import math
from collections.abc import Iterator
from typing import Any

from fsbench.report import escaping, frames
from fsbench.report.notes import by_fact, notes_for
from fsbench.report.page import cell_details
from fsbench.report.table import Entry
from fsbench.results.cells import Cell
from fsbench.results.scopes import require_intervals
from fsbench.results.statistics import EPISODES
from fsbench.suites.catalogue import Column, Row, Suite
from fsbench.suites.figures import Figures, Place

_GAP = "gap"
_FULL_LIMITS = (50, 500, 10)


def paper_table(suite: Suite, figures: Figures, format_name: str, over: str | None = None) -> str:
    require_intervals(list(figures.cells.values()), over)
    scope = over or EPISODES
    if format_name in ("csv", "json"):
        records = [_record(suite, figures, place) for place in suite.places]
        return (frames.as_csv if format_name == "csv" else frames.as_json)(records)
    headings, groups = _grid(suite, figures, scope)
    escape = escaping.for_format(format_name)
    escaped = {escape(name): [list(map(escape, line)) for line in lines] for name, lines in groups.items()}
    details = [
        cell_details(cell, _name(suite.rows[row]), f"cell-{row}-{column}")
        for (row, column), cell in figures.cells.items()
        if format_name == "html"
    ]
    return frames.framed(
        format_name, list(map(escape, headings)), escaped, _notes(suite, figures, scope), {"Cells": "\n".join(details)}
    )


def _grid(suite: Suite, figures: Figures, scope: str) -> tuple[list[str], dict[str, list[list[str]]]]:
    """Each line of the paper becomes two: what was measured here, and what it published."""
    lines: dict[tuple[str, str], list[Place]] = {}
    for place in suite.places:
        row, column = suite.rows[place[0]], suite.columns[place[1]]
        lines.setdefault((row.group, column.heading if suite.transposed else row.label), []).append(place)
    groups: dict[str, list[list[str]]] = {}
    for (group, label), places in lines.items():
        measured = [label, "measured", *(_measured(figures, place, scope) for place in places)]
        published = [label, "published", *(_published(suite.rows[row], column) for row, column in places)]
        groups.setdefault(group, []).extend([measured, published])
    headings = [suite.rows[row].label if suite.transposed else suite.columns[column].heading for row, column in places]
    return ["", "Source", *headings], groups


def _measured(figures: Figures, place: Place, scope: str) -> str:
    if cell := figures.cells.get(place):
        entry = Entry(cell, scope)
        return entry.number(" ± ") + ("" if cell.std is None else f" ({cell.std:.2f})") + entry.mark
    if place in figures.values:
        return f"{figures.values[place]:,.2f}"
    return _GAP if place in figures.gaps else "-"


def _published(row: Row, column: int) -> str:
    figure = _published_figure(row, column)
    if figure is None:
        return "-"
    text = f"{figure:,}" if isinstance(figure, int) else f"{figure:.{_decimals(row)}f}"
    return text + (f" ({row.deviations[column]:.2f})" if row.deviations else "") + ("†" if column in row.leaked else "")


def _decimals(row: Row) -> int:
    """As many as the paper prints."""
    return 1 if all(round(figure, 1) == figure for figure in row.published if not math.isnan(figure)) else 2


def _published_figure(row: Row, column: int) -> float | None:
    return row.published[column] if row.published and not math.isnan(row.published[column]) else None


def _record(suite: Suite, figures: Figures, place: Place) -> dict[str, Any]:
    row, column, cell = suite.rows[place[0]], suite.columns[place[1]], figures.cells.get(place)
    facts = cell.row() if cell else {}
    return {
        "table": suite.name,
        "group": row.group,
        "row": row.label,
        "column": column.heading,
        "measured": facts.get("accuracy", figures.values.get(place)),
        **{key: facts.get(key) for key in ("ci95", "std", "leakage", "transductive", "fingerprint")},
        "published": _published_figure(row, place[1]),
        "published_std": row.deviations[place[1]] if row.deviations else None,
        "differences": "; ".join(_differences(suite, row, column, cell)) if cell else "",
        "gap": figures.gaps.get(place, ""),
        **{key: facts.get(key) for key in ("ci95_images", "ci95_classes")},
    }


def _notes(suite: Suite, figures: Figures, scope: str) -> list[str]:
    cells = [(suite.rows[row], suite.columns[column], cell) for (row, column), cell in figures.cells.items()]
    by_row: dict[str, dict[str, None]] = {}
    for row, column, cell in cells:
        by_row.setdefault(_name(row), {}).update(dict.fromkeys(_differences(suite, row, column, cell)))
    differences = [(name, "; ".join(found)) for name, found in by_row.items() if found]
    gaps = [(_name(suite.rows[row]), reason) for (row, _), reason in sorted(figures.gaps.items())]
    transductive = dict.fromkeys(_name(row) for row, _, cell in cells if cell.model.transductive)
    return [
        f"{suite.name}: {suite.title}. Published figures were not measured here. From {suite.source.citation}.",
        f"The paper's conditions: {suite.source.conditions}.",
        *suite.notes,
        *(
            ["Brackets hold the standard deviation over training runs."]
            if any(row.deviations for row in suite.rows)
            else []
        ),
        *by_fact(differences, "Unlike the paper, for {names}: {fact}.", limit=4),
        *by_fact(gaps, f"{_GAP} in {{names}}: {{fact}}", limit=4),
        *([f"Transductive as measured here: {', '.join(transductive)}."] if transductive else []),
        *figures.notes,
        *(notes_for([(_name(row), cell) for row, _, cell in cells], scope) if cells else ()),
    ]


def _name(row: Row) -> str:
    return f"{row.label} [{row.group}]" if row.group else row.label


def _differences(suite: Suite, row: Row, column: Column, cell: Cell) -> Iterator[str]:
    model, test, paper = cell.model, cell.test, suite.source
    if model.preset != "paper":
        yield f"the scaled-down preset {model.preset}"
    if changed := sorted(set(cell.runs[0].provenance.get("changed_settings", ())) - row.settings(model.preset).keys()):
        yield f"other values of {', '.join(changed)}"
    if model.backbone and not (row.backbone or row.weights):
        yield f"the backbone {model.backbone} at {model.image_size} px"
    if row.training(column) and set(model.train_on) != set(row.training(column)):
        yield f"training on {' + '.join(model.train_on)}"
    if test.dataset != column.dataset:
        yield f"{test.dataset} in place of {column.dataset}"
    if row.fixed_from and test.fixed_from != row.fixed_from:
        yield f"a fixed set from {test.fixed_from}"
    if test.subset or test.resized:
        yield "a subset or a resized copy of some test data"
    if test.limits not in ((), _FULL_LIMITS):
        yield "smaller episodes"
    if test.episodes != paper.episodes:
        yield f"{test.episodes} episodes, not {paper.episodes}"
    if len(cell.runs) != paper.seeds and not model.checkpoint:
        yield f"{len(cell.runs)} training run{'s' if len(cell.runs) > 1 else ''}, not {paper.seeds}"
