"""A sheet as LaTeX floats, in type of a fixed size. They need only booktabs."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from fsbench.report.escaping import latex, one_line, warn_of_missing_letters
from fsbench.report.sheet import BEST, CLOSE, EMPTY, Field, Sheet, fitted
from fsbench.report.style import FULL_WIDTH, Style

_POINTS_AN_INCH = 72.27
_PADDING = 7  # points between columns
_UNWRAPPED = 120  # points: a column of words is wrapped to no less than this before the table is split
_LINES_IN_A_FLOAT, _LINES_IN_A_PARAGRAPH = 53, 20
_FLOATS_IN_WAITING = 12  # LaTeX holds back only so many
_TYPE = rf"\fontsize{{8}}{{9.5}}\selectfont\setlength{{\tabcolsep}}{{{_PADDING / 2}pt}}"
# In points, of 8-point Computer Modern, which is wider than Times. Other capitals take 6.7, and other signs 8.
_WIDTHS = {**dict.fromkeys("abcdeghknopquvxyz0123456789/*?°†‡", 4.6), **dict.fromkeys("0123456789°†‡§?/", 4.25)}
_WIDTHS |= {**dict.fromkeys(" -filj.,:;'!", 2.85), **dict.fromkeys("rst()I[]", 3.4), **dict.fromkeys("mw±=+", 7.0)}
_BOLD = 1.16

Piece = tuple[str, int]  # its source, and the lines that it takes on the page


def as_latex(sheet: Sheet, notes: Sequence[str], advice: Sequence[str], style: Style) -> str:
    limit = (style.width or FULL_WIDTH) * _POINTS_AN_INCH
    natural, least = zip(*(_widths(sheet, column) for column in range(len(sheet.headings))), strict=True)
    widths = fitted(natural, least, sheet.keys, limit)
    pieces = [piece for columns in sheet.blocks(widths, limit) for piece in _tabulars(sheet, columns, widths)]
    floats: list[list[Piece]] = [[]]
    for piece in [*pieces, *_paragraphs(notes, limit)]:
        if floats[-1] and _lines([*floats[-1], piece]) > _LINES_IN_A_FLOAT:
            floats.append([])
        floats[-1].append(piece)
    are_notes_alone = len(floats) > 1 and floats[-1][0] not in pieces and len(floats[-2]) > 1
    if are_notes_alone and _lines([floats[-2][-1], *floats[-1]]) <= _LINES_IN_A_FLOAT:
        floats[-1].insert(0, floats[-2].pop())
    environment = "table*" if limit > 4 * _POINTS_AN_INCH else "table"  # a narrow one is for one column
    source = [rf"% Needs \usepackage{{booktabs}}, and {limit / _POINTS_AN_INCH:g} inches of width."]
    source += [f"% {one_line(line)}" for line in advice]
    for number, content in enumerate(floats):
        source += [r"\clearpage"] if number and number % _FLOATS_IN_WAITING == 0 else []
        source += [rf"\begin{{{environment}}}[tp]", *_caption(sheet, style, number), rf"\centering{_TYPE}"]
        source += [*(text for text, _ in content), rf"\end{{{environment}}}"]
    warn_of_missing_letters("".join(line for line in source if not line.startswith("%")))
    return "\n".join(source)


def _lines(pieces: Sequence[Piece]) -> int:
    return sum(lines for _, lines in pieces)


def _paragraphs(notes: Sequence[str], limit: float) -> Iterator[Piece]:
    """The notes run on, and a float may end between two paragraphs of them."""
    ends = accumulate(_width(note) / limit for note in notes)
    for _, members in groupby(zip(notes, ends, strict=True), lambda pair: pair[1] // _LINES_IN_A_PARAGRAPH):
        texts = [note for note, _ in members]
        source = "\n".join([r"{\raggedright", *map(latex, texts), r"\par}"])
        yield source, math.ceil(_width(" ".join(texts)) / limit)


def _caption(sheet: Sheet, style: Style, number: int) -> list[str]:
    """A label refers to its caption's number, so it brings a caption."""
    if not (style.caption or style.latex_caption or style.label):
        return []
    if number:
        return [r"\addtocounter{table}{-1}\caption[]{Continued.}\smallskip"]
    label = rf"\label{{{style.label}}}" if style.label else ""
    return [rf"\caption{{{style.latex_caption or latex(style.caption or sheet.title)}}}{label}\smallskip"]


def _width(text: str) -> float:
    return sum(_WIDTHS.get(one, 6.7 if one.isupper() and one not in "MW" else 8.5) for one in text)


def _field_width(field: Field) -> float:
    return _width(field.text) * (_BOLD if field.emphasis == BEST else 1)


def _marks_width(sheet: Sheet, column: int) -> int:
    """Marks hang to the right of their column, so that its numbers stay in line."""
    return math.ceil(max(_width(line.fields[column].marks) for line in sheet.lines))


def _widths(sheet: Sheet, column: int) -> tuple[float, float]:
    """Its natural width, and the least that is still easy to read. Both include the padding."""
    heading, fields = sheet.headings[column], [line.fields[column] for line in sheet.lines]
    above = _width(heading.dataset) / sum(other.dataset == heading.dataset for other in sheet.headings)
    words = [_width(word) for text in (heading.name, *(field.text for field in fields)) for word in text.split()]
    whole = list(map(_field_width, fields))
    least = min(max(above, *words, *whole), _UNWRAPPED)
    beside = _PADDING + _marks_width(sheet, column)
    return max(above, _width(heading.name), *whole) + beside, least + beside


def _boxed(text: str, width: float, alignment: str = r"\raggedright", anchor: str = "t") -> Piece:
    """Wrapped, if it is wider than its column."""
    room = width - _PADDING
    if _width(text) <= room + 0.01:
        return latex(text), 1
    box = rf"\parbox[{anchor}]{{{room:.0f}pt}}{{{alignment}\strut {latex(text)}\strut}}"
    return box, math.ceil(1.15 * _width(text) / room)


def _cell(field: Field, width: float) -> Piece:
    text, lines = (latex(re.sub("^-", "−", field.text)), 1) if field.is_number else _boxed(field.text, width)
    styled = {BEST: rf"\textbf{{{text}}}", CLOSE: rf"\underline{{\smash{{{text}}}}}"}  # smashed, to clear the next row
    return styled.get(field.emphasis, text) + (field.marks and rf"\rlap{{{latex(field.marks)}}}"), lines


def _row(cells: Sequence[Piece]) -> Piece:
    return " & ".join(text for text, _ in cells) + r" \\", max(lines for _, lines in cells)


def _head(sheet: Sheet, columns: Sequence[int], widths: Sequence[float]) -> list[Piece]:
    above, rules, start = [], "", 1
    for dataset, members in groupby(columns, lambda column: sheet.headings[column].dataset):
        span = list(members)
        text, lines = _boxed(dataset, sum(widths[column] for column in span), r"\centering", "b")
        above.append((rf"\multicolumn{{{len(span)}}}{{c}}{{{text}}}", lines))
        rules += rf"\cmidrule(lr){{{start}-{start + len(span) - 1}}}" if dataset else ""
        start += len(span)
    names = _row(
        [
            _boxed(sheet.headings[column].name, widths[column] - _marks_width(sheet, column), r"\centering", "b")
            for column in columns
        ]
    )
    return [(r"\toprule", 1), *([_row(above), (rules, 0)] if rules else []), names]


def _tabulars(sheet: Sheet, columns: Sequence[int], widths: Sequence[float]) -> Iterator[Piece]:
    """One block, in as many parts as its lines need."""
    has_words = [
        any(line.fields[one] != EMPTY and not line.fields[one].is_number for line in sheet.lines) for one in columns
    ]
    hanging = [_marks_width(sheet, column) for column in columns]
    alignments = "".join(
        "l" if words else rf"c@{{\hspace{{{room + _PADDING}pt}}}}" if room else "c"
        for words, room in zip(has_words, hanging, strict=True)
    )
    alignments += "" if hanging[-1] else "@{}"
    head, span = _head(sheet, columns, widths), sum(widths[column] for column in columns)
    parts: list[list[Piece]] = [[]]
    for name, rows in sheet.groups(columns):
        title, lines = _boxed(name, span)
        opening = [
            (r"\midrule", 0),
            *([(rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{\itshape {title}}} \\", lines)] if name else []),
        ]
        body = [
            _row([_cell(field, widths[column]) for field, column in zip(fields, columns, strict=True)])
            for fields in rows
        ]
        for place, row in enumerate(body):
            if parts[-1] and _lines([*head, *parts[-1], *([row] if place else opening + body)]) > _LINES_IN_A_FLOAT - 2:
                parts.append([])
            parts[-1] += [row] if place and parts[-1] else [*opening, row]
    for body in parts:
        source = [rf"\begin{{tabular}}{{@{{}}{alignments}}}", *(text for text, _ in head + body), r"\bottomrule"]
        yield "\n".join([*source, r"\end{tabular}\par\medskip"]), 2 + _lines(head + body)
