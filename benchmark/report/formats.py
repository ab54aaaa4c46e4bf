"""The table of cells, in each format."""

from collections.abc import Sequence
from dataclasses import replace

from fsbench.report.sheet import Notes
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.table import Layout, lay_out
from fsbench.report.writing import advise, write_records, write_sheet
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import require_intervals


def render(
    cells: Sequence[Cell],
    format_name: str,
    layout: Layout = Layout(),
    style: Style = Style(),
    advice: Sequence[str] = (),
) -> str:
    require_intervals(cells, layout.over)
    if format_name in FOR_PROGRAMS:
        advise(advice)
        as_json = format_name == "json"
        rows = [cell.row() | ({"settings": cell.model.settings} if as_json else {}) for cell in cells]
        return write_records(rows, format_name, style)
    sheet = lay_out(cells, layout, style, format_name)
    return write_sheet(replace(sheet, notes=sheet.notes + Notes(advice=advice)), format_name, style)
