"""A table for people, in no format yet. Its text is plain, and each writer escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from fsbench.report.style import ALL, FEW
from fsbench.stats.cells import Cell

BEST, CLOSE = "best", "close"


@dataclass(frozen=True)
class Field:
    text: str
    marks: str = ""  # such as † for a leak
    emphasis: str = ""  # BEST or CLOSE
    is_number: bool = False  # so it is never broken over lines
    cell: Cell | None = None  # behind a score


EMPTY = Field("-")


@dataclass(frozen=True)
class Heading:
    name: str
    dataset: str = ""  # it stands above the name, and spans its columns

    def __str__(self) -> str:
        return f"{self.dataset} {self.name}".strip()


@dataclass(frozen=True)
class Line:
    fields: Sequence[Field]
    group: str = ""
    method: str = ""  # for the page's filter


@dataclass(frozen=True)
class Notes:
    """`few` sums up `every`. `advice` is for the author, and does not belong in a paper."""

    few: Sequence[str] = ()
    every: Sequence[str] = ()
    advice: Sequence[str] = ()

    @classmethod
    def of(cls, notes: Sequence[str]) -> Self:
        return cls(notes, notes)

    def __add__(self, other: Self) -> Self:
        return type(self)([*self.few, *other.few], [*self.every, *other.every], [*self.advice, *other.advice])

    def shown(self, amount: str) -> Sequence[str]:
        return {FEW: self.few, ALL: self.every}.get(amount, ())


@dataclass(frozen=True)
class Sheet:
    headings: Sequence[Heading]
    lines: Sequence[Line]
    notes: Notes = Notes()
    keys: int = 1  # the columns that name a line, which each block repeats
    title: str = "fsbench results"
    plots: Mapping[str, bytes] = field(default_factory=dict)  # SVG for the page, by description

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
        has_scores = any(one.cell for line in self.lines for one in line.fields) and self.keys == 1
        lines = [
            line
            for line in self.lines
            if not has_scores or any(line.fields[column] != EMPTY for column in columns[self.keys :])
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
