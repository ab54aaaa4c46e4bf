"""Laying cells out with models down, and datasets and shots across."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from statistics import fmean

from fsbench.config import EpisodeConfig
from fsbench.core.names import group_by
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.methods.api.registry import CONTROL
from fsbench.report.labels import DisplayNames, distinguish, model_key, test_facts, with_details
from fsbench.report.marks import explained, marks_of
from fsbench.report.notes import details, notes_for, untestable_notes
from fsbench.report.sheet import BEST, CLOSE, CONTROL_ROW, EMPTY, ROW, Field, Heading, Line, Notes, Sheet, field_of
from fsbench.report.style import NONE, Style
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import scope_for
from fsbench.stats.intervals import IMAGES, significant, tied_ranks
from fsbench.stats.means import Mean, averaged_columns, mean_of

_RANK_NOTE = (
    "The average rank is Meta-Dataset's, over the rows that fill every column: scores within their joint interval "
    "of the best remaining one share a rank. Leaked and transductive cells rank behind all others."
)
MEAN = "Mean"
_MEAN_NOTE = f"{MEAN}: over the columns, without weights. Its interval and marks hold for these datasets only."
_STANDING_NOTE = "Each score is tested against its column's best, over {}: paired, at 5%, with Holm's correction."
_NOT_APPLICABLE = "The method cannot take these episodes."


@dataclass(frozen=True)
class Layout:
    ranks: bool = False
    over: str | None = None  # the scope of the intervals, the marks and the ranks, if the user has chosen one
    datasets: Sequence[str] = ()  # their order, if it is not that of the cells


def score_field(places: Sequence[Cell | None], scope: str, style: Style) -> Field:
    """Of one cell, or of a mean, which has all the marks of the cells behind it."""
    cells, mean = tuple(filter(None, places)), mean_of(places)
    if len(cells) < len(places):
        return EMPTY
    if mean is None:
        return Field("n/a", is_number=True, cells=cells, meaning=_NOT_APPLICABLE)
    spread = mean.std if style.std else mean.interval(scope)
    return Field(style.number(mean.accuracy, spread), marks_of(cells), "", True, cells, mean.accuracy, spread)


def lay_out(cells: Sequence[Cell], layout: Layout, style: Style, format_name: str = "text") -> Sheet:
    """Cells share a column only if they share their episodes, and a row only if they share their model."""
    names, scope = DisplayNames.of(cells, style), layout.over or IMAGES
    label_of = dict(zip(map(id, cells), names.labels, strict=True))
    columns, rows = _columns(cells, layout.datasets, names), _rows(cells)
    grid = [list(map({_column_key(cell): cell for cell in row}.get, columns)) for row in rows]
    averaged = averaged_columns([next(filter(None, column)) for column in zip(*grid, strict=True)], style.mean)
    averaged = {task: own for task, own in averaged.items() if any(all(row[at] for at in own) for row in grid)}
    sources = [*([place] for place in range(len(columns))), *averaged.values()]
    behind = [[[row[place] for place in places] for places in sources] for row in grid]
    scores = [list(map(mean_of, row)) for row in behind]
    searches = [rivals for column in zip(*scores, strict=True) if (rivals := _rivals(column)) and len(rows) > 1]
    scope_for([cell for rivals in searches if len(rivals) > 1 for one in rivals for cell in one.cells], layout.over)
    tested = [(rivals, _close(rivals, scope)) for rivals in searches if len(rivals) > 1]
    standings = {id(one): CLOSE for _, close in tested for one in close or ()}
    standings |= {id(one): BEST for rivals in searches for one in rivals if _ties(one, rivals[0])}
    ranks = _average_ranks(grid, scope) if layout.ranks or all(cell.shaped_test.ways is None for cell in cells) else {}

    def field(places: Sequence[Cell | None], mean: Mean | None) -> Field:
        return replace(score_field(places, scope, style), emphasis=standings.get(id(mean), ""))

    lines, controlled = [], {cell.model.backbone_digest for cell in cells if cell.model.method != CONTROL}
    for place, row in enumerate(rows):
        label, model = label_of[id(row[0])], row[0].model
        fields = [Field(text) for text in names.keys.get(label, [label])]
        fields += map(field, behind[place], scores[place])
        fields += [field_of("rank", ranks[place]) if place in ranks else EMPTY] if ranks else []
        is_control = model.method == CONTROL and not model.changed and model.backbone_digest in controlled
        lines.append(Line(fields, model=label, kind=CONTROL_ROW * is_control))
    headings = [
        *map(Heading, ["Method", *names.settings]),
        *columns.values(),
        *(Heading(task, MEAN) for task in averaged),
    ]
    headings += [Heading("Average rank", lowest_first=True)] if ranks else []

    lines, legend = explained(lines, format_name, style.notes == NONE)
    if standings and len({_advantages(cell) for cell in cells if cell.applicable}) > 1:
        legend.append("Leaked and transductive scores compete only where there are no others.")
    if style.std and CLOSE in standings.values():
        legend.append(f"The test is over {scope}.")
    if averaged and any(one.marks and len(one.cells) > 1 for line in lines for one in line.fields):
        legend.append("A mean has the marks of all its columns.")
    general = (
        [_STANDING_NOTE.format(scope)] * bool(standings) + [_MEAN_NOTE] * bool(averaged) + [_RANK_NOTE] * bool(ranks)
    )
    advice = ["No ranks: fewer than two rows fill every column."] if layout.ranks and not ranks else []
    advice += ["No mean: no row fills every column."] if style.mean and not averaged else []
    if any(cell.test.is_all_way and cell.test.episodes < AllWaySampler.usual_episodes for cell in cells):
        advice.append(f"Few draws give wide intervals. Raise --episodes to {AllWaySampler.usual_episodes} or more.")
    notes = notes_for([(label_of[id(cell)], cell) for row in rows for cell in row], None if style.std else scope, names)
    notes += Notes.of(_limits_of_tests(tested)) + Notes(
        general=general, legend=legend, variants=names.notes, advice=advice
    )

    def explain(cell: Cell) -> list[str]:
        return details([(ROW, cell)], names, scope)

    return Sheet(headings, lines, notes, 1 + len(names.settings), "Few-shot accuracy", explain, scope, has_chart=True)


def _limits_of_tests(tested: Sequence[tuple[list[Mean], list[Mean] | None]]) -> list[str]:
    """From each column's rivals, and those of them that are close to the best."""
    untested = [rivals for rivals, close in tested if close is None and len(rivals[0].cells) == 1]
    notes = untestable_notes([[one.cells[0] for one in rivals] for rivals in untested], "Gaps to the best")
    cells = [cell for rivals, _ in tested for one in rivals for cell in one.cells]
    if any(len(cell.runs) == 2 and cell.std for cell in cells) and any(close for _, close in tested):
        notes.append("With only two seeds, even a large gap may not be significant.")
    return notes


def _advantages(*cells: Cell) -> tuple[bool, ...]:
    return any(cell.runs[0].leakage == "leaked" for cell in cells), any(cell.model.transductive for cell in cells)


def _rivals(column: Sequence[Mean | None]) -> list[Mean]:
    """Those with the fewest unfair advantages, the best first."""
    by_advantages = group_by(filter(None, column), lambda one: _advantages(*one.cells))
    return sorted(by_advantages[min(by_advantages)], key=lambda one: -one.accuracy) if by_advantages else []


def _close(rivals: Sequence[Mean], scope: str) -> list[Mean] | None:
    """Those not significantly worse than the first, or None if that cannot be tested.

    It stops at one that is worse, so a lower, noisier score has no mark.
    """
    best, *others = rivals
    differences = [best.less(one, scope) for one in others]
    if not all(found.parts for found in differences):
        return None
    worse = list(compress(others, significant(differences)))
    return list(takewhile(lambda one: not (worse and _ties(one, worse[0])), others))


def _ties(one: Mean, other: Mean) -> bool:
    return abs(one.accuracy - other.accuracy) < 1e-9  # but for the order of summing


def _average_ranks(grid: list[list[Cell | None]], scope: str) -> dict[int, float]:
    """By row number, for the rows that have a score in every column, if there are several."""
    scored = [[cell for cell in row if cell and cell.applicable] for row in grid]
    complete = {place: row for place, row in enumerate(scored) if len(row) == len(grid[0])}
    if len(complete) < 2:
        return {}
    ranks = (_ranks(column, scope) for column in zip(*complete.values(), strict=True))
    return dict(zip(complete, map(fmean, zip(*ranks, strict=True)), strict=True))


def _ranks(column: Sequence[Cell], scope: str) -> list[float]:
    """As for the best, a cell competes only with those that have the same advantages."""
    ranks: dict[int, float] = {}
    for _, cells in sorted(group_by(column, _advantages).items()):
        among = tied_ranks([cell.accuracy for cell in cells], [cell.interval(scope) or 0 for cell in cells])
        ranks |= {id(cell): len(ranks) + rank for cell, rank in zip(cells, among, strict=True)}
    return [ranks[id(cell)] for cell in column]


def _column_key(cell: Cell) -> tuple[str, ...]:
    test = cell.test
    return test.dataset, test.dataset_digest, test.sampler, test.fingerprint, test.unscored_digest


def _columns(cells: Sequence[Cell], order: Sequence[str], names: DisplayNames) -> dict[tuple[str, ...], Heading]:
    tests = {_column_key(cell): cell.shaped_test for cell in sorted(cells, key=lambda cell: cell.applicable)}
    columns = {}
    for dataset in dict.fromkeys([*order, *(cell.test.dataset for cell in cells)]):
        own = {key: test for key, test in tests.items() if test.dataset == dataset}
        keys = sorted(own, key=lambda key: _column_order(own[key]))
        for shape in dict.fromkeys((own[key].split, own[key].task) for key in keys):
            alike = [key for key in keys if (own[key].split, own[key].task) == shape]
            for key, words in zip(alike, distinguish([test_facts(own[key]) for key in alike]), strict=True):
                columns[key] = Heading(with_details(own[key].task, words), names.split_of(own[key]))
    return columns


def _column_order(test: EpisodeConfig) -> tuple[object, ...]:
    return test.split, test.has_unequal_queries, test.ways or 0, test.shots or 0


def _rows(cells: Sequence[Cell]) -> list[list[Cell]]:
    """A model that fills a column twice, as on data that was read with other options, shows the newer cell.

    It gets a second row only where the two say different things of its leakage.
    """
    twins = group_by(cells, lambda cell: (model_key(cell), _column_key(cell), cell.runs[0].leakage))
    candidates: dict[object, list[list[Cell]]] = {}
    for cell in (max(alike, key=lambda one: one.age) if len(alike) > 1 else alike[0] for alike in twins.values()):
        rows = candidates.setdefault(model_key(cell), [])
        row = next((row for row in rows if _column_key(cell) not in map(_column_key, row)), None)
        if row is None:
            rows.append([cell])
        else:
            row.append(cell)
    return [row for rows in candidates.values() for row in rows]
