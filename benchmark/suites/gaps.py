"""The file in which `reproduce` keeps why it could not fill some cells. docs/formats.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from fsbench.suites.catalogue import Suite
from fsbench.suites.documents import read_document, write_document
from fsbench.suites.figures import Place

FORMAT = "fsbench-gaps"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Gaps:
    """`cells` are by the cause, then the row's name, and hold column headings."""

    suite: str
    cells: dict[str, dict[str, list[str]]]


_ADAPTER = TypeAdapter(Gaps)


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
    write_document(path, FORMAT, FORMAT_VERSION, _ADAPTER, Gaps(suite.name, cells))


def read_gaps(path: Path, suite: Suite) -> dict[Place, str]:
    cells = read_document(path, FORMAT, FORMAT_VERSION, _ADAPTER).cells
    return {
        (row, column): cause
        for row, column in suite.places
        for cause, rows in cells.items()
        if suite.columns[column].heading in rows.get(suite.rows[row].name, ())
    }
