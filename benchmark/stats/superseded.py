"""The stored cells that a table for people leaves out. CSV, JSON and `load_results` keep them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any

from fsbench.config import TUNED_BACKBONE, cell_key
from fsbench.core.errors import InputError
from fsbench.core.files import write_text
from fsbench.stats.cells import ASKED, Cell, gather
from fsbench.storage.results import Result, ResultStore


def current(chosen: list[Cell], stored: Sequence[Cell]) -> tuple[list[Cell], list[str]]:
    """With a note for each kind that is left out. Cells that the user chose alone are shown, whatever their age."""
    winners = [cell for cell in stored if cell.runs[0].tuning]
    candidates = {id(cell) for cell in chosen if any(_is_candidate(cell, winner) for winner in winners)}
    tested = [cell for cell in chosen if id(cell) not in candidates] or chosen
    newest = _newest_code(tested, stored)
    shown = _newest_winners(newest)
    notes = _version_notes(shown, stored)
    if len(tested) < len(chosen):
        notes.append("The validation cells of tune are left out. --split val shows them.")
    elif candidates & set(map(id, shown)):
        notes.append("These are tune's scores on validation classes. Only its winners have test scores.")
    if len(shown) < len(newest):
        notes.append("The winners of earlier tune runs are left out. --format csv lists them.")
    return shown, notes


def mark_as_newest(asked: Sequence[Result], folder: Path) -> None:
    """After an edit is undone, a run finds all its results stored. They are then the newest again."""
    wanted, store = [cell for cell in gather(asked) if _plugin(cell) or cell.model.grid], ResultStore(folder)
    with suppress(InputError, OSError):  # a table will name a damaged file, and a folder may be read-only
        stored = gather(result for name in {cell.model.method for cell in wanted} for result in store.of_method(name))
        shown = {run.key for cell in _newest_winners(_newest_code(stored, stored)) for run in cell.runs}
        for run in (run for cell in wanted for run in cell.runs):
            if run.file and run.key not in shown:
                write_text(run.file.with_suffix(ASKED), datetime.now(UTC).isoformat(timespec="seconds"))


def _is_candidate(cell: Cell, winner: Cell) -> bool:
    """Whether it is among the validation cells that the `winner` was chosen by."""
    model, tuning = cell.model, winner.runs[0].tuning
    assert tuning
    if (cell.test.split, cell.test.dataset, cell.test.tuned_task) != ("val", tuning.dataset, winner.test.tuned_task):
        return False
    values = model.settings | {TUNED_BACKBONE: model.backbone}
    choices = {key: values.get(key) for key in winner.tuned_keys}
    others = {*model.changed, *winner.model.changed} - choices.keys()
    return (
        all(getattr(model, key) == getattr(winner.model, key) for key in ("method", "method_version", "preset"))
        and all(values.get(key) == winner.model.settings.get(key) for key in others)
        and (TUNED_BACKBONE in choices or model.backbone_digest == winner.model.backbone_digest)
        and any(rank.choices == choices for rank in tuning.ranking)
    )


def _plugin(cell: Cell) -> tuple[str, str] | None:
    """An outside method's version ends in its code's hash. Files of two names hold two methods."""
    model = cell.model
    return (model.method, PurePath(str(model.sources.method)).name) if "+" in model.method_version else None


def _search(cell: Cell) -> str | None:
    """Equal for winners that differ only in what `tune` chose, and in what it chose from."""
    if not cell.model.grid:
        return None
    keys = cell.tuned_keys
    open_fields: dict[str, Any] = {"grid": " ".join(keys), "tuned_on": "", "tuning_digest": "", "transductive": False}
    if TUNED_BACKBONE in keys:
        open_fields |= {"backbone": "", "backbone_digest": "", "image_size": 0, "preprocess": "", "weights_key": ""}
    settings = {key: value for key, value in cell.model.settings.items() if key not in keys}
    return cell_key(replace(cell.model, settings=settings, **open_fields), cell.test)


def _newest_code(cells: list[Cell], stored: Sequence[Cell]) -> list[Cell]:
    return _newest(cells, stored, _plugin, lambda cell: cell.model.method_version)


def _newest_winners(cells: list[Cell]) -> list[Cell]:
    return _newest(cells, cells, _search, lambda cell: cell.model.tuning_digest)


def _newest(
    cells: list[Cell], stored: Sequence[Cell], family: Callable[[Cell], Any], version: Callable[[Cell], str]
) -> list[Cell]:
    """A version is as new as its latest `stored` cell. A cell whose family is None always stays."""
    present = {(family(cell), version(cell)) for cell in cells}
    members = sorted(
        (cell for cell in stored if family(cell) and (family(cell), version(cell)) in present), key=attrgetter("age")
    )
    latest = {family(cell): version(cell) for cell in members}
    return [cell for cell in cells if latest.get(family(cell), version(cell)) == version(cell)]


def _version_notes(shown: Sequence[Cell], stored: Sequence[Cell]) -> list[str]:
    notes = []
    for plugin, cell in {_plugin(cell): cell for cell in shown if _plugin(cell)}.items():
        alike = sorted((other for other in stored if _plugin(other) == plugin), key=attrgetter("age"), reverse=True)
        newest, *older = dict.fromkeys(other.model.method_version for other in alike)
        name, version = cell.model.method, cell.model.method_version
        if version != newest:
            notes.append(
                f"{name} is shown in an older version of its code or inputs, {version}. The newest is {newest}."
            )
        elif older:
            notes.append(
                f"{name} is shown in the newest of {len(older) + 1} versions of its code or inputs. The one before "
                f"it is {name}:method_version={older[0]}."
            )
    return notes
