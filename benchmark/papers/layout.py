"""A paper's table, with the measured figures beside the published ones."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fsbench.core.errors import no_effect
from fsbench.core.names import by_fact, group_by, some
from fsbench.papers.catalogue import Column, Row, Suite
from fsbench.papers.differences import Conditions, differences, has_stand_in, listed
from fsbench.papers.figures import Figures, Place
from fsbench.report.marks import STAND_IN, explained, leakage_mark
from fsbench.report.notes import details, notes_for
from fsbench.report.sheet import EMPTY, MEASURED, PUBLISHED, ROW, Field, Heading, Line, Notes, Sheet
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.table import score_field
from fsbench.report.writing import advise, write_records, write_sheet
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import require_intervals
from fsbench.stats.intervals import EPISODES

_GAP = "gap"
_UNPUBLISHED = Field("-", meaning="The paper has no usable figure here.")


def paper_table(
    suite: Suite, figures: Figures, format_name: str, over: str | None = None, style: Style = Style()
) -> str:
    for option in ("mean", "ablation"):
        if getattr(style, option):
            raise no_effect(f"--{option}", "on a paper's table")
    require_intervals(list(figures.cells.values()), over)
    if format_name in FOR_PROGRAMS:
        advise(figures.advice)
        return write_records([_record(suite, figures, place) for place in suite.places], format_name, style)
    return write_sheet(_sheet(suite, figures, over or EPISODES, style, format_name), format_name, style)


def _sheet(suite: Suite, figures: Figures, scope: str, style: Style, format_name: str) -> Sheet:
    """Each line of the paper becomes two: what was measured here, and what it published."""
    printed: dict[tuple[str, str], list[Place]] = {}
    for place in suite.places:
        row, column = suite.rows[place[0]], suite.columns[place[1]]
        printed.setdefault((row.group, column.heading if suite.transposed else row.label), []).append(place)
    places = next(iter(printed.values()))
    headings = [
        Heading(suite.rows[row].label) if suite.transposed else _heading(suite.columns[column])
        for row, column in places
    ]
    new = style.new_names([*(label for _, label in printed), *(one.dataset or one.name for one in headings)])
    headings = [Heading(new.get(one.name, one.name), new.get(one.dataset, one.dataset)) for one in headings]

    lines, groups = [], [group for group, _ in printed]
    for (group, old), places in sorted(printed.items(), key=lambda item: groups.index(item[0][0])):
        label = new.get(old, old)
        measured = [_measured(suite, figures, place, scope, style) for place in places]
        published = [_published(suite.rows[row], column) for row, column in places]
        model = "" if suite.transposed else f"{label} [{group}]" if group else label
        for source, fields in ((MEASURED, measured), (PUBLISHED, published)):
            lines.append(Line([Field(label), Field(source), *fields], group, model, source))
    lines, legend = explained(lines, format_name)
    named = {id(cell): suite.rows[row].name if suite.transposed else ROW for (row, _), cell in figures.cells.items()}

    def explain(cell: Cell) -> list[str]:
        return details([(named[id(cell)], cell)], scope=scope)

    notes = _notes(suite, figures, scope, style.std, legend)
    return Sheet([Heading(""), Heading("Source"), *headings], lines, notes, 2, suite.title, explain, scope)


def _heading(column: Column) -> Heading:
    dataset, _, task = column.heading.rpartition(" ")
    return Heading(task, dataset) if task == f"5w{column.shots}s" else Heading(column.heading)


def _measured(suite: Suite, figures: Figures, place: Place, scope: str, style: Style) -> Field:
    row, column = suite.rows[place[0]], suite.columns[place[1]]
    name = row.name if suite.transposed else ROW
    if cell := figures.cells.get(place):
        field, found = score_field([cell], scope, style), Conditions.of_cell(cell)
        text = style.number(cell.accuracy) if style.std and cell.applicable else field.text
        text += "" if cell.std is None else f" ({style.number(cell.std)})"
        marks = leakage_mark(cell) + STAND_IN * has_stand_in(suite, row, column, found)
        unlike = "; ".join(differences(suite, row, column, found))
        return replace(
            field, text=text, marks=marks, notes=(f"Unlike the paper, for {name}: {unlike}.",) * bool(unlike)
        )
    if (value := figures.values.get(place)) is not None:
        return Field(style.number(value, sign=","), is_number=True, value=value)
    if reason := figures.gaps.get(place):
        return Field(_GAP, is_number=True, meaning=reason, notes=(f"{_GAP} in {name}: {reason}",))
    return EMPTY


def _published(row: Row, column: int) -> Field:
    figure = _published_figure(row, column)
    if figure is None:
        return _UNPUBLISHED
    text = f"{figure:,}" if isinstance(figure, int) else f"{figure:.{_decimals(row)}f}"
    text += f" ({row.deviations[column]:.2f})" if row.deviations else ""
    return Field(text, "†" if column in row.leaked else "", is_number=True, value=figure)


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
        "differences": "; ".join(differences(suite, row, column, Conditions.of_cell(cell))) if cell else "",
        "gap": figures.gaps.get(place, ""),
        **{key: facts.get(key) for key in ("ci95_images", "ci95_classes")},
    }


def _notes(suite: Suite, figures: Figures, scope: str, std: bool, legend: list[str]) -> Notes:
    cells = [(suite.rows[row], suite.columns[column], cell) for (row, column), cell in figures.cells.items()]
    by_row: dict[str, dict[str, None]] = {}
    for row, column, cell in cells:
        by_row.setdefault(row.name, {}).update(dict.fromkeys(differences(suite, row, column, Conditions.of_cell(cell))))
    unlike = [(name, listed(found)) for name, found in by_row.items() if found]
    gaps = [(suite.rows[row].name, reason) for (row, _), reason in sorted(figures.gaps.items())]
    transductive = dict.fromkeys(row.name for row, _, cell in cells if cell.model.transductive)
    has_brackets = any(row.deviations for row in suite.rows) or any(cell.std is not None for *_, cell in cells)
    legend = [
        *legend,
        *["† on a published figure: the paper's own mark for leakage."] * any(row.leaked for row in suite.rows),
        *[f"{_GAP}: it could not be measured; --notes all says why."] * bool(gaps),
    ]
    source = f"{suite.name}: published figures are from {suite.source.citation}, and were not measured here."
    brackets = ["Brackets hold the standard deviation over training runs."] * has_brackets
    always = [*_mixed_columns(cells), *figures.notes]
    kinds = [f"Transductive as measured here: {', '.join(transductive)}."] * bool(transductive)
    own = Notes(
        [*brackets, source],
        [" ".join([*unlike_in_brief(by_row, "measured row", limit=4), *kinds]), *always],
        [f"The paper's conditions: {suite.source.conditions}.", *suite.notes, *always],
        [
            *by_fact(unlike, "Unlike the paper, for {names}: {fact}."),
            *by_fact(gaps, f"{_GAP} in {{names}}: {{fact}}"),
            *kinds,
        ],
        legend,
        advice=figures.advice,
    )
    labelled = [(row.name, cell) for row, _, cell in cells]
    return (notes_for(labelled, None if std else scope) if cells else Notes()) + own


def unlike_in_brief(by_row: Mapping[str, Collection[str]], kind: str, limit: int | None) -> list[str]:
    """What all the rows share is said once."""
    shared = [one for one in next(iter(by_row.values()), ()) if all(one in found for found in by_row.values())]
    own = [(name, listed(one for one in found if one not in shared)) for name, found in by_row.items()]
    return [
        *([f"Unlike the paper, each {kind} has: {listed(shared)}."] if shared else []),
        *by_fact((pair for pair in own if pair[1]), "Unlike the paper, for {names}: {fact}.", limit),
    ]


def _mixed_columns(cells: Sequence[tuple[Row, Column, Cell]]) -> list[str]:
    """A paper's layout has one place for a cell, whatever episodes it was scored on."""
    by_column = group_by(cells, lambda placed: placed[1].heading)
    mixed = [heading for heading, own in by_column.items() if len({cell.test.fingerprint for *_, cell in own}) > 1]
    note = f"The measured figures for {some(mixed)} are not all from the same episodes, and may not be comparable."
    return [note] if mixed else []
