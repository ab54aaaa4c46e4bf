"""Laying cells out with models down, and datasets and shots across."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from statistics import fmean

from fsbench.config import EpisodeConfig
from fsbench.core.names import group_by
from fsbench.report.labels import DisplayNames, distinguish, model_key, test_facts, with_details
from fsbench.report.notes import IN_DOMAIN_MARK, deviation, leakage_mark, notes_for, scope_words, untestable_notes
from fsbench.report.sheet import BEST, CLOSE, EMPTY, Field, Heading, Line, Notes, Sheet
from fsbench.report.style import Style
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import paired_difference, scope_for
from fsbench.stats.intervals import EPISODES, significant, tied_ranks

_MARKS = {"text": ("*", "~"), "markdown": ("Bold", "~")}
_RANK_NOTE = (
    "The average rank is Meta-Dataset's, over the rows that fill every column: scores within their joint interval "
    "over episodes of the best remaining one share a rank. Leaked and transductive cells, and those that read "
    "class names, rank behind all others."
)


@dataclass(frozen=True)
class Layout:
    ranks: bool = False
    over: str | None = None  # papers print the interval over episodes, so it stays unless the user chooses a scope
    datasets: Sequence[str] = ()  # their order, if it is not that of the cells


def score_text(cell: Cell, scope: str, std: bool = False) -> str:
    if not cell.applicable:
        return "n/a"
    spread = deviation(cell) if std else cell.interval(scope)
    return f"{cell.accuracy:.2f}" + ("" if spread is None else f" ± {spread:.2f}")


def lay_out(cells: Sequence[Cell], layout: Layout, style: Style, format_name: str = "text") -> Sheet:
    """Cells share a column only if they share their episodes, and a row only if they share their model."""
    names, over = DisplayNames.of(cells, style), layout.over
    label_of = dict(zip(map(id, cells), names.labels, strict=True))
    columns, rows = _columns(cells, layout.datasets, names), _rows(cells)
    grid = [list(map({_column_key(cell): cell for cell in row}.get, columns)) for row in rows]
    searches = [rivals for column in zip(*grid, strict=True) if (rivals := _rivals(column))]
    scope = scope_for([cell for rivals in searches if len(rivals) > 1 for cell in rivals], over)
    tested = [(rivals, _close(rivals, scope)) for rivals in searches if len(rivals) > 1]
    standings = {id(cell): CLOSE for _, close in tested for cell in close or ()}
    standings |= {id(cell): BEST for rivals in searches for cell in rivals if _ties(cell, rivals[0])}
    ranks = _average_ranks(grid) if layout.ranks or all(cell.test.ways is None for cell in cells) else {}

    def score(cell: Cell) -> Field:
        marks = (IN_DOMAIN_MARK if cell.in_domain and cell.applicable else "") + leakage_mark(cell)
        return Field(score_text(cell, over or EPISODES, style.std), marks, standings.get(id(cell), ""), True, cell)

    lines = []
    for place, row in enumerate(rows):
        fields = [Field(label_of[id(row[0])]), *(score(cell) if cell else EMPTY for cell in grid[place])]
        fields += [Field(f"{ranks[place]:.2f}", is_number=True) if place in ranks else EMPTY] if ranks else []
        lines.append(Line(fields, method=row[0].model.title))
    headings = [Heading("Method"), *columns.values(), *([Heading("Average rank")] if ranks else [])]

    labelled = [(label_of[id(cell)], cell) for row in rows for cell in row]
    untestable = untestable_notes([rivals for rivals, close in tested if close is None], "Gaps to the best")
    own = _standing_notes(cells, scope, format_name) + Notes.of(
        untestable + ([_RANK_NOTE] if ranks else []) + names.notes
    )
    if any(len(cell.runs) == 2 and cell.std for rivals, _ in tested for cell in rivals) and CLOSE in standings.values():
        own += Notes.of(["With only two seeds, even a large gap may not be significant."])
    unranked = ["No ranks: fewer than two rows fill every column."] if layout.ranks and not ranks else []
    notes = notes_for(labelled, None if style.std else over or EPISODES, own, names) + Notes(advice=unranked)
    return Sheet(headings, lines, notes, title="Few-shot accuracy")


def _standing_notes(cells: Sequence[Cell], scope: str, format_name: str) -> Notes:
    best, close = _MARKS.get(format_name, ("Bold", "Underlined"))
    short = f"{best}: the column's best. {close}: not significantly worse, over "
    long = (
        f"{short}{scope_words(scope)}: paired, at 5%, with Holm's correction. Leaked and transductive cells, and "
        "those that read class names, compete only where there are no others."
    )
    few = f"{short}{scope}."
    if len(set(map(_advantages, cells))) > 1:
        few += " A leaked or transductive cell gets neither, unless its whole column is so."
    return Notes([few], [long])


def _advantages(cell: Cell) -> tuple[bool, ...]:
    return cell.runs[0].leakage == "leaked", cell.model.reads_class_names, cell.model.transductive


def _rivals(column: Sequence[Cell | None]) -> list[Cell]:
    """The cells with the fewest unfair advantages, the best first."""
    scored = [cell for cell in column if cell and cell.applicable]
    fewest = min(map(_advantages, scored), default=None)
    return sorted((cell for cell in scored if _advantages(cell) == fewest), key=lambda cell: -cell.accuracy)


def _close(rivals: Sequence[Cell], scope: str) -> list[Cell] | None:
    """Those not significantly worse than the first, or None if that cannot be tested.

    It stops at one that is worse, so a lower, noisier score has no mark.
    """
    best, *others = rivals
    differences = [paired_difference(best, cell, scope) for cell in others]
    if not all(found.parts for found in differences):
        return None
    worse = list(compress(others, significant(differences)))
    return list(takewhile(lambda cell: not (worse and _ties(cell, worse[0])), others))


def _ties(cell: Cell, other: Cell) -> bool:
    return abs(cell.accuracy - other.accuracy) < 1e-9  # but for the order of summing


def _average_ranks(grid: list[list[Cell | None]]) -> dict[int, float]:
    """By row number, for the rows that have a score in every column, if there are several."""
    scored = [[cell for cell in row if cell and cell.applicable] for row in grid]
    complete = {place: row for place, row in enumerate(scored) if len(row) == len(grid[0])}
    if len(complete) < 2:
        return {}
    ranks = map(_ranks, zip(*complete.values(), strict=True))
    return dict(zip(complete, map(fmean, zip(*ranks, strict=True)), strict=True))


def _ranks(column: Sequence[Cell]) -> list[float]:
    """As for the best, a cell competes only with those that have the same advantages."""
    ranks: dict[int, float] = {}
    for _, cells in sorted(group_by(column, _advantages).items()):
        among = tied_ranks([cell.accuracy for cell in cells], [cell.ci95 or 0 for cell in cells])
        ranks |= {id(cell): len(ranks) + rank for cell, rank in zip(cells, among, strict=True)}
    return [ranks[id(cell)] for cell in column]


def _column_key(cell: Cell) -> tuple[str, ...]:
    test = cell.test
    return test.dataset, test.dataset_digest, test.sampler, test.fingerprint, test.unscored_digest


def _columns(cells: Sequence[Cell], order: Sequence[str], names: DisplayNames) -> dict[tuple[str, ...], Heading]:
    tests = {_column_key(cell): cell.test for cell in cells}
    columns = {}
    for dataset in dict.fromkeys([*order, *(test.dataset for test in tests.values())]):
        own = {key: test for key, test in tests.items() if test.dataset == dataset}
        keys = sorted(own, key=lambda key: _column_order(own[key]))
        for shape in dict.fromkeys((own[key].split, own[key].task) for key in keys):
            alike = [key for key in keys if (own[key].split, own[key].task) == shape]
            for key, details in zip(alike, distinguish([test_facts(own[key]) for key in alike]), strict=True):
                columns[key] = Heading(with_details(own[key].task, details), names.split_of(own[key]))
    return columns


def _column_order(test: EpisodeConfig) -> tuple[object, ...]:
    return test.split, test.has_unequal_queries, test.ways or 0, test.shots or 0


def _rows(cells: Sequence[Cell]) -> list[list[Cell]]:
    """One model gets a second row only for a column that it fills twice, as under two leakage verdicts."""
    candidates: dict[object, list[list[Cell]]] = {}
    for cell in cells:
        rows = candidates.setdefault(model_key(cell), [])
        row = next((row for row in rows if _column_key(cell) not in map(_column_key, row)), None)
        if row is None:
            rows.append([cell])
        else:
            row.append(cell)
    return [row for rows in candidates.values() for row in rows]
