"""A table for people, in no format yet. Its text is plain, and each writer escapes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any, Self

from fsbench.report.style import ALL, FEW, Style
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import Verdict
from fsbench.stats.intervals import IMAGES

BEST, CLOSE = "best", "close"
CONTROL_ROW, MEASURED, PUBLISHED = "control", "measured", "published"
ROW = "\ue000"  # in a note for the page: the names of the rows that it is true of


@dataclass(frozen=True)
class Field:
    text: str
    marks: str = ""  # such as † for a leak
    emphasis: str = ""  # BEST or CLOSE
    is_number: bool = False  # so it is never broken over lines
    cells: tuple[Cell, ...] = ()  # behind a score; a mean has several
    # The rest are for the page.
    value: float | None = None
    spread: float | None = None
    meaning: str = ""  # of a text such as "gap"
    notes: tuple[str, ...] = ()  # beside those of its cells


EMPTY = Field("-", meaning="Not run: no stored result has this model on these episodes.")


@dataclass(frozen=True)
class Heading:
    name: str
    dataset: str = ""  # it stands above the name, and spans its columns
    lowest_first: bool = False  # when the page sorts by it

    def __str__(self) -> str:
        return f"{self.dataset} {self.name}".strip()


@dataclass(frozen=True)
class Line:
    fields: Sequence[Field]
    group: str = ""
    model: str = ""  # by which the page chooses lines
    kind: str = ""  # CONTROL_ROW, MEASURED or PUBLISHED


@dataclass(frozen=True)
class Notes:
    opening: Sequence[str] = ()  # what the numbers are; these run on as one line
    few: Sequence[str] = ()  # what a reader must know of the rest
    general: Sequence[str] = ()  # under `--notes all`, these
    details: Sequence[str] = ()  # and these, which name rows, take the place of `few`
    legend: Sequence[str] = ()  # one line, whatever the user asks
    variants: Sequence[str] = ()  # what the letters in rows' labels stand for; also always shown
    advice: Sequence[str] = ()  # for the author, and not for a paper

    @classmethod
    def of(cls, notes: Sequence[str]) -> Self:
        return cls(few=notes, general=notes)

    def __add__(self, other: Self) -> Self:
        return type(self)(*([*getattr(self, one.name), *getattr(other, one.name)] for one in fields(self)))

    def shown(self, amount: str) -> list[str]:
        opening, legend = " ".join(self.opening), " ".join(self.legend)
        notes = {FEW: [opening, *self.few], ALL: [opening, *self.general, *self.details]}.get(amount, [])
        return list(filter(None, [*notes, *self.variants, legend]))


@dataclass(frozen=True)
class Sheet:
    headings: Sequence[Heading]
    lines: Sequence[Line]
    notes: Notes = Notes()
    keys: int = 1  # the columns that name a line, which each block repeats
    title: str = "fsbench results"
    # The rest are for the page.
    explain: Callable[[Cell], Sequence[str]] = lambda cell: ()  # its notes, in which ROW stands for its row
    scope: str = IMAGES
    has_chart: bool = False

    def blocks(self, widths: Sequence[float], limit: float) -> list[list[int]]:
        """The columns of each block that fits `limit`. A dataset's columns stay together if a block can hold them."""
        keys, blocks = list(range(self.keys)), list[list[int]]([[]])
        room = limit - sum(widths[: self.keys])
        others = range(self.keys, len(self.headings))
        for _, span in groupby(others, lambda column: self.headings[column].dataset or column):
            columns = list(span)
            is_small = sum(widths[column] for column in columns) <= room
            for unit in [columns] if is_small else [[column] for column in columns]:
                if blocks[-1] and sum(widths[column] for column in blocks[-1] + unit) > room:
                    blocks.append([])
                blocks[-1] += unit
        return [keys + block for block in blocks]

    def groups(self, columns: Sequence[int]) -> list[tuple[str, list[list[Field]]]]:
        """The lines of one block. A model that has no score in it is left out."""
        lines = [
            line
            for line in self.lines
            if not line.model
            or line.kind in (MEASURED, PUBLISHED)
            or any(line.fields[column] != EMPTY for column in columns[self.keys :])
        ]
        return [
            (name, [[line.fields[column] for column in columns] for line in members])
            for name, members in groupby(lines, lambda line: line.group)
        ]


def fitted(natural: Sequence[float], least: Sequence[float], keys: int, limit: float) -> list[float]:
    """Widths for columns whose text may wrap down to `least`: all in `limit` if they can be, and else for blocks."""
    if sum(least) <= limit:
        return _narrowed(natural, least, limit)
    beside = max(least[keys:], default=0)
    share = min(max(0.4 * limit, sum(least[:keys])), max(limit - beside, limit / 2))
    named = _narrowed(natural[:keys], least[:keys] if sum(least[:keys]) <= share else [0] * keys, share)
    return named + [min(width, limit - sum(named)) for width in natural[keys:]]


def _narrowed(natural: Sequence[float], least: Sequence[float], limit: float) -> list[float]:
    """The widest give way first."""
    for cap in range(int(min(max(natural), limit)) + 1, -1, -1):
        widths = [min(width, max(cap, floor)) for width, floor in zip(natural, least, strict=True)]
        if sum(widths) <= limit:
            break
    return widths


def field_of(key: str, value: Any) -> Field:
    if isinstance(value, bool):
        return Field("yes" if value else "no")
    if not isinstance(value, int | float):
        return Field("-" if value is None else str(value))
    if key == "p":
        return Field("<0.0001" if value < 0.0001 else f"{value:.4f}", is_number=True, value=value)
    return Field(f"{value:,}" if isinstance(value, int) else f"{value:.2f}", is_number=True, value=value)


def verdict_fields(verdict: Verdict, style: Style) -> list[Field]:
    difference = Field(style.number(verdict.mean, verdict.half_width, "+"), is_number=True, value=verdict.mean)
    return [difference, field_of("p", verdict.p_value), Field(str(verdict))]
