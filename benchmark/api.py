"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import pandas as pd

from fsbench import runner, tuning
from fsbench.core.log import quietly, warning_once
from fsbench.core.names import choose
from fsbench.methods.api.method import Method
from fsbench.report.style import ALL, FEW, FORMATS, NONE, Style
from fsbench.report.writing import advise
from fsbench.stats.cells import gather
from fsbench.stats.frames import cell_frame, class_frame, episode_frame, query_frame
from fsbench.stats.intervals import SCOPES
from fsbench.stats.selection import Folders, PathLike
from fsbench.study import STUDY_FIELDS, Study
from fsbench.views import stored_comparison, stored_table

Methods = str | type[Method] | Sequence[str | type[Method]]

_LEVELS = {"cell": cell_frame, "class": class_frame, "episode": episode_frame, "query": query_frame}


def run(method: Methods | None = None, **options: Any) -> pd.DataFrame:
    """Train where needed, evaluate and store, as `fsbench run` does with the same options and defaults.

    Lists may be Python lists or text with commas, and `grid` is a dict of lists. Returns a row for
    each cell, with the columns of `fsbench table --format csv`. Bad input raises `FsbenchError`. So
    does a cell that fails, once all the others are stored.
    """
    return _carry_out(runner.run, method, options)


def tune(method: Methods | None = None, **options: Any) -> pd.DataFrame:
    """Score each point of `grid` and each `backbone` on validation classes, and only the winners on test classes.

    It takes `run`'s options, prints the ranking to stderr, and returns `run`'s rows for the winners.
    """
    return _carry_out(tuning.tune, method, options)


def _carry_out(work: Callable[[Study], runner.Outcome], method: Methods | None, given: dict[str, Any]) -> pd.DataFrame:
    with warning_once(), quietly(bool(given.get("quiet"))):
        study = Study.parse(method=method, **given)
        with quietly(study.options.quiet):
            outcome = work(study)
    outcome.raise_failures()
    return cell_frame(gather(outcome.results.values()))


vars(run)["__signature__"] = vars(tune)["__signature__"] = Signature(
    [Parameter("method", Parameter.POSITIONAL_OR_KEYWORD, default=None)]
    + [
        Parameter(key, Parameter.KEYWORD_ONLY, default=None if one.default == () else one.default)
        for key, one in STUDY_FIELDS.items()
        if key != "method"
    ]
)


def load_results(
    results: PathLike | Sequence[PathLike] = "results", *, level: str = "cell", recursive: bool = False
) -> pd.DataFrame:
    """The stored results, with a row for each "cell", "class", "episode" or "query". docs/formats.md has the columns.

    `results` is a folder, or a list of them. In the finer levels, `cell` is the row number at the "cell" level.
    """
    frame_of = _LEVELS[choose("level", level, _LEVELS)]
    return frame_of(gather(Folders.of(results, recursive).results()))


def table(
    results: PathLike | Sequence[PathLike] = "results",
    *,
    format: str = "text",
    method: Any = (),
    dataset: Any = (),
    split: Any = (),
    protocol: Any = (),
    shots: Any = (),
    over: str | None = None,
    ranks: bool = False,
    paper: str | None = None,
    recursive: bool = False,
    rename: Mapping[str, str] | Sequence[str] | str = (),
    notes: str = FEW,
    **style: Any,
) -> str:
    """What `fsbench table` prints with the same options.

    `style` takes `std`, `decimals`, `mean`, `ablation`, `caption`, `latex_caption`, `label` and `width`.
    """
    renamed = [f"{old}={new}" for old, new in rename.items()] if isinstance(rename, Mapping) else _texts(rename)
    look = Style(notes=choose("amount of notes", notes, (FEW, ALL, NONE)), rename=renamed, **style)
    facets = {"method": method, "dataset": dataset, "split": split, "protocol": protocol, "shots": shots}
    name, scope = choose("format", format, FORMATS), over and choose("scope", over, SCOPES)
    return stored_table(
        name, ranks, paper, scope, results, recursive, look, **{key: _texts(one) for key, one in facets.items()}
    )


def compare(
    a: PathLike,
    b: PathLike,
    results: PathLike | Sequence[PathLike] = "results",
    *,
    dataset: Any = (),
    split: Any = (),
    shots: Any = (),
    over: str | None = None,
    recursive: bool = False,
) -> pd.DataFrame:
    """The paired differences, with the columns of `fsbench compare A B --format csv`."""
    facets = {"dataset": _texts(dataset), "split": _texts(split), "shots": _texts(shots)}
    scope = over and choose("scope", over, SCOPES)
    found = stored_comparison(os.fspath(a), os.fspath(b), results, recursive, scope, Style(), **facets)
    advise(found.cautions)
    return pd.DataFrame(found.records)


def _texts(given: Any) -> list[str]:
    return list(map(str, given if isinstance(given, list | tuple | range) else [] if given is None else [given]))
