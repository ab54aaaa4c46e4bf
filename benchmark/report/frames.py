"""The frame that each format puts around rows and notes. Cells arrive escaped; notes do not."""

import csv
import io
import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from fsbench.report import escaping

_NOTE_WIDTH = 100

Rows = Sequence[Sequence[str]]
Records = Sequence[Mapping[str, Any]]


def text(headers: Sequence[str], rows: Rows, notes: Sequence[str]) -> str:
    wrapped = [
        textwrap.fill(escaping.one_line(note), _NOTE_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for note in notes
    ]
    return "\n".join([tabulate(rows, headers, disable_numparse=True, preserve_whitespace=True), "", *wrapped])


def markdown(headers: Sequence[str], rows: Rows, notes: Sequence[str]) -> str:
    grid = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    return "\n".join([grid, "", *(f"- {escaping.markdown(note)}" for note in notes)])


def latex(rows: Rows, notes: Sequence[str]) -> str:
    """A `table` environment that needs the booktabs package. `rows` include the headers."""
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            rf"\begin{{tabular}}{{l{'c' * (len(rows[-1]) - 1)}}}",
            r"\toprule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\par\smallskip\raggedright\footnotesize",
            *(rf"{escaping.latex(note)}\par" for note in notes),
            r"\end{table}",
        ]
    )


def as_csv(records: Records) -> str:
    written = io.StringIO()
    rows = [list(records[0]), *(record.values() for record in records)]
    csv.writer(written, lineterminator="\n").writerows(map(escaping.csv_value, row) for row in rows)
    return written.getvalue().removesuffix("\n")


def as_json(records: Records) -> str:
    return json.dumps(records, indent=1, ensure_ascii=False)
