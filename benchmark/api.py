"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fsbench import runner
from fsbench.core.log import quietly
from fsbench.core.names import choose
from fsbench.methods.api.method import Method
from fsbench.options.groups import OPTIONS, Options
from fsbench.results.cells import Cell, gather
from fsbench.results.store import ResultStore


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
    return _cell_frame(gather(outcome.results.values()))


vars(run)["__signature__"] = Signature(
    [Parameter("method", Parameter.POSITIONAL_OR_KEYWORD)]
    + [Parameter(key, Parameter.KEYWORD_ONLY, default=one.default) for key, one in OPTIONS.items() if key != "method"]
)


def load_results(results: str | os.PathLike[str] = "results", *, level: str = "cell") -> pd.DataFrame:
    """The stored results, with a row for each "cell", each "episode" or each "query".

    The finer levels add `seed` and `episode`, and then `accuracy`, or `query`, `predicted`, `true` and
    `scored`. Their `cell` column is the row number at the "cell" level.
    """
    level = choose("level", level, ["cell", "episode", "query"])
    cells = gather(ResultStore(Path(results).expanduser()).read_all())
    if level == "cell":
        return _cell_frame(cells)
    frames = []
    for number, cell in enumerate(cells):
        names = {key: cell.row()[key] for key in ("method", "dataset", "protocol", "ways", "shots", "fingerprint")}
        for result in cell.runs:
            if result.predictions is None:
                continue
            counts, predicted, true = result.predictions.unpack()
            episodes = np.arange(len(counts))
            columns: dict[str, Any] = {"episode": episodes, "accuracy": result.episode_accuracies}
            if level == "query":
                columns = {
                    "episode": episodes.repeat(counts),
                    "query": np.concatenate([np.arange(count) for count in counts]),
                    "predicted": predicted.astype(np.int64),
                    "true": true.astype(np.int64),
                    "scored": result.predictions.scored(),
                }
            frames.append(pd.DataFrame({"cell": number, **names, "seed": result.seed, **columns}))
    return pd.concat(frames, ignore_index=True)


def _cell_frame(cells: list[Cell]) -> pd.DataFrame:
    return pd.DataFrame([cell.row() for cell in cells]).astype({"accuracy": float, "ci95": float, "std": float})
