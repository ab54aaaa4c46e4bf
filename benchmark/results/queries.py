"""Looking inside a score: each query's image and classes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.results.cells import Cell
from fsbench.results.draws import Draws
from fsbench.results.record import Result, damaged
from fsbench.results.scopes import refusal
from fsbench.results.side_files import Names, read_names


@dataclass(frozen=True)
class Queries:
    """A cell's scored queries, those of each seed in turn. Images are positions in the split."""

    names: Names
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


def names_of(cell: Cell) -> Names | None:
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
