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
        escape = escaping.for_format(format_name)
        rows = [[escape(_show(key, value)) for key, value in record.items()] for record in self.records]
        return frames.framed(format_name, [escape(key) for key in self.records[0]], {"": rows}, self.notes)


def _show(key: str, value: Any) -> str:
    if key == "p" and value is not None:
        return "<0.0001" if value < 0.0001 else f"{value:.4f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return "-" if value is None else str(value)
