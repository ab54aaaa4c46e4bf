"""The table of cells as one self-contained HTML page."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from fsbench.report import frames
from fsbench.report.escaping import html
from fsbench.report.table import Entry, Table
from fsbench.results.cells import Cell


def results_page(table: Table) -> str:
    details: list[str] = []

    def show(label: str, entry: Entry | None) -> str:
        if entry is None:
            return "-"
        cell, anchor = entry.cell, f"cell-{len(details)}"
        details.append(cell_details(cell, label, anchor))
        tag = "b" if entry.best else "u" if entry.close else ""
        number = f"<{tag}>{entry.number(' ± ')}</{tag}>" if tag else entry.number(" ± ")
        reason = cell.runs[0].leakage_reason or cell.runs[0].note
        return f'<a href="#{anchor}" title="{html(reason)}">{number}</a> {entry.mark}'

    headers = ["Method", *(f"{html(column.dataset)}<br>{html(column.task)}" for column in table.columns)]
    groups = {
        html(name): [
            [html(row.label), *(show(row.label, entry) for entry in row.entries), *table.rank_of(row)] for row in rows
        ]
        for name, rows in table.groups.items()
    }
    notes = [*table.notes, "Click a heading to sort, and a score for its leakage reason and provenance."]
    sections = {"Plots": _plot(table), "Cells": "\n".join(details)}
    return frames.html(headers + (["Average<br>rank"] if table.has_ranks else []), groups, notes, sections)


def cell_details(cell: Cell, label: str, anchor: str) -> str:
    summary = f"{label} on {cell.test.dataset}, {cell.test.task}: {cell.runs[0].leakage or 'not applicable'}"
    runs = "".join(f"<h4>Seed {run.seed}</h4>{_facts(run.provenance)}" for run in cell.runs if run.provenance)
    return f'<details id="{anchor}"><summary>{html(summary)}</summary>{_facts(cell.row())}{runs}</details>'


def _facts(facts: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else json.dumps(round(value, 4) if isinstance(value, float) else value, ensure_ascii=False)
        )

    filled: Sequence[tuple[str, Any]] = [(key, value) for key, value in facts.items() if value not in (None, "", [])]
    return "<dl>" + "".join(f"<dt>{html(key)}</dt><dd>{html(show(value))}</dd>" for key, value in filled) + "</dl>"


def _plot(table: Table) -> str:
    """An image, not inline SVG, so that nothing in it is ever read as markup."""
    from fsbench.report.charts import accuracy_chart

    cells = [entry.cell for rows in table.groups.values() for row in rows for entry in row.entries if entry]
    if not any(cell.applicable for cell in cells):
        return ""
    drawn = io.BytesIO()
    accuracy_chart(cells, table.scope).savefig(drawn, format="svg", bbox_inches="tight", metadata={"Date": None})
    source = base64.b64encode(drawn.getvalue()).decode()
    return f'<img alt="Accuracy on each dataset, with 95% intervals" src="data:image/svg+xml;base64,{source}">'
