"""A paper's table, with the measured figures beside the published ones."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fsbench.core.names import by_fact, group_by, some
from fsbench.papers.catalogue import Column, Row, Suite
from fsbench.papers.differences import Conditions, differences, has_stand_in
from fsbench.papers.figures import Figures, Place
from fsbench.report.notes import leakage_mark, notes_for
from fsbench.report.sheet import EMPTY, Field, Heading, Line, Notes, Sheet
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.table import score_text
from fsbench.report.writing import advise, write_records, write_sheet
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import require_intervals
from fsbench.stats.intervals import EPISODES

_GAP = "gap"
_STAND_IN = "§"


def paper_table(
    suite: Suite, figures: Figures, format_name: str, over: str | None = None, style: Style = Style()
) -> str:
    require_intervals(list(figures.cells.values()), over)
    if format_name in FOR_PROGRAMS:
        advise(figures.advice)
        return write_records([_record(suite, figures, place) for place in suite.places], format_name, style)
    return write_sheet(_sheet(suite, figures, over or EPISODES, style), format_name, style)


def _sheet(suite: Suite, figures: Figures, scope: str, style: Style) -> Sheet:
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
        measured = [_measured(suite, figures, place, scope, style.std) for place in places]
        published = [_published(suite.rows[row], column) for row, column in places]
        for source, fields in (("measured", measured), ("published", published)):
            lines.append(Line([Field(label), Field(source), *fields], group, "" if suite.transposed else label))
    return Sheet(
        [Heading(""), Heading("Source"), *headings], lines, _notes(suite, figures, scope, style.std), 2, suite.title
    )


def _heading(column: Column) -> Heading:
    dataset, _, task = column.heading.rpartition(" ")
    return Heading(task, dataset) if task == f"5w{column.shots}s" else Heading(column.heading)


def _measured(suite: Suite, figures: Figures, place: Place, scope: str, std: bool) -> Field:
    if cell := figures.cells.get(place):
        text = f"{cell.accuracy:.2f}" if std and cell.applicable else score_text(cell, scope)
        text += "" if cell.std is None else f" ({cell.std:.2f})"
        stands_in = has_stand_in(suite, suite.rows[place[0]], suite.columns[place[1]], Conditions.of_cell(cell))
        return Field(text, leakage_mark(cell) + _STAND_IN * stands_in, is_number=True, cell=cell)
    if place in figures.values:
        return Field(f"{figures.values[place]:,.2f}", is_number=True)
    return Field(_GAP, is_number=True) if place in figures.gaps else EMPTY


def _published(row: Row, column: int) -> Field:
    figure = _published_figure(row, column)
    if figure is None:
        return EMPTY
    text = f"{figure:,}" if isinstance(figure, int) else f"{figure:.{_decimals(row)}f}"
    text += f" ({row.deviations[column]:.2f})" if row.deviations else ""
    return Field(text, "†" if column in row.leaked else "", is_number=True)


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


def _notes(suite: Suite, figures: Figures, scope: str, std: bool) -> Notes:
    cells = [(suite.rows[row], suite.columns[column], cell) for (row, column), cell in figures.cells.items()]
    by_row: dict[str, dict[str, None]] = {}
    for row, column, cell in cells:
        by_row.setdefault(row.name, {}).update(dict.fromkeys(differences(suite, row, column, Conditions.of_cell(cell))))
    unlike = [(name, "; ".join(found)) for name, found in by_row.items() if found]
    gaps = [(suite.rows[row].name, reason) for (row, _), reason in sorted(figures.gaps.items())]
    transductive = dict.fromkeys(row.name for row, _, cell in cells if cell.model.transductive)
    has_brackets = any(row.deviations for row in suite.rows) or any(cell.std is not None for *_, cell in cells)
    is_marked = any(row.leaked for row in suite.rows)
    stands_in = any(has_stand_in(suite, row, column, Conditions.of_cell(cell)) for row, column, cell in cells)
    opening = [
        f"{suite.name}: {suite.title}. Published figures were not measured here. From {suite.source.citation}.",
        f"The paper's conditions: {suite.source.conditions}.",
        *suite.notes,
        *(["Brackets hold the standard deviation over training runs."] if has_brackets else []),
        *(["† on a published figure is the paper's own mark for leakage."] if is_marked else []),
        *([f"{_STAND_IN} The paper's recipe, with a stand-in for its backbone or its data."] if stands_in else []),
    ]
    closing = [
        *_mixed_columns(cells),
        *by_fact(gaps, f"{_GAP} in {{names}}: {{fact}}", limit=4),
        *([f"Transductive as measured here: {', '.join(transductive)}."] if transductive else []),
        *figures.notes,
    ]
    in_full = by_fact(unlike, "Unlike the paper, for {names}: {fact}.", limit=4)
    notes = Notes.of(opening) + Notes(unlike_in_brief(by_row, "measured row", limit=4), in_full, figures.advice)
    labelled = [(row.name, cell) for row, _, cell in cells]
    return notes + Notes.of(closing) + (notes_for(labelled, None if std else scope) if cells else Notes())


def unlike_in_brief(by_row: Mapping[str, Collection[str]], kind: str, limit: int | None) -> list[str]:
    """What all the rows share is said once."""
    shared = [one for one in next(iter(by_row.values()), ()) if all(one in found for found in by_row.values())]
    own = [(name, "; ".join(one for one in found if one not in shared)) for name, found in by_row.items()]
    return [
        *([f"Unlike the paper, each {kind} has: {'; '.join(shared)}."] if shared else []),
        *by_fact((pair for pair in own if pair[1]), "Unlike the paper, for {names}: {fact}.", limit),
    ]


def _mixed_columns(cells: Sequence[tuple[Row, Column, Cell]]) -> list[str]:
    """A paper's layout has one place for a cell, whatever episodes it was scored on."""
    by_column = group_by(cells, lambda placed: placed[1].heading)
    mixed = [heading for heading, own in by_column.items() if len({cell.test.fingerprint for *_, cell in own}) > 1]
    note = f"The measured figures for {some(mixed)} are not all from the same episodes, and may not be comparable."
    return [note] if mixed else []
