"""What was measured for a suite, and the file that keeps an analysis's figures. docs/formats.md describes it."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from fsbench.results.cells import Cell
from fsbench.suites.catalogue import Suite
from fsbench.suites.documents import read_document, write_document

FORMAT = "fsbench-analysis"
FORMAT_VERSION = 1

Place = tuple[int, int]  # a row and a column of the suite


@dataclass
class Figures:
    cells: dict[Place, Cell] = field(default_factory=dict)
    values: dict[Place, float] = field(default_factory=dict)  # of an analysis
    gaps: dict[Place, str] = field(default_factory=dict)  # why a place could not be measured
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # on how to fill more of it

    @property
    def filled(self) -> set[Place]:
        return {*self.cells, *self.values}


@dataclass(frozen=True)
class Measurement:
    """One run of an analysis. `values` are by the row's label and then the column's heading."""

    suite: str
    preset: str
    created: str
    conditions: str
    values: dict[str, dict[str, float | None]]


_ADAPTER = TypeAdapter(Measurement)


def measurement_path(results: Path, suite: Suite, key: str) -> Path:
    return results / "analyses" / f"{suite.name}_{key[:12]}.json"


def write_measurement(path: Path, measurement: Measurement) -> None:
    write_document(path, FORMAT, FORMAT_VERSION, _ADAPTER, measurement)


def read_measurement(path: Path) -> Measurement:
    return read_document(path, FORMAT, FORMAT_VERSION, _ADAPTER)


def enter(measurement: Measurement, suite: Suite, figures: Figures) -> None:
    """Fills the places that have no figure yet."""
    for row, column in suite.places:
        values, heading = measurement.values.get(suite.rows[row].label, {}), suite.columns[column].heading
        if heading not in values or (row, column) in figures.values:
            continue
        if (value := values[heading]) is None:
            figures.gaps[row, column] = "The machine that ran it has no such figure, as a CPU has no GPU memory."
            continue
        figures.values[row, column] = value
        if measurement.conditions not in figures.notes:
            figures.notes.append(measurement.conditions)
