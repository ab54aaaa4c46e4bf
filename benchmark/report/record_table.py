"""A plain table of records with notes, in every format."""

from dataclasses import dataclass
from typing import Any

from fsbench.report.sheet import Field, Heading, Line, Notes, Sheet
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.writing import write_records, write_sheet

_MOST_KEYS = 4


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
        return Sheet(list(map(Heading, self.records[0])), lines, Notes.of(self.notes), self.keys)

    def render(self, format_name: str) -> str:
        if format_name in FOR_PROGRAMS:
            return write_records(self.records, format_name)
        return write_sheet(self.sheet, format_name, Style())


def field_of(key: str, value: Any) -> Field:
    if isinstance(value, bool):
        return Field("yes" if value else "no")
    if not isinstance(value, int | float):
        return Field("-" if value is None else str(value))
    if key == "p":
        return Field("<0.0001" if value < 0.0001 else f"{value:.4f}", is_number=True)
    return Field(f"{value:,}" if isinstance(value, int) else f"{value:.2f}", is_number=True)
