"""A model's mean over datasets at one number of shots, with which the all-way papers sum up a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from fsbench.core.names import group_by
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import paired_difference
from fsbench.stats.intervals import Difference, mean_difference


@dataclass(frozen=True)
class Mean:
    """Of a cell for each dataset, without weights. One cell is its own mean."""

    cells: tuple[Cell, ...]

    @property
    def accuracy(self) -> float:
        return fmean(cell.accuracy for cell in self.cells)

    def interval(self, scope: str) -> float | None:
        """For these datasets, and not for new ones."""
        if len(self.cells) == 1:
            return self.cells[0].interval(scope)
        return mean_difference([[cell.spread(scope)] for cell in self.cells]).ci95

    def less(self, other: "Mean", scope: str) -> Difference:
        return mean_difference(
            [[paired_difference(*pair, scope)] for pair in zip(self.cells, other.cells, strict=True)]
        )


def averaged_columns(columns: Sequence[Cell]) -> dict[int, list[int]]:
    """From a cell of each column to the columns behind each mean, by shots. Every mean is over the same datasets."""
    places = [place for place, cell in enumerate(columns) if cell.test.sampler == AllWaySampler.name]
    datasets = sorted({columns[place].test.dataset for place in places})
    by_shots = group_by(places, lambda place: columns[place].test.shots or 0)
    return {
        shots: alike
        for shots, alike in sorted(by_shots.items())
        if len(datasets) > 1 and sorted(columns[place].test.dataset for place in alike) == datasets
    }


def mean_of(cells: Sequence[Cell | None]) -> Mean | None:
    """None unless all have a score."""
    scored = tuple(cell for cell in cells if cell and cell.applicable)
    return Mean(scored) if len(scored) == len(cells) else None
