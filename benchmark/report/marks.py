"""The marks beside scores, and their legend."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fsbench.report.sheet import BEST, CLOSE, Field, Line
from fsbench.stats.cells import Cell

LEAKAGE_MARKS = {"leaked": "†", "overlap": "‡", "unknown": "?", "clean": "", "": ""}
IN_DOMAIN, STAND_IN = "°", "§"
MEANINGS = {
    IN_DOMAIN: "Trained on this dataset.",
    "†": "Leaked: it saw tested classes or images in training.",
    "‡": "Overlap: it saw related classes, or a few tested images.",
    "?": "Leakage unknown.",
    STAND_IN: "The paper's recipe, with a stand-in for its backbone or its data.",
}
SIGNS = {BEST: "*", CLOSE: "~", "": ""}
STANDINGS = {BEST: "Best.", CLOSE: "Not significantly worse."}
_LOOKS = {"text": SIGNS, "markdown": {BEST: "Bold:", CLOSE: "~"}}
_IN_PRINT = {BEST: "Bold:", CLOSE: "Underlined:"}


def leakage_mark(cell: Cell) -> str:
    return LEAKAGE_MARKS[cell.runs[0].leakage]


def marks_of(cells: Sequence[Cell]) -> str:
    return IN_DOMAIN * any(cell.in_domain for cell in cells) + "".join(dict.fromkeys(map(leakage_mark, cells)))


def legend_of(marks: Collection[str]) -> list[str]:
    return [f"{mark} {meaning}" for mark, meaning in MEANINGS.items() if mark in marks]


def explained(lines: Sequence[Line], format_name: str, is_bare: bool = False) -> tuple[list[Line], list[str]]:
    """The lines less any mark that every score has, and sentences for all that they show or had.

    Where the user wants the table `is_bare`, bold needs no words.
    """
    scores = [one for line in lines for one in line.fields if any(cell.applicable for cell in one.cells)]
    shared = [mark for mark in MEANINGS if scores and all(mark in one.marks for one in scores)]

    def plain(field: Field) -> Field:
        return replace(field, marks=field.marks.translate(dict.fromkeys(map(ord, shared)))) if field.cells else field

    looks, shown = _LOOKS.get(format_name, _IN_PRINT), {one.emphasis for one in scores}
    shown -= {BEST} if is_bare and looks is not SIGNS else set()
    standings = [
        f"{looks[key]} {text.lower() if looks[key].endswith(':') else text}"
        for key, text in STANDINGS.items()
        if key in shown
    ]
    whole = [f"Every score: {MEANINGS[mark][0].lower()}{MEANINGS[mark][1:].replace(':', ', since')}" for mark in shared]
    legend = [*standings, *legend_of({mark for one in scores for mark in one.marks} - {*shared}), *whole]
    return [replace(line, fields=list(map(plain, line.fields))) for line in lines] if shared else list(lines), legend
