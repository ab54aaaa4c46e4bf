"""Inside a score: each query's image and classes, and stored cells as DataFrames at each level of detail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import refusal
from fsbench.storage.results import Result, damaged
from fsbench.storage.sampling import Draws
from fsbench.storage.side_files import SplitNames, read_names

_NAMED = ("image", "image_id", "true_class", "predicted_class")


@dataclass(frozen=True)
class Queries:
    """A cell's scored queries, those of each seed in turn. Images are positions in the split."""

    names: SplitNames
    images: NDArray[np.int32]
    true: NDArray[np.int32]  # classes
    predicted: NDArray[np.int32]

    @classmethod
    def of(cls, cell: Cell, wanted: str) -> Self:
        """`wanted` names the command, for the refusal."""
        draws, names = cell.draws, names_of(cell)
        if not (draws and names):
            raise refusal(cell, wanted)
        predicted = [predicted_classes(run, draws)[cell.scored] for run in cell.runs]
        images, true = (np.tile(part[cell.scored], len(cell.runs)) for part in (draws.query, draws.query_classes))
        return cls(names, images, true, np.concatenate(predicted))

    def by_class(self) -> list[dict[str, Any]]:
        """The worst class first. One that no query belongs to is left out."""
        size, wrong = len(self.names.classes), self.true != self.predicted
        asked, missed = np.bincount(self.true, minlength=size), np.bincount(self.true[wrong], minlength=size)
        mistaken_for = commonest(self.true[wrong], self.predicted[wrong])
        records = [
            {
                "class": self.names.classes[number],
                "queries": int(asked[number]),
                "accuracy": float(100 - 100 * missed[number] / asked[number]),
                "mistaken_for": self.names.classes[mistaken_for[number]] if missed[number] else None,
            }
            for number in np.flatnonzero(asked).tolist()
        ]
        return sorted(records, key=lambda record: (record["accuracy"], record["class"]))


def names_of(cell: Cell) -> SplitNames | None:
    return next(filter(None, map(read_names, cell.runs)), None)


def labels_of(result: Result, draws: Draws | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every query's predicted and true label [total]. `draws` are needed unless the result holds the true ones."""
    predictions, total = result.predictions, result.total
    assert predictions and (draws or predictions.true)
    true = draws.query_labels if draws else predictions.true_labels(total).astype(np.int64)
    wrong = predictions.wrong_labels(total)
    return np.where(wrong < 0, true, wrong), true


def predicted_classes(result: Result, draws: Draws) -> NDArray[np.int32]:
    try:
        return draws.classes_labelled(labels_of(result, draws)[0])
    except ValueError as error:
        raise damaged(result.file, error) from error


def commonest(keys: NDArray[np.integer], values: NDArray[np.integer]) -> dict[int, int]:
    """For each key, the value that occurs most often with it."""
    pairs, counts = np.unique(np.stack([keys, values], axis=1), axis=0, return_counts=True)
    return dict(pairs[np.argsort(counts, kind="stable")].tolist())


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
        logger.warning(f"Images and classes have no names in {unnamed} of the cells. `fsbench upgrade` adds them.")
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
