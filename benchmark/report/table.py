"""Laying cells out like the CAMeLU paper's Table 1: methods down, datasets and shots across."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, takewhile
from statistics import fmean

from fsbench.report.labels import distinguish, label_models, model_facts, test_facts, with_details
from fsbench.report.notes import LEAKAGE_MARKS, notes_for, over_episodes_note, scope_words
from fsbench.results.cells import Cell
from fsbench.results.scopes import paired_difference, scope_for
from fsbench.results.statistics import EPISODES, IMAGES, significant, tied_ranks

IN_DOMAIN, CROSS_DOMAIN, UNTRAINED = "In-domain", "Cross-domain", "No meta-training"
_BEST_NOTE = (
    "Bold, or *, marks a column's best. Underlining, or ~, marks the next best that are not significantly worse over "
    "{scope}: paired, at 5%, with Holm's correction. Leaked and transductive cells compete only where there are no "
    "others."
)
_RANK_NOTE = (
    "The average rank is Meta-Dataset's, over the rows that fill every column: scores within their joint interval "
    "over episodes of the best remaining one share a rank."
)


@dataclass(frozen=True)
class Entry:
    cell: Cell
    scope: str = EPISODES  # of its interval
    best: bool = False
    close: bool = False  # not significantly worse than the best

    @property
    def mark(self) -> str:
        return LEAKAGE_MARKS[self.cell.runs[0].leakage]

    def number(self, plus_minus: str) -> str:
        cell = self.cell
        if not cell.applicable:
            return "n/a"
        interval = cell.interval(self.scope)
        return f"{cell.accuracy:.2f}" + ("" if interval is None else f"{plus_minus}{interval:.2f}")


@dataclass(frozen=True)
class Column:
    dataset: str
    task: str


@dataclass(frozen=True)
class Row:
    label: str
    entries: list[Entry | None]
    rank: float | None


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    groups: dict[str, list[Row]]
    notes: list[str]
    scope: str  # of the intervals

    @cached_property
    def has_ranks(self) -> bool:
        return any(row.rank for rows in self.groups.values() for row in rows)

    def rank_of(self, row: Row) -> list[str]:
        """The rank column's text, or nothing if there is no such column."""
        return [f"{row.rank:.2f}" if row.rank else "-"] if self.has_ranks else []


def lay_out(cells: Sequence[Cell], ranks: bool = False, over: str | None = None) -> Table:
    """Cells share a column only if they share their episodes, and a row only if they share their model.

    Papers print the interval over episodes, so it stays unless the user chooses a scope, `over`.
    """
    columns, rows, shown = _columns(cells), _rows(cells), over or EPISODES
    grid = [list(map({_column_key(cell): cell for cell in row}.get, columns)) for row in rows]
    contests = [rivals for column in zip(*grid, strict=True) if (rivals := _rivals(column))]
    best = {id(cell) for rivals in contests for cell in rivals if _ties(cell, rivals[0])}
    tested = [(rivals, scope_for(rivals, over)) for rivals in contests if len(rivals) > 1]
    close = {id(cell) for rivals, scope in tested for cell in _close(rivals, scope)} - best
    average_ranks = _average_ranks(grid) if ranks or all(cell.test.ways is None for cell in cells) else {}

    groups: dict[str, list[Row]] = {IN_DOMAIN: [], CROSS_DOMAIN: []}
    labelled_cells = []
    for place, (row, label) in enumerate(zip(rows, _row_labels(rows), strict=True)):
        entries = [Entry(cell, shown, id(cell) in best, id(cell) in close) if cell else None for cell in grid[place]]
        groups.setdefault(_group(row[0]), []).append(Row(label, entries, average_ranks.get(place)))
        labelled_cells += [(label, cell) for cell in row]
    filled = {name: groups[name] for name in sorted(groups, key=UNTRAINED.__eq__) if groups[name]}
    opening, *notes = notes_for(labelled_cells, shown)
    notes += [_RANK_NOTE] if average_ranks else (["No ranks: fewer than two rows fill every column."] if ranks else [])
    fell_back = [] if over else [rivals[0] for rivals, scope in tested if scope == EPISODES]
    usual = EPISODES if fell_back and len(fell_back) == len(tested) else over or IMAGES
    marks = [_BEST_NOTE.format(scope=scope_words(usual)), *over_episodes_note(fell_back, "The marks")]
    return Table(list(columns.values()), filled, [opening, *marks, *notes], shown)


def _rivals(column: Sequence[Cell | None]) -> list[Cell]:
    """The cells with the fewest unfair advantages, the best first."""

    def advantages(cell: Cell) -> tuple[bool, ...]:
        return cell.runs[0].leakage == "leaked", cell.model.reads_class_names, cell.model.transductive

    scored = [cell for cell in column if cell and cell.applicable]
    fewest = min(map(advantages, scored), default=None)
    return sorted((cell for cell in scored if advantages(cell) == fewest), key=lambda cell: -cell.accuracy)


def _close(rivals: Sequence[Cell], scope: str) -> list[Cell]:
    """Those not significantly worse than the first, down to the highest that is: mere noise earns no mark."""
    best, *others = rivals
    differences = [paired_difference(best, cell, scope) for cell in others]
    if not differences[0].parts:  # nothing could be tested, and a mark would pass for a finding
        return []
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
    columns = zip(*complete.values(), strict=True)
    ranks = [tied_ranks([cell.accuracy for cell in cells], [cell.ci95 or 0 for cell in cells]) for cells in columns]
    return dict(zip(complete, map(fmean, zip(*ranks, strict=True)), strict=True))


def _group(cell: Cell) -> str:
    if not cell.model.train_on:
        return UNTRAINED
    if cell.test.ways is None:  # Meta-Dataset's tables keep a model in one row
        return f"Trained on {' + '.join(cell.model.train_on)}"
    return IN_DOMAIN if cell.in_domain else CROSS_DOMAIN


def _column_key(cell: Cell) -> tuple[str, ...]:
    test = cell.test
    return test.dataset, test.dataset_digest, test.sampler, test.fingerprint, test.unscored_digest


def _columns(cells: Sequence[Cell]) -> dict[tuple[str, ...], Column]:
    tests = {_column_key(cell): cell.test for cell in cells}
    columns = {}
    for dataset in dict.fromkeys(test.dataset for test in tests.values()):
        keys = sorted(
            (key for key in tests if key[0] == dataset),
            key=lambda key: (tests[key].has_unequal_queries, tests[key].ways or 0, tests[key].shots or 0),
        )
        for shape in dict.fromkeys(tests[key].task for key in keys):
            alike = [key for key in keys if tests[key].task == shape]
            for key, details in zip(alike, distinguish([test_facts(tests[key]) for key in alike]), strict=True):
                test = tests[key]
                name = dataset if test.split == "test" else f"{dataset} ({test.split})"
                columns[key] = Column(name, with_details(test.task, details))
    return columns


def _rows(cells: Sequence[Cell]) -> list[list[Cell]]:
    """As in the paper, one in-domain row holds a model for each dataset, trained on that dataset."""
    candidates: dict[str, list[list[Cell]]] = {}
    for cell in cells:
        rows = candidates.setdefault(repr((_group(cell), cell.model.method, _row_facts(cell))), [])
        row = next((row for row in rows if all(_can_share_row(cell, other) for other in row)), None)
        if row is None:
            rows.append([cell])
        else:
            row.append(cell)
    return [row for rows in candidates.values() for row in rows]


def _can_share_row(cell: Cell, other: Cell) -> bool:
    same_training = cell.model.train_on != other.model.train_on or cell.model.train_digest == other.model.train_digest
    return same_training and _column_key(cell) != _column_key(other)


def _row_facts(cell: Cell) -> tuple[dict[str, str], dict[str, str]]:
    readable, hashes = model_facts(cell)
    if _group(cell) not in (IN_DOMAIN, CROSS_DOMAIN):
        readable["trained on"] = ""
    elif cell.is_trained_on_its_dataset_alone:
        readable["trained on"] = hashes["training data"] = ""
    return readable, hashes


def _row_labels(rows: list[list[Cell]]) -> list[str]:
    firsts = [max(row, key=lambda cell: cell.model.transductive) for row in rows]
    facts = [(_row_facts(cell)[0], model_facts(cell)[1]) for cell in firsts]
    families = [(_group(cell), cell.model.title) for cell in firsts]
    return label_models([cell.model for cell in firsts], facts, families, always=["trained on"])
