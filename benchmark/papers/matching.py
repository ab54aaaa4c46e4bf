"""Finding the stored results that fill a suite. No choice here looks at a score."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fsbench.config import AZS_2
from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.methods.api.settings import PRESETS
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.papers.catalogue import STAND_INS, Column, Row, Suite
from fsbench.papers.differences import Conditions, is_file
from fsbench.papers.figures import Figures, Place, enter, gaps_path, measurement_path, read_gaps, read_measurement
from fsbench.stats.cells import Cell
from fsbench.stats.selection import Folders

Candidates = dict[int, list[Cell]]  # of one row, by column


def stored_figures(suite: Suite, folders: Folders) -> Figures:
    """With no results yet, the published figures stand alone."""
    cells, deep = _cells(suite, folders), replace(folders, recursive=True)
    figures = _figures(suite, folders, cells)
    may_be_more = not folders.recursive and (suite.analysis or folders.subfolders)
    with suppress(InputError):  # the subfolders only serve a hint
        everywhere = _figures(suite, deep, _cells(suite, deep)) if may_be_more else figures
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
    unexplained = set(suite.places) - figures.filled - figures.gaps.keys()
    if unexplained and not figures.advice:
        state = f"{len(unexplained)} of its cells have not been run" if figures.filled else ""
        like = ", with the options that made the others" if state else ""
        figures.advice.append(
            f"{state or f'Nothing in {folders} fills this table'}. Run `fsbench reproduce {suite.name}`{like}."
        )
        if keys := _keys_in_the_way(suite, cells, unexplained):
            figures.advice.append(f"Results that would fit are ignored, because they changed {some(keys)}.")
    return figures


def _cells(suite: Suite, folders: Folders) -> Sequence[Cell]:
    filled = tuple(folder for folder in folders.read if next(folder.glob("*.json"), None))
    return Folders(filled).cells if filled and not suite.analysis else []


def _keys_in_the_way(suite: Suite, cells: Sequence[Cell], places: Iterable[Place]) -> list[str]:
    empty = [(suite.rows[row], suite.columns[column]) for row, column in places]
    fitting = [
        (cell, row)
        for row, column in empty
        for cell in cells
        if _is_model(suite, cell, row) and _is_test(suite, cell, row, column)
    ]
    return sorted({key for cell, row in fitting for key in _unlisted(suite, cell, row)})


def _figures(suite: Suite, folders: Folders, cells: Sequence[Cell]) -> Figures:
    figures = Figures()
    if suite.analysis:
        measurements = map(read_measurement, _files(folders, measurement_path(Path(), suite, "*")))
        for measurement in sorted(measurements, key=lambda found: (_size(found.preset), found.created), reverse=True):
            enter(measurement, suite, figures)
    else:
        figures.cells = _fill(suite, cells)
    for path in _files(folders, gaps_path(Path(), suite)):
        figures.gaps = read_gaps(path, suite) | figures.gaps
    figures.gaps = {place: cause for place, cause in figures.gaps.items() if place not in figures.filled}
    return figures


def _files(folders: Folders, pattern: Path) -> list[Path]:
    search = Path.rglob if folders.recursive else Path.glob
    return [path for folder in folders.named for path in sorted(search(folder, pattern.as_posix()))]


def _fill(suite: Suite, cells: Sequence[Cell]) -> dict[Place, Cell]:
    rows = [_candidates(suite, row, cells) for row in suite.rows]
    _keep_one_form(suite.rows, rows)
    # Results of different runs may leave different queries unscored. A column takes those that most rows share.
    sharing = Counter(
        (column, digest)
        for row in rows
        for column, found in row.items()
        for digest in {cell.test.unscored_digest for cell in found}
    )
    return {
        (number, column): max(
            reversed(found), key=lambda cell: _thoroughness(cell, sharing[column, cell.test.unscored_digest])
        )
        for number, row in enumerate(rows)
        for column, found in row.items()
    }


def _candidates(suite: Suite, row: Row, cells: Sequence[Cell]) -> Candidates:
    """A row keeps to one kind of model.

    That has the largest preset, then the paper's backbone, then its own training, then most of the settings that
    `reproduce` would add, and then the most columns.
    """
    families: dict[tuple[str, str, str, tuple[str, ...]], Candidates] = {}
    for cell in (cell for cell in cells if _is_model(suite, cell, row) and not _unlisted(suite, cell, row)):
        family = cell.model.preset, cell.model.backbone, cell.model.checkpoint, _added(cell, row)
        for number, column in enumerate(suite.columns):
            if _is_test(suite, cell, row, column):
                families.setdefault(family, {}).setdefault(number, []).append(cell)

    def closeness(family: tuple[str, str, str, tuple[str, ...]]) -> tuple[int, ...]:
        preset, backbone, checkpoint, added = family
        is_authors = is_file(checkpoint, suite.authors_model(row))
        has_backbone = is_authors or is_file(backbone, suite.weights_of(row))
        return _size(preset), has_backbone, not is_authors, len(added), len(families[family])

    chosen = max(sorted(families), key=closeness, default=None)
    return families[chosen] if chosen else {}


def _keep_one_form(rows: Sequence[Row], candidates: Sequence[Candidates]) -> None:
    """An ablation's rows must not differ in the scaled-down settings that they all list."""
    firsts = [(row, found, next(iter(found.values()))[0]) for row, found in zip(rows, candidates, strict=True) if found]

    def scaled(cell: Cell, row: Row) -> int:
        return len(row.scaled_settings(cell.model.preset).keys() & _added(cell, row))

    for row, found, cell in firsts:
        peers = [
            scaled(other, peer)
            for peer, _, other in firsts
            if other.model.preset == cell.model.preset and peer.scaled_down == row.scaled_down
        ]
        if scaled(cell, row) < max(peers):
            found.clear()


def _added(cell: Cell, row: Row) -> tuple[str, ...]:
    """Those of the row's optional settings that it has."""
    optional = row.optional_settings(cell.model.preset)
    return tuple(key for key, value in optional.items() if cell.model.settings.get(key) == value)


def _size(preset: str) -> int:
    return PRESETS.index(preset) if preset in PRESETS else -1


def _thoroughness(cell: Cell, rows_alike: int) -> tuple[object, ...]:
    """Larger is better. Of several fixed sets the first is taken, and of equal runs the newest."""
    test, names = cell.test, (cell.test.dataset, cell.test.fixed_from, *cell.model.train_on)
    exact = -sum(name in STAND_INS.values() for name in names)
    size = len(cell.model.train_on), len(cell.runs), test.limits, test.episodes, rows_alike, test.unscored_queries
    return exact, *size, -(test.fixed_seed or 0), str(cell.runs[0].provenance.get("created"))


def _unlisted(suite: Suite, cell: Cell, row: Row) -> set[str]:
    """The changed settings that keep it out of the row."""
    return Conditions.of_cell(cell).unlisted(suite, row)


def _is_model(suite: Suite, cell: Cell, row: Row) -> bool:
    model = cell.model
    wanted = row.settings(model.preset)
    return (
        model.method == row.method
        and not model.grid
        and all(model.settings.get(key) == value for key, value in wanted.items())
        and row.backbone.removesuffix(WITH_GELU) in ("", model.backbone)
        and row.preprocess in ("", model.preprocess)
        and (not row.weights or is_file(model.backbone, row.weights) or _is_authors(suite, cell, row))
        and (not row.checkpoint or is_file(model.checkpoint, row.checkpoint))
    )


def _is_authors(suite: Suite, cell: Cell, row: Row) -> bool:
    return is_file(cell.model.checkpoint, suite.authors_model(row))


def _is_test(suite: Suite, cell: Cell, row: Row, column: Column) -> bool:
    test, training = cell.test, () if _is_authors(suite, cell, row) else row.training(column)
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
