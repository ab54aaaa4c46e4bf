"""The frame that each format puts around rows and notes. Cells arrive escaped; notes do not."""

import csv
import io
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fsbench.report import escaping

_NOTE_WIDTH = 100

Rows = Sequence[Sequence[str]]
Records = Sequence[Mapping[str, Any]]


def text(headers: Sequence[str], rows: Rows, notes: Sequence[str]) -> str:
    wrapped = [
        textwrap.fill(
            escaping.one_line(note), _NOTE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
        )
        for note in notes
    ]
    return "\n".join([tabulate(rows, headers, disable_numparse=True, preserve_whitespace=True), "", *wrapped])


def markdown(headers: Sequence[str], rows: Rows, notes: Sequence[str]) -> str:
    grid = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    return "\n".join([grid, "", *(f"- {escaping.markdown(note)}" for note in notes)])


def latex(rows: Rows, notes: Sequence[str]) -> str:
    """A `table` environment that needs booktabs and graphicx, and shrinks to the line. `rows` include the headers."""
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(rows[-1]) - 1)}}}",
            r"\toprule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\par\smallskip\raggedright\footnotesize",
            *(rf"{escaping.latex(note)}\par" for note in notes),
            r"\end{table}",
        ]
    )


def html(
    headers: Sequence[str], groups: Mapping[str, Rows], notes: Sequence[str], sections: Mapping[str, str] | None = None
) -> str:
    """A whole page that loads nothing. Rows sort within their group; a group named "" has no heading."""
    head = "".join(f'<th scope="col"><button>{header}</button></th>' for header in headers)
    bodies = [
        "<tbody>"
        + (f'<tr><th colspan="{len(headers)}">{name}</th></tr>' if name else "")
        + "".join(f"\n<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
        + "</tbody>"
        for name, rows in groups.items()
    ]
    style, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>fsbench results</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>fsbench results</h1>",
            f'<div class="wide"><table><thead><tr>{head}</tr></thead>',
            *bodies,
            "</table></div>\n<ul>",
            *(f"<li>{escaping.html(note)}</li>" for note in notes),
            "</ul>",
            *(f"<h2>{title}</h2>\n{content}" for title, content in (sections or {}).items() if content),
            f"<script>\n{script}</script>\n</body>\n</html>",
        ]
    )


def framed(
    format_name: str,
    headers: Sequence[str],
    groups: Mapping[str, Rows],
    notes: Sequence[str],
    sections: Mapping[str, str] | None = None,
) -> str:
    """In any format but CSV and JSON. Only HTML has `sections`."""
    if format_name == "html":
        return html(headers, groups, notes, sections)
    heading = {"markdown": "**{}**", "latex": r"\textit{{{}}}"}.get(format_name, "{}")
    lines: list[Sequence[str]] = []
    for name, rows in groups.items():
        title = [heading.format(name), *[""] * (len(headers) - 1)]
        first, rest = (title, rows) if name else (rows[0], rows[1:])
        lines += [[(r"\midrule " if format_name == "latex" else "") + first[0], *first[1:]], *rest]
    if format_name == "latex":
        return latex([headers, *lines], notes)
    return (markdown if format_name == "markdown" else text)(headers, lines, notes)


def as_csv(records: Records) -> str:
    written = io.StringIO()
    rows = [list(records[0]), *(record.values() for record in records)]
    csv.writer(written, lineterminator="\n").writerows(map(escaping.csv_value, row) for row in rows)
    return written.getvalue().removesuffix("\n")


def as_json(records: Records) -> str:
    return json.dumps(records, indent=1, ensure_ascii=False)
