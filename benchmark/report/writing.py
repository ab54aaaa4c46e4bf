"""Writing a sheet for people, or records for programs, in the format that was asked for."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from fsbench.core.log import logger
from fsbench.report.escaping import csv_value
from fsbench.report.sheet import Sheet
from fsbench.report.style import ALL, NONE, Style
from fsbench.report.text import as_markdown, as_text


def write_sheet(sheet: Sheet, format_name: str, style: Style) -> str:
    notes, advice = list(sheet.notes.shown(style.notes)), list(sheet.notes.advice)
    style.require_effect(format_name)
    if format_name == "latex":
        from fsbench.report.latex import as_latex

        return as_latex(sheet, notes, advice, style)
    if style.notes == NONE:
        advise(advice)
        advice = []
    if format_name == "html":
        from fsbench.report.page import as_html

        return as_html(sheet, list(sheet.notes.shown(ALL)) if notes else [], advice, style.caption)
    if format_name == "markdown":
        return as_markdown(sheet, notes + advice, style.caption)
    has_more = notes and notes != list(sheet.notes.every)
    return as_text(sheet, notes + advice + (["--notes all gives the details."] if has_more else []), style.caption)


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
