"""A sheet as one HTML page that loads nothing. Jinja2 escapes all that goes into it, and its script sets only text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, groupby
from pathlib import Path
from typing import Any

import jinja2

from fsbench.report.commands import command_for
from fsbench.report.marks import MEANINGS
from fsbench.report.sheet import EMPTY, PUBLISHED, ROW, Line, Sheet, verdict_fields
from fsbench.report.style import NONE, Style
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import tested_pairs

MOST_VERDICTS = 3000  # that a page holds; each takes a few milliseconds


def as_html(sheet: Sheet, style: Style) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sheet = replace(sheet, lines=_fullest_first(sheet.lines))
    texts: dict[str, int] = {}  # most recur in many fields
    details: list[list[dict[str, Any]]] = []
    for line in sheet.lines:
        details.append([])
        for field in line.fields:
            notes = [*field.notes, *(note for cell in field.cells for note in sheet.explain(cell))]
            command = command_for(field.cells[0]) if len(field.cells) == 1 else ""
            numbers = [texts.setdefault(note, len(texts)) for note in dict.fromkeys(notes)]
            details[-1].append({"notes": numbers, "command": command} if notes else {})
    has_notes = style.notes != NONE
    return environment.get_template("page.html").render(
        title=style.caption or sheet.title,
        sheet=sheet,
        groups=[(name, list(lines)) for name, lines in groupby(enumerate(sheet.lines), lambda pair: pair[1].group)],
        datasets=[*dict.fromkeys(heading.dataset for heading in sheet.headings if heading.dataset)],
        models=[*dict.fromkeys(line.model for line in sheet.lines if line.model)],
        opening=[*sheet.notes.opening] * has_notes,
        legend=[*sheet.notes.legend, *sheet.notes.variants],
        notes=[*sheet.notes.general, *sheet.notes.advice] * has_notes,
        has_notes=has_notes,
        meanings=MEANINGS,
        data={"row": ROW, "texts": list(texts), "details": details, "verdicts": _verdicts(sheet, style)},
    )


def _fullest_first(lines: Sequence[Line]) -> list[Line]:
    """So that the page does not open on dashes. Groups and a paper's table keep their order."""
    if any(line.group or line.kind == PUBLISHED for line in lines):
        return list(lines)
    empty = {id(line): [field == EMPTY for field in line.fields] for line in lines}
    return sorted(lines, key=lambda line: (sum(empty[id(line)]), empty[id(line)]))


def _verdicts(sheet: Sheet, style: Style) -> dict[str, Any] | None:
    """What `compare` says of each two lines, by their numbers. None if that would take too long."""
    scored = {
        number: {
            column: field.cells[0]
            for column, field in enumerate(line.fields)
            if len(field.cells) == 1 and field.cells[0].applicable
        }
        for number, line in enumerate(sheet.lines)
        if line.model and line.kind != PUBLISHED
    }
    counts = Counter(column for cells in scored.values() for column in cells).values()
    if sum(count * (count - 1) // 2 for count in counts) > MOST_VERDICTS:
        return None
    found = {}
    for first, second in combinations(scored, 2):
        if shared := dict(_on_same_episodes(scored[first], scored[second])):
            pairs = tested_pairs(list(shared.values()), sheet.scope)
            rows = [
                [column, *(one.text for one in verdict_fields(pair.verdict, style))]
                for column, pair in zip(shared, pairs, strict=True)
            ]
            found[f"{first},{second}"] = {"rows": rows, "seeds": all(pair.covers_training for pair in pairs)}
    return found


def _on_same_episodes(firsts: dict[int, Cell], seconds: dict[int, Cell]) -> Iterator[tuple[int, tuple[Cell, Cell]]]:
    for column, cell in firsts.items():
        if column in seconds and cell.test.fingerprint == seconds[column].test.fingerprint:
            yield column, (cell, seconds[column])
