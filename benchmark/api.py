"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import pandas as pd

from fsbench import runner
from fsbench.core.log import quietly
from fsbench.core.names import choose
from fsbench.methods.api.method import Method
from fsbench.options.groups import OPTIONS, Options
from fsbench.results.cells import gather
from fsbench.results.dataframes import cell_frame, class_frame, episode_frame, query_frame
from fsbench.results.store import ResultStore

_LEVELS = {"cell": cell_frame, "class": class_frame, "episode": episode_frame, "query": query_frame}


def run(method: str | type[Method] | Sequence[str | type[Method]], **options: Any) -> pd.DataFrame:
    """Train where needed, evaluate and store, as `fsbench run` does with the same options and defaults.

    Lists may be Python lists or text with commas. Returns a row for each cell, with the columns of
    `fsbench table --format csv`. Bad input raises `FsbenchError`. So does a cell that fails, once all
    the others are stored.
    """
    parsed = Options.parse(method=method, **options)
    with quietly(parsed.execution.quiet):
        outcome = runner.run(parsed)
    outcome.raise_failures()
    return cell_frame(gather(outcome.results.values()))


vars(run)["__signature__"] = Signature(
    [Parameter("method", Parameter.POSITIONAL_OR_KEYWORD)]
    + [Parameter(key, Parameter.KEYWORD_ONLY, default=one.default) for key, one in OPTIONS.items() if key != "method"]
)


def load_results(results: str | os.PathLike[str] = "results", *, level: str = "cell") -> pd.DataFrame:
    """The stored results, with a row for each "cell", "class", "episode" or "query". docs/formats.md has the columns.

    In the finer levels, `cell` is the row number at the "cell" level.
    """
    frame_of = _LEVELS[choose("level", level, _LEVELS)]
    return frame_of(gather(ResultStore(Path(results).expanduser()).read_all()))
