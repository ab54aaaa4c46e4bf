"""A plain table of records with notes, in every format."""

from dataclasses import dataclass
from typing import Any

from fsbench.report import escaping, frames


@dataclass(frozen=True)
class Grid:
    """All records have the same keys, which head the columns."""

    records: list[dict[str, Any]]
    notes: list[str]

    def render(self, format_name: str) -> str:
        if format_name in ("csv", "json"):
            return (frames.as_csv if format_name == "csv" else frames.as_json)(self.records)
        escape = {"markdown": escaping.markdown, "latex": escaping.latex}.get(format_name, escaping.one_line)
        headers = [escape(key) for key in self.records[0]]
        rows = [[escape(_show(value)) for value in record.values()] for record in self.records]
        if format_name == "latex":
            return frames.latex([headers, [rf"\midrule {rows[0][0]}", *rows[0][1:]], *rows[1:]], self.notes)
        return (frames.markdown if format_name == "markdown" else frames.text)(headers, rows, self.notes)


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return "-" if value is None else str(value)
