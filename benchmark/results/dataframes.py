"""Stored cells as DataFrames, at each level of detail."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.results.cells import Cell
from fsbench.results.queries import Queries, labels_of, names_of, predicted_classes
from fsbench.results.record import Result, damaged

_NAMED = ("image", "image_id", "true_class", "predicted_class")


def cell_frame(cells: Sequence[Cell]) -> pd.DataFrame:
    figures = ("accuracy", "ci95", "std", "ci95_images", "ci95_classes", "normalised_accuracy", "normalised_ci95")
    return pd.DataFrame([cell.row() for cell in cells]).astype(dict.fromkeys(figures, float))


def class_frame(cells: Sequence[Cell]) -> pd.DataFrame:
    return _joined(cells, lambda cell: [pd.DataFrame(Queries.of(cell, 'level="class"').by_class())])


def episode_frame(cells: Sequence[Cell]) -> pd.DataFrame:
    def of_run(run: Result) -> pd.DataFrame:
        episodes = np.arange(run.test.episodes)
        return pd.DataFrame({"seed": run.seed, "episode": episodes, "accuracy": run.episode_accuracies})

    return _joined(cells, lambda cell: list(map(of_run, cell.runs)))


def query_frame(cells: Sequence[Cell]) -> pd.DataFrame:
    frame = _joined(cells, lambda cell: list(map(_queries, cell.runs)))
    if unnamed := frame.cell[frame.image.isna()].nunique():
        logger.warning(
            f"Images and classes have no names in {unnamed} of the cells: those are in result format 1, or were "
            "copied without their side files. Repeat their run with --rescore."
        )
    return frame


def _queries(run: Result) -> pd.DataFrame:
    assert run.predictions
    alone = Cell((run,))
    counts, draws, names = run.predictions.counts(run.test.episodes), alone.draws, names_of(alone)
    predicted, true = labels_of(run, draws)
    columns: dict[str, Any] = {
        "seed": run.seed,
        "episode": np.arange(len(counts)).repeat(counts),
        "query": np.arange(run.total) - (np.cumsum(counts) - counts).repeat(counts),
        "predicted": predicted,
        "true": true,
        "scored": alone.scored,
    }
    columns |= dict.fromkeys(_NAMED, None)
    if draws and names:
        texts = names.images, names.ids, names.classes, names.classes
        places = draws.query, draws.query, draws.query_classes, predicted_classes(run, draws)
        columns |= {key: np.array(text, dtype=object)[at] for key, text, at in zip(_NAMED, texts, places, strict=True)}
    try:
        return pd.DataFrame(columns | {"confidence": run.predictions.confidences(run.total)})
    except ValueError as error:
        raise damaged(run.file, error) from error


def _joined(cells: Sequence[Cell], frames_of: Callable[[Cell], list[pd.DataFrame]]) -> pd.DataFrame:
    frames = []
    for number, cell in enumerate(cells):
        test = cell.test
        names = {"cell": number, "method": cell.model.method, "dataset": test.dataset, "protocol": test.protocol}
        names |= {"ways": test.ways, "shots": test.shots, "fingerprint": test.fingerprint}
        frames += [pd.DataFrame(names | dict(frame.items())) for frame in (frames_of(cell) if cell.applicable else ())]
    if not frames:
        raise InputError("None of these cells has a score.")
    return pd.concat(frames, ignore_index=True)
