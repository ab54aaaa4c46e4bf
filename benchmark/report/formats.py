"""Writing the table of cells in each format."""

from collections.abc import Callable, Sequence
from itertools import groupby

from fsbench.report import frames
from fsbench.report.escaping import latex, markdown, one_line
from fsbench.report.table import Entry, Table, lay_out
from fsbench.results.cells import Cell


def as_text(cells: Sequence[Cell]) -> str:
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        return f"{_number(entry, ' ± ')}{entry.mark}{' *' * entry.best}"

    headers = ["\nMethod", *(f"{one_line(column.dataset)}\n{column.task}" for column in table.columns)]
    body = _body(table, one_line, lambda label: f"  {one_line(label)}", show)
    notes = [f"{table.notes[0]} * marks a column's best.", *table.notes[1:]]
    return frames.text(headers + ["Average\nrank"] * table.has_ranks, body, notes)


def as_markdown(cells: Sequence[Cell]) -> str:
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        number = _number(entry, " ± ")
        return (f"**{number}**" if entry.best else number) + f" {entry.mark}".rstrip()

    headers = ["Method", *(markdown(f"{column.dataset} {column.task}") for column in table.columns)]
    body = _body(table, lambda name: f"**{markdown(name)}**", markdown, show)
    return frames.markdown(headers + ["Average rank"] * table.has_ranks, body, table.notes)


def as_latex(cells: Sequence[Cell]) -> str:
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        number = _number(entry, r" $\pm$ ")
        mark = rf"\textsuperscript{{{latex(entry.mark)}}}" if entry.mark else ""
        return (rf"\textbf{{{number}}}" if entry.best else number) + mark

    spans = groupby(column.dataset for column in table.columns)
    datasets = ["", *(rf"\multicolumn{{{len(list(span))}}}{{c}}{{{latex(name)}}}" for name, span in spans)]
    tasks = ["Method", *(latex(column.task) for column in table.columns)]
    headers = [datasets + ["Average"] * table.has_ranks, tasks + ["rank"] * table.has_ranks]
    body = _body(table, lambda name: rf"\midrule \textit{{{latex(name)}}}", latex, show)
    return frames.latex([*headers, *body], table.notes)


def as_csv(cells: Sequence[Cell]) -> str:
    return frames.as_csv([cell.row() for cell in cells])


def as_json(cells: Sequence[Cell]) -> str:
    return frames.as_json([cell.row() | {"settings": cell.model.settings} for cell in cells])


FORMATS: dict[str, Callable[[Sequence[Cell]], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
    "json": as_json,
}


def _body(
    table: Table, heading: Callable[[str], str], label: Callable[[str], str], show: Callable[[Entry], str]
) -> list[list[str]]:
    lines = []
    for name, rows in table.groups.items():
        lines.append([heading(name), *[""] * (len(table.columns) + table.has_ranks)])
        for row in rows:
            rank = [f"{row.rank:.2f}" if row.rank else "-"] * table.has_ranks
            lines.append([label(row.label), *(show(entry) if entry else "-" for entry in row.entries), *rank])
    return lines


def _number(entry: Entry, plus_minus: str) -> str:
    if entry.accuracy is None:
        return "n/a"
    return f"{entry.accuracy:.2f}" + ("" if entry.ci95 is None else f"{plus_minus}{entry.ci95:.2f}")
