"""What was measured for a suite, and the file that keeps an analysis's figures. docs/formats.md describes it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json, write_text
from fsbench.results.cells import Cell
from fsbench.suites.catalogue import Suite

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
    document = {"format": FORMAT, "version": FORMAT_VERSION, **_ADAPTER.dump_python(measurement, mode="json")}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def read_measurement(path: Path) -> Measurement:
    try:
        document = parse_json(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError("it is not an fsbench analysis")
        if int(document["version"]) <= FORMAT_VERSION:
            return _ADAPTER.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The analysis file {path} is damaged: {first_line(error)}. Move it away, and rerun it."
        ) from error
    raise InputError(f"{path} has analysis format {document['version']}, from a newer fsbench. Upgrade fsbench.")


def enter(measurement: Measurement, suite: Suite, figures: Figures) -> None:
    """Fills the places that have no figure yet."""
    for row, column in suite.places:
        value = measurement.values.get(suite.rows[row].label, {}).get(suite.columns[column].heading)
        if value is not None and (row, column) not in figures.values:
            figures.values[row, column] = value
            if measurement.conditions not in figures.notes:
                figures.notes.append(measurement.conditions)
