"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fsbench import runner
from fsbench.core.names import choose
from fsbench.methods.base import Method
from fsbench.plan.options import DEFAULT_DATASETS, Options
from fsbench.results.cells import Cell, gather
from fsbench.results.store import ResultStore

PathLike = str | os.PathLike[str]


def run(
    method: str | type[Method] | Sequence[str | type[Method]],
    *,
    dataset: Any = DEFAULT_DATASETS,
    split: str = "test",
    ways: int | None = None,
    shots: int | str | Sequence[int] | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    episodes_from: PathLike | None = None,
    seeds: int | str | Sequence[int] | None = None,
    episode_seed: int = 0,
    sampler: str = "fixed",
    max_ways: int | None = None,
    max_support: int | None = None,
    max_queries: int | None = None,
    protocol: str | Sequence[str] | None = None,
    fixed_from: Any = None,
    fixed_size: int | None = None,
    fixed_seeds: int | str | Sequence[int] | None = None,
    train_on: Any = None,
    preset: str | None = None,
    backbone: PathLike | None = None,
    image_size: int | None = None,
    checkpoint: PathLike | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,
    no_control: bool = False,
    backbone_trained_on: Any = None,
    checkpoint_trained_on: Any = None,
    data: PathLike | None = None,
    class_split: str | Sequence[float] | None = None,
    class_split_seed: int = 0,
    skip_unreadable: bool = False,
    results: PathLike = "results",
    device: str = "auto",
    jobs: int | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Train where needed, evaluate and store, as `fsbench run` does with the same options and defaults.

    Lists may be Python lists or text with commas. Returns a row for each cell, with the columns of
    `fsbench table --format csv`. Bad input raises `FsbenchError`. So does a cell that fails, once all
    the others are stored.
    """
    outcome = runner.run(Options.parse(**locals()))
    outcome.raise_failures()
    return _cell_frame(gather(outcome.results.values()))


def load_results(results: PathLike = "results", *, level: str = "cell") -> pd.DataFrame:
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
