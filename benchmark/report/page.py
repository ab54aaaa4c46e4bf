"""A sheet as one HTML page that loads nothing. Jinja2 escapes all that goes into it."""

import base64
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from fsbench.report.escaping import one_line
from fsbench.report.sheet import Sheet


def as_html(sheet: Sheet, notes: Sequence[str], advice: Sequence[str], caption: str | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["facts"] = _facts
    return environment.get_template("page.html").render(
        title=caption or sheet.title,
        sheet=sheet,
        groups=[(name, list(lines)) for name, lines in groupby(enumerate(sheet.lines), lambda pair: pair[1].group)],
        filters={
            "dataset": [*dict.fromkeys(heading.dataset for heading in sheet.headings if heading.dataset)],
            "method": [*dict.fromkeys(line.method for line in sheet.lines if line.method)],
        },
        notes=notes,
        advice=advice,
        # Images, not inline SVG, so that nothing in them is ever read as markup.
        plots={description: base64.b64encode(drawn).decode() for description, drawn in sheet.plots.items()},
    )


def _facts(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    def show(value: Any) -> str:
        rounded = round(value, 4) if isinstance(value, float) else value
        return one_line(value) if isinstance(value, str) else json.dumps(rounded, ensure_ascii=False)

    return [(key, show(value)) for key, value in facts.items() if value not in (None, "", [])]
