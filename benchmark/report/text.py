"""A sheet as text that fits the terminal, or as Markdown."""

import re
import shutil
from collections.abc import Sequence
from itertools import zip_longest

import wcwidth
from tabulate import tabulate

from fsbench.report.escaping import markdown, one_line
from fsbench.report.marks import SIGNS
from fsbench.report.sheet import BEST, CLOSE, Field, Heading, Sheet, fitted

_GAP = "  "
_NARROWEST_PAGE = 30
# Before a table is split, names are wrapped down to the first width, and prose that exceeds the second to the third.
_NARROWEST_NAMES, _LONGEST_PHRASE, _NARROWEST_PROSE = 32, 24, 14


def page_width() -> int:
    return max(shutil.get_terminal_size().columns, _NARROWEST_PAGE)


def fill(text: str, margin: str = "", hanging: str = "  ") -> str:
    return "\n".join(margin + line for line in _wrap(text, page_width() - len(margin), hanging))


def as_text(sheet: Sheet, notes: Sequence[str], caption: str | None = None, indent: str = "") -> str:
    limit = page_width() - len(indent) + len(_GAP)
    natural, least = zip(*(_widths(sheet, column) for column in range(len(sheet.headings))), strict=True)
    widths = [max(int(width), len(_GAP) + 2) for width in fitted(natural, least, sheet.keys, limit)]
    blocks = [
        "\n".join(indent + line for line in _block(sheet, columns, [widths[column] - len(_GAP) for column in columns]))
        for columns in sheet.blocks(widths, limit)
    ]
    return "\n\n".join(filter(None, [caption and fill(caption, hanging=""), *blocks, "\n".join(map(fill, notes))]))


def as_markdown(sheet: Sheet, notes: Sequence[str], caption: str | None = None) -> str:
    def show(field: Field) -> str:
        text = f"**{markdown(field.text)}**" if field.emphasis == BEST else markdown(field.text)
        return " ".join(filter(None, [text, field.marks, markdown(SIGNS[CLOSE]) if field.emphasis == CLOSE else ""]))

    rows = []
    for name, lines in sheet.groups(range(len(sheet.headings))):
        rows += [[f"**{markdown(name)}**", *[""] * (len(sheet.headings) - 1)]] if name else []
        rows += [list(map(show, fields)) for fields in lines]
    grid = tabulate(rows, [markdown(str(one)) for one in sheet.headings], tablefmt="github", disable_numparse=True)
    parts = [caption and f"**{markdown(caption.strip())}**", grid, "\n".join(f"- {markdown(note)}" for note in notes)]
    return "\n\n".join(filter(None, parts))


def _shown(field: Field) -> str:
    return one_line(field.text) + field.marks + SIGNS[field.emphasis]


def _widths(sheet: Sheet, column: int) -> tuple[int, int]:
    """Its natural width, and the least that is still easy to read. Both include the gap."""
    heading, fields = sheet.headings[column], [line.fields[column] for line in sheet.lines]
    texts = [one_line(heading.dataset), one_line(heading.name), *map(_shown, fields)]
    words = [min(wcwidth.width(word), _NARROWEST_NAMES) for text in texts for word in text.split()]
    longest = max((wcwidth.width(_shown(field)) for field in fields), default=0)
    is_prose = column >= sheet.keys and longest > _LONGEST_PHRASE and not any(field.is_number for field in fields)
    least = max([*words, _NARROWEST_PROSE if is_prose else min(longest, _NARROWEST_NAMES)])
    return max(map(wcwidth.width, texts)) + len(_GAP), least + len(_GAP)


def _block(sheet: Sheet, columns: Sequence[int], widths: Sequence[int]) -> list[str]:
    def joined(cells: Sequence[Sequence[str]]) -> list[str]:
        return [_GAP.join(map(wcwidth.ljust, parts, widths)).rstrip() for parts in zip_longest(*cells, fillvalue="")]

    headings = [_heading(sheet.headings[column], width) for column, width in zip(columns, widths, strict=True)]
    lines = joined([[""] * (max(map(len, headings)) - len(heading)) + heading for heading in headings])
    lines.append(_GAP.join("-" * width for width in widths))
    start = len(lines)
    for name, rows in sheet.groups(columns):
        lines += [*([""] if len(lines) > start else []), fill(name)] if name else []
        for fields in rows:
            lines += joined([_wrap(_shown(field), width) for field, width in zip(fields, widths, strict=True)]) or [""]
    return lines


def _heading(heading: Heading, width: int) -> list[str]:
    return [line for part in (heading.dataset, heading.name) if part for line in _wrap(part, width, "")]


def _wrap(text: str, width: int, hanging: str = "  ") -> list[str]:
    """At spaces, so that a path can be copied. One that no line holds breaks after a slash, or else anywhere.

    A `command` is never broken, since a terminal's own wrapping keeps it one line when it is copied.
    """
    text, hanging = one_line(text), hanging if width > 8 else ""
    if wcwidth.width(text) <= width:
        return [text]
    lines: list[str] = []
    for word in re.findall(r"`[^`]+`[^ ]*|(?:[°†‡§?*~] )?[^ ]+", text):  # a mark stays with its meaning
        is_whole = word.startswith("`") or wcwidth.width(word) <= width
        for place, part in enumerate([word] if is_whole else re.findall(r"[^/]+/*|/+", word)):
            if lines and wcwidth.width(longer := lines[-1] + (part if place else f" {part}")) <= width:
                lines[-1] = longer
            elif is_whole or wcwidth.width(part) <= width:
                lines.append(hanging + part if lines and wcwidth.width(hanging + part) <= width else part)
            else:
                lines += wcwidth.wrap(part, width, initial_indent=hanging if lines else "", subsequent_indent=hanging)
    return lines
