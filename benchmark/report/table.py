"""Laying cells out like the CAMeLU paper's Table 1: methods down, datasets and shots across."""

from collections.abc import Sequence
from dataclasses import dataclass

from fsbench.report.labels import distinguish, model_facts, test_facts
from fsbench.report.notes import LEAKAGE_MARKS, notes_for
from fsbench.results.cells import Cell

IN_DOMAIN, CROSS_DOMAIN, UNTRAINED = "In-domain", "Cross-domain", "No meta-training"


@dataclass(frozen=True)
class Entry:
    accuracy: float
    ci95: float | None
    mark: str
    best: bool


@dataclass(frozen=True)
class Column:
    dataset: str
    task: str


@dataclass(frozen=True)
class Row:
    label: str
    entries: list[Entry | None]


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    groups: dict[str, list[Row]]
    notes: list[str]


def lay_out(cells: Sequence[Cell]) -> Table:
    """Cells share a column only if they share their episodes, and a row only if they share their model."""
    columns = _columns(cells)
    best = {key: max(round(cell.accuracy, 2) for cell in cells if _column_key(cell) == key) for key in columns}

    def entry(cell: Cell | None) -> Entry | None:
        if cell is None:
            return None
        is_best = round(cell.accuracy, 2) == best[_column_key(cell)]
        return Entry(cell.accuracy, cell.ci95, LEAKAGE_MARKS[cell.runs[0].leakage], is_best)

    rows = _rows(cells)
    labels = _row_labels(rows)
    groups: dict[str, list[Row]] = {IN_DOMAIN: [], CROSS_DOMAIN: [], UNTRAINED: []}
    labelled_cells = []
    for row, label in zip(rows, labels, strict=True):
        by_column = {_column_key(cell): cell for cell in row}
        groups[_group(row[0])].append(Row(label, [entry(by_column.get(key)) for key in columns]))
        labelled_cells += [(label, cell) for cell in row]
    return Table(
        list(columns.values()), {name: rows for name, rows in groups.items() if rows}, notes_for(labelled_cells)
    )


def _group(cell: Cell) -> str:
    if not cell.model.train_on:
        return UNTRAINED
    return IN_DOMAIN if cell.test.dataset in cell.model.train_on else CROSS_DOMAIN


def _column_key(cell: Cell) -> tuple[str, ...]:
    return (
        cell.test.dataset,
        cell.test.dataset_digest,
        cell.test.fingerprint,
        cell.test.protocol,
        cell.test.fixed_from,
    )


def _columns(cells: Sequence[Cell]) -> dict[tuple[str, ...], Column]:
    tests = {_column_key(cell): cell.test for cell in cells}
    columns = {}
    for dataset in dict.fromkeys(test.dataset for test in tests.values()):
        keys = sorted((key for key in tests if key[0] == dataset), key=lambda key: (tests[key].ways, tests[key].shots))
        for shape in dict.fromkeys((tests[key].ways, tests[key].shots) for key in keys):
            alike = [key for key in keys if (tests[key].ways, tests[key].shots) == shape]
            for key, details in zip(alike, distinguish([test_facts(tests[key]) for key in alike]), strict=True):
                test = tests[key]
                name = dataset if test.split == "test" else f"{dataset} ({test.split})"
                columns[key] = Column(name, _with_details(f"{test.ways}w{test.shots}s", details))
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
    if cell.model.train_on == (cell.test.dataset,):
        readable["trained on"] = hashes["training data"] = ""
    return readable, hashes


def _row_labels(rows: list[list[Cell]]) -> list[str]:
    labels = [""] * len(rows)
    for family in {(_group(row[0]), row[0].model.title) for row in rows}:
        places = [place for place, row in enumerate(rows) if (_group(row[0]), row[0].model.title) == family]
        facts = [(_row_facts(rows[place][0])[0], model_facts(rows[place][0])[1]) for place in places]
        for place, (readable, _), details in zip(places, facts, distinguish(facts), strict=True):
            model = rows[place][0].model
            always = [readable["trained on"], "supervised" * model.supervised, "transductive" * model.transductive]
            labels[place] = _with_details(model.title, list(dict.fromkeys(filter(None, always + details))))
    return labels


def _with_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name
