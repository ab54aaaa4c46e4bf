"""Writing a sheet, or a table of plain records, in any format."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fsbench.core.log import logger
from fsbench.report.escaping import csv_value
from fsbench.report.sheet import Heading, Line, Notes, Sheet, field_of
from fsbench.report.style import ALL, FEW, FOR_PROGRAMS, NONE, Style
from fsbench.report.text import as_markdown, as_text

_MOST_KEYS = 4


def write_sheet(sheet: Sheet, format_name: str, style: Style) -> str:
    notes, advice = list(sheet.notes.shown(style.notes)), list(sheet.notes.advice)
    style.require_effect(format_name)
    if format_name == "latex":
        from fsbench.report.latex import as_latex

        return as_latex(sheet, notes, advice, style)
    if format_name == "html":
        from fsbench.report.page import as_html

        return as_html(sheet, style)
    if style.notes == NONE:
        advise(advice)
        advice = []
    if format_name == "markdown":
        return as_markdown(sheet, notes + advice, style.caption)
    if style.notes == FEW and notes and notes != sheet.notes.shown(ALL):
        notes[-1] += " More: --notes all"
    return as_text(sheet, notes + advice, style.caption)


def write_records(records: Sequence[Mapping[str, Any]], format_name: str, style: Style | None = None) -> str:
    if style:
        style.require_effect(format_name)
    if format_name == "json":
        return json.dumps(records, indent=1, ensure_ascii=False)
    written = io.StringIO()
    rows = [list(records[0]), *(record.values() for record in records)]
    csv.writer(written, lineterminator="\n").writerows(map(csv_value, row) for row in rows)
    return written.getvalue().removesuffix("\n")


def advise(advice: Sequence[str]) -> None:
    """Where the output has no place for it."""
    for line in advice:
        logger.info(line)


@dataclass(frozen=True)
class RecordTable:
    """All records have the same keys, which head the columns."""

    records: list[dict[str, Any]]
    notes: list[str]

    @property
    def keys(self) -> int:
        """How many of the first columns it takes to tell the records apart."""
        rows = [list(map(str, record.values())) for record in self.records]
        counts = range(1, min(_MOST_KEYS, len(rows[0]) - 1) + 1)
        return max(counts, key=lambda count: len({tuple(row[:count]) for row in rows}), default=1)

    @property
    def sheet(self) -> Sheet:
        lines = [Line([field_of(key, value) for key, value in record.items()]) for record in self.records]
        return Sheet(
            [Heading(key, lowest_first=key == "p") for key in self.records[0]], lines, Notes.of(self.notes), self.keys
        )

    def render(self, format_name: str) -> str:
        if format_name in FOR_PROGRAMS:
            return write_records(self.records, format_name)
        return write_sheet(self.sheet, format_name, Style())
