"""The figures and the gaps of a paper's table, and the files that keep them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json, write_text
from fsbench.papers.catalogue import Suite
from fsbench.stats.cells import Cell

_Content = TypeVar("_Content")
_ANALYSIS, _GAPS = ("fsbench-analysis", 1), ("fsbench-gaps", 1)  # each format and its version
Place = tuple[int, int]  # a row and a column of the suite


def write_document(path: Path, format_name: str, version: int, adapter: TypeAdapter[_Content], held: _Content) -> None:
    document = {"format": format_name, "version": version, **adapter.dump_python(held, mode="json")}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def read_document(path: Path, format_name: str, version: int, adapter: TypeAdapter[_Content]) -> _Content:
    kind = format_name.removeprefix("fsbench-")
    try:
        document = parse_json(path.read_bytes())
        if document["format"] != format_name:
            raise ValueError(f"it is not an fsbench {kind} file")
        if int(document["version"]) <= version:
            return adapter.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The {kind} file {path} is damaged: {first_line(error)}. Move it away, and rerun it."
        ) from error
    raise InputError(f"{path} has {kind} format {document['version']}, from a newer fsbench. Upgrade fsbench.")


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


def measurement_path(results: Path, suite: Suite, key: str) -> Path:
    return results / "analyses" / f"{suite.name}_{key[:12]}.json"


def write_measurement(path: Path, measurement: Measurement) -> None:
    write_document(path, *_ANALYSIS, TypeAdapter(Measurement), measurement)


def read_measurement(path: Path) -> Measurement:
    return read_document(path, *_ANALYSIS, TypeAdapter(Measurement))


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


@dataclass(frozen=True)
class Gaps:
    """`cells` are by the cause, then the row's name, and hold column headings."""

    suite: str
    cells: dict[str, dict[str, list[str]]]


def gaps_path(results: Path, suite: Suite) -> Path:
    return results / "gaps" / f"{suite.name}.json"


def write_gaps(results: Path, suite: Suite, gaps: Mapping[Place, str]) -> None:
    path = gaps_path(results, suite)
    if not gaps:
        path.unlink(missing_ok=True)
        return
    cells: dict[str, dict[str, list[str]]] = {}
    for (row, column), cause in sorted(gaps.items()):
        cells.setdefault(cause, {}).setdefault(suite.rows[row].name, []).append(suite.columns[column].heading)
    write_document(path, *_GAPS, TypeAdapter(Gaps), Gaps(suite.name, cells))


def read_gaps(path: Path, suite: Suite) -> dict[Place, str]:
    cells = read_document(path, *_GAPS, TypeAdapter(Gaps)).cells
    return {
        (row, column): cause
        for row, column in suite.places
        for cause, rows in cells.items()
        if suite.columns[column].heading in rows.get(suite.rows[row].name, ())
    }
