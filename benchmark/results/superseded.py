"""The stored cells that a table for people leaves out. CSV, JSON and `load_results` keep them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.files import write_text
from fsbench.results.cells import Cell, gather
from fsbench.results.record import Result, cell_key
from fsbench.results.side_files import file_stem
from fsbench.results.store import read_result
from fsbench.results.tuning import BACKBONE, Tuning

_ASKED = ".asked"  # beside a result: when a run last asked for it, if a newer one was hiding it


def current(chosen: list[Cell], stored: Sequence[Cell]) -> tuple[list[Cell], list[str]]:
    """With a note for each kind that is left out. Cells that the user chose alone are shown, whatever their age."""
    tunings = filter(None, (Tuning.of(cell.runs[0]) for cell in stored))
    candidates = {key for tuning in tunings for rank in tuning.ranking for key in rank.cells}
    tested = [cell for cell in chosen if not (candidates and cell_key(cell.model, cell.test) in candidates)] or chosen
    newest = _newest_code(tested, stored)
    shown = _newest_winners(newest)
    notes = _version_notes(shown, stored)
    if len(tested) < len(chosen):
        notes.append("The validation cells of tune are left out. --split val shows them.")
    elif candidates and any(cell_key(cell.model, cell.test) in candidates for cell in shown):
        notes.append("These are tune's scores on validation classes. Only its winners have test scores.")
    if len(shown) < len(newest):
        notes.append("The winners of earlier tune runs are left out. --format csv lists them.")
    return shown, notes


def bring_forward(asked: Sequence[Result]) -> None:
    """After an edit is undone, a run finds all its results stored. They are then the newest again."""
    wanted = [cell for cell in gather(asked) if _plugin(cell) or cell.model.grid]
    places = {(run.file.parent, file_stem(run.model.method)) for cell in wanted for run in cell.runs if run.file}
    with suppress(InputError, OSError):  # a table will name a damaged file, and a folder may be read-only
        stored = gather(read_result(path) for folder, stem in places for path in folder.glob(f"{stem}_*.json"))
        shown = {run.file for cell in _newest_winners(_newest_code(stored, stored)) for run in cell.runs}
        for file in (run.file for cell in wanted for run in cell.runs if run.file not in shown):
            if file:
                write_text(file.with_suffix(_ASKED), datetime.now(UTC).isoformat(timespec="seconds"))


def _newest_code(cells: list[Cell], stored: Sequence[Cell]) -> list[Cell]:
    return _newest(cells, stored, _plugin, lambda cell: cell.model.method_version)


def _newest_winners(cells: list[Cell]) -> list[Cell]:
    return _newest(cells, cells, _contest, lambda cell: cell.model.tuning_digest)


def _newest(
    cells: list[Cell], stored: Sequence[Cell], family: Callable[[Cell], Any], version: Callable[[Cell], str]
) -> list[Cell]:
    """A version is as new as its latest `stored` cell. A cell whose family is None always stays."""
    present = {(family(cell), version(cell)) for cell in cells}
    members = sorted((cell for cell in stored if family(cell) and (family(cell), version(cell)) in present), key=_age)
    latest = {family(cell): version(cell) for cell in members}
    return [cell for cell in cells if latest.get(family(cell), version(cell)) == version(cell)]


def _age(cell: Cell) -> tuple[str, int]:
    """A copy changes a file's time, so that only decides within one second."""
    dates = [(str(run.provenance.get("created", "")), run.file) for run in cell.runs]
    marks = [file.with_suffix(_ASKED) for _, file in dates if file]
    dates += [(mark.read_text(encoding="ascii", errors="replace"), mark) for mark in marks if mark.exists()]
    return max((date, file.stat().st_mtime_ns if file else 0) for date, file in dates)


def _plugin(cell: Cell) -> tuple[str, str] | None:
    """An outside method's version ends in its code's hash. Files of two names hold two methods."""
    request = cell.runs[0].request
    return (cell.model.method, PurePath(request.get("method", "")).name) if "+" in cell.model.method_version else None


def _contest(cell: Cell) -> str | None:
    """Equal for winners that differ only in what `tune` chose, and in what it chose from."""
    if not cell.model.grid:
        return None
    keys = cell.tuned_keys
    open_fields: dict[str, Any] = {"grid": " ".join(keys), "tuned_on": "", "tuning_digest": "", "transductive": False}
    if BACKBONE in keys:
        open_fields |= {"backbone": "", "backbone_digest": "", "image_size": 0, "preprocess": "", "weights_key": ""}
    settings = {key: value for key, value in cell.model.settings.items() if key not in keys}
    return cell_key(replace(cell.model, settings=settings, **open_fields), cell.test)


def _version_notes(shown: Sequence[Cell], stored: Sequence[Cell]) -> list[str]:
    notes = []
    for plugin, cell in {_plugin(cell): cell for cell in shown if _plugin(cell)}.items():
        alike = sorted((other for other in stored if _plugin(other) == plugin), key=_age, reverse=True)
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
