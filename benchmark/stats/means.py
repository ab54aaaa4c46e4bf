"""A model's mean over several columns of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from fsbench.core.names import group_by
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import paired_difference
from fsbench.stats.intervals import Difference, mean_difference


@dataclass(frozen=True)
class Mean:
    """Of cells, without weights. One cell is its own mean."""

    cells: tuple[Cell, ...]

    @property
    def accuracy(self) -> float:
        return fmean(cell.accuracy for cell in self.cells)

    def interval(self, scope: str) -> float | None:
        """For these datasets, and not for new ones."""
        if len(self.cells) == 1:
            return self.cells[0].interval(scope)
        return self._mean([cell.spread(scope) for cell in self.cells]).ci95

    @property
    def std(self) -> float | None:
        """Over the seeds, if all the cells have the same ones. An untrained method's 0 would pass for stability."""
        if len({tuple(run.seed for run in cell.runs) for cell in self.cells}) > 1 or len(self.cells[0].runs) < 2:
            return None
        by_seed = np.mean([cell.scores.mean(axis=1) for cell in self.cells], axis=0)
        deviation = round(float(by_seed.std(ddof=1)), 9)
        return deviation if deviation or self.cells[0].model.train_on else None

    def less(self, other: "Mean", scope: str) -> Difference:
        return self._mean([paired_difference(*pair, scope) for pair in zip(self.cells, other.cells, strict=True)])

    def _mean(self, each: Sequence[Difference]) -> Difference:
        by_dataset = group_by(range(len(each)), lambda place: self.cells[place].test.dataset)
        return mean_difference([[each[place] for place in places] for places in by_dataset.values()])


def averaged_columns(columns: Sequence[Cell], is_asked: bool = False) -> dict[str, list[int]]:
    """From a cell of each column to the columns behind each mean, by task. Every mean is over the same datasets.

    The all-way papers always have them. If they `is_asked` for and the tasks differ, one mean has every column.
    """
    places = [place for place, cell in enumerate(columns) if is_asked or cell.test.sampler == AllWaySampler.name]
    datasets = sorted({columns[place].test.dataset for place in places})
    by_task = group_by(
        sorted(places, key=lambda at: columns[at].test.shots or 0), lambda at: columns[at].test.tuned_task
    )
    means = {
        task: alike
        for task, alike in by_task.items()
        if len(datasets) > 1 and sorted(columns[place].test.dataset for place in alike) == datasets
    }
    return {"all": places} if is_asked and len(means) < len(by_task) else means


def mean_of(cells: Sequence[Cell | None]) -> Mean | None:
    """None unless all have a score."""
    scored = tuple(cell for cell in cells if cell and cell.applicable)
    return Mean(scored) if len(scored) == len(cells) else None
