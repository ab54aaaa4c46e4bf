"""Finding the stored results that fill a suite. No choice here looks at a score."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.methods.api.settings import PRESETS
from fsbench.results.cells import Cell
from fsbench.results.folders import Folders
from fsbench.results.record import AZS_2
from fsbench.suites.catalogue import STAND_INS, Column, Row, Suite
from fsbench.suites.figures import Figures, enter, read_measurement


def stored_figures(suite: Suite, folders: Folders) -> Figures:
    """With no results yet, the published figures stand alone."""
    figures = _figures(suite, folders)
    may_be_more = not folders.recursive and (suite.analysis or folders.subfolders)
    with suppress(InputError):  # the subfolders only serve a hint
        everywhere = _figures(suite, replace(folders, recursive=True)) if may_be_more else figures
        if more := everywhere.filled - figures.filled:
            below = {
                str(cell.runs[0].file.parent)
                for place, cell in everywhere.cells.items()
                if place in more and cell.runs[0].file
            }
            where = f": {some(sorted(below))}" if below else ""
            figures.advice.append(
                f"Subfolders of {folders} fill {len(more)} more of its cells{where}. Add --recursive."
            )
    if not (figures.filled or figures.advice):
        figures.advice.append(f"Nothing in {folders} fills this table. Run `fsbench reproduce {suite.name}`.")
    return figures


def _figures(suite: Suite, folders: Folders) -> Figures:
    figures = Figures()
    if suite.analysis:
        pattern = f"{'**/' * folders.recursive}analyses/{suite.name}_*.json"
        measurements = [read_measurement(path) for folder in folders.named for path in sorted(folder.glob(pattern))]
        for measurement in sorted(measurements, key=lambda found: (_size(found.preset), found.created), reverse=True):
            enter(measurement, suite, figures)
    elif filled := tuple(folder for folder in folders.read if next(folder.glob("*.json"), None)):
        cells = Folders(filled).cells
        for number, row in enumerate(suite.rows):
            figures.cells |= {(number, column): cell for column, cell in _fill(row, suite.columns, cells).items()}
    return figures


def _fill(row: Row, columns: Sequence[Column], cells: Sequence[Cell]) -> dict[int, Cell]:
    """A row keeps to one preset and backbone: the largest preset, and then the one that fills the most columns."""
    families: dict[tuple[str, str, str], dict[int, Cell]] = {}
    for cell in sorted((cell for cell in cells if _is_model(cell, row)), key=_thoroughness):
        for number, column in enumerate(columns):
            if _is_test(cell, row, column):
                families.setdefault((cell.model.preset, cell.model.backbone, cell.model.checkpoint), {})[number] = cell
    chosen = max(sorted(families), key=lambda family: (_size(family[0]), len(families[family])), default=None)
    return families[chosen] if chosen else {}


def _size(preset: str) -> int:
    return PRESETS.index(preset) if preset in PRESETS else -1


def _thoroughness(cell: Cell) -> tuple[object, ...]:
    """Later is better. Of several fixed sets the first is taken, and of equal runs the newest."""
    test, names = cell.test, (cell.test.dataset, cell.test.fixed_from, *cell.model.train_on)
    exact = -sum(name in STAND_INS.values() for name in names)
    size = len(cell.model.train_on), len(cell.runs), test.limits, test.episodes, test.unscored_queries
    return exact, *size, -(test.fixed_seed or 0), str(cell.runs[0].provenance.get("created"))


def _is_model(cell: Cell, row: Row) -> bool:
    model = cell.model
    wanted = row.settings(model.preset)
    return (
        model.method == row.method
        and not model.grid
        and set(cell.changed_settings) <= wanted.keys()
        and all(model.settings.get(key) == value for key, value in wanted.items())
        and row.backbone in ("", model.backbone)
        and row.weights in ("", model.backbone.partition(".")[0])
        and row.checkpoint in ("", model.checkpoint.partition(".")[0])
    )


def _is_test(cell: Cell, row: Row, column: Column) -> bool:
    test, training = cell.test, row.training(column)
    allowed = {*training, *(STAND_INS.get(name) for name in training)}
    # Some of several training datasets will do, as long as there are still several.
    trained_alike = not training or (
        set(cell.model.train_on) <= allowed and min(len(cell.model.train_on), 2) == min(len(training), 2)
    )
    return (
        trained_alike
        and not test.has_unequal_queries
        and test.dataset in (column.dataset, STAND_INS.get(column.dataset))
        and (test.split, test.protocol) == ("test", row.protocol)
        and (row.protocol != AZS_2 or test.fixed_from in (row.fixed_from, STAND_INS.get(row.fixed_from)))
        and ((test.ways, test.shots) == (5, column.shots) if column.shots else test.sampler == "meta-dataset")
    )
