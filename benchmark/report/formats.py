"""Writing cells in each format. Whatever a user named a dataset or a method, it stays text."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from tabulate import tabulate

from fsbench.report.table import Entry, Table, lay_out
from fsbench.results.cells import Cell

_NOTE_WIDTH = 100
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "±": r"$\pm$",
}


def as_text(cells: Sequence[Cell]) -> str:
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        return f"{_number(entry, ' ± ')}{entry.mark}{' *' * entry.best}"

    headers = ["\nMethod", *(f"{_one_line(column.dataset)}\n{column.task}" for column in table.columns)]
    body = _body(table, str, lambda label: f"  {_one_line(label)}", show)
    notes = [f"{table.notes[0]} * marks a column's best.", *table.notes[1:]]
    wrapped = [
        textwrap.fill(_one_line(note), _NOTE_WIDTH, subsequent_indent="  ", break_on_hyphens=False) for note in notes
    ]
    grid = tabulate(body, headers, disable_numparse=True, preserve_whitespace=True)
    return "\n".join([grid, "", *wrapped])


def as_markdown(cells: Sequence[Cell]) -> str:
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        number = _number(entry, " ± ")
        return (f"**{number}**" if entry.best else number) + f" {entry.mark}".rstrip()

    headers = ["Method", *(_markdown(f"{column.dataset} {column.task}") for column in table.columns)]
    grid = tabulate(_body(table, "**{}**".format, _markdown, show), headers, tablefmt="github", disable_numparse=True)
    return "\n".join([grid, "", *(f"- {_markdown(note)}" for note in table.notes)])


def as_latex(cells: Sequence[Cell]) -> str:
    """A `table` environment that needs the booktabs package."""
    table = lay_out(cells)

    def show(entry: Entry) -> str:
        number = _number(entry, r" $\pm$ ")
        mark = rf"\textsuperscript{{{_latex(entry.mark)}}}" if entry.mark else ""
        return (rf"\textbf{{{number}}}" if entry.best else number) + mark

    spans = groupby(column.dataset for column in table.columns)
    datasets = ["", *(rf"\multicolumn{{{len(list(span))}}}{{c}}{{{_latex(name)}}}" for name, span in spans)]
    tasks = ["Method", *(_latex(column.task) for column in table.columns)]
    body = _body(table, r"\midrule \textit{{{}}}".format, _latex, show)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
            r"\toprule",
            *(" & ".join(row) + r" \\" for row in (datasets, tasks, *body)),
            r"\bottomrule",
            r"\end{tabular}",
            r"\par\smallskip\raggedright\footnotesize",
            *(rf"{_latex(note)}\par" for note in table.notes),
            r"\end{table}",
        ]
    )


def as_csv(cells: Sequence[Cell]) -> str:
    rows = [cell.row() for cell in cells]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _csv_value(value) for key, value in row.items()} for row in rows)
    return text.getvalue().removesuffix("\n")


def as_json(cells: Sequence[Cell]) -> str:
    return json.dumps([cell.row() | {"settings": cell.model.settings} for cell in cells], indent=1, ensure_ascii=False)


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
        lines.append([heading(name), *[""] * len(table.columns)])
        lines += [[label(row.label), *(show(entry) if entry else "-" for entry in row.entries)] for row in rows]
    return lines


def _number(entry: Entry, plus_minus: str) -> str:
    return f"{entry.accuracy:.2f}" + ("" if entry.ci95 is None else f"{plus_minus}{entry.ci95:.2f}")


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _one_line(text))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)  # would start a nested list


def _latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _one_line(text))


def _csv_value(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.4f}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
