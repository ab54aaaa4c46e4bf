"""Writing the table of cells in each format."""

from collections.abc import Callable, Sequence
from itertools import groupby

from fsbench.report import frames
from fsbench.report.escaping import latex, markdown, one_line
from fsbench.report.page import results_page
from fsbench.report.table import Entry, Table, lay_out
from fsbench.results.cells import Cell
from fsbench.results.scopes import require_intervals


def as_text(table: Table) -> str:
    def show(entry: Entry) -> str:
        return f"{entry.number(' ± ')}{entry.mark}{' *' if entry.best else ' ~' if entry.close else ''}"

    headers = ["\nMethod", *(f"{one_line(column.dataset)}\n{column.task}" for column in table.columns)]
    body = _body(table, one_line, lambda label: f"  {one_line(label)}", show)
    return frames.text(headers + (["Average\nrank"] if table.has_ranks else []), body, table.notes)


def as_markdown(table: Table) -> str:
    def show(entry: Entry) -> str:
        number = entry.number(" ± ")
        marks = [entry.mark, markdown("~") if entry.close else ""]
        return " ".join([f"**{number}**" if entry.best else number, *filter(None, marks)])

    headers = ["Method", *(markdown(f"{column.dataset} {column.task}") for column in table.columns)]
    body = _body(table, lambda name: f"**{markdown(name)}**", markdown, show)
    return frames.markdown(headers + (["Average rank"] if table.has_ranks else []), body, table.notes)


def as_latex(table: Table) -> str:
    def show(entry: Entry) -> str:
        number = entry.number(r" $\pm$ ")
        mark = rf"\textsuperscript{{{latex(entry.mark)}}}" if entry.mark else ""
        style = "textbf" if entry.best else "underline" if entry.close else ""
        return (rf"\{style}{{{number}}}" if style else number) + mark

    spans = groupby(column.dataset for column in table.columns)
    datasets = ["", *(rf"\multicolumn{{{len(list(span))}}}{{c}}{{{latex(name)}}}" for name, span in spans)]
    tasks = ["Method", *(latex(column.task) for column in table.columns)]
    headers = [datasets + (["Average"] if table.has_ranks else []), tasks + (["rank"] if table.has_ranks else [])]
    body = _body(table, lambda name: rf"\midrule \textit{{{latex(name)}}}", latex, show)
    return frames.latex([*headers, *body], table.notes)


def render(cells: Sequence[Cell], format_name: str, ranks: bool = False, over: str | None = None) -> str:
    require_intervals(cells, over)
    if format_name == "csv":
        return frames.as_csv([cell.row() for cell in cells])
    if format_name == "json":
        return frames.as_json([cell.row() | {"settings": cell.model.settings} for cell in cells])
    laid_out = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "html": results_page}
    return laid_out[format_name](lay_out(cells, ranks, over))


def _body(
    table: Table, heading: Callable[[str], str], label: Callable[[str], str], show: Callable[[Entry], str]
) -> list[list[str]]:
    lines = []
    for name, rows in table.groups.items():
        lines.append([heading(name), *[""] * (len(table.columns) + table.has_ranks)])
        for row in rows:
            lines.append(
                [label(row.label), *(show(entry) if entry else "-" for entry in row.entries), *table.rank_of(row)]
            )
    return lines
