"""Ranks and paired differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def tied_ranks(means: Sequence[float], intervals: Sequence[float]) -> list[float]:
    """Meta-Dataset's ranks: the best unranked entry shares a rank with all those within its joint interval."""
    ranks: dict[int, float] = {}
    while len(ranks) < len(means):
        unranked = [entry for entry in range(len(means)) if entry not in ranks]
        best = max(unranked, key=lambda entry: means[entry])
        tied = [
            entry for entry in unranked if means[best] - means[entry] <= math.hypot(intervals[best], intervals[entry])
        ]
        ranks |= dict.fromkeys(tied, len(ranks) + (len(tied) + 1) / 2)
    return [ranks[entry] for entry in range(len(means))]


@dataclass(frozen=True)
class Difference:
    mean: float
    error: float  # the standard error
    freedom: float  # its degrees of freedom

    @property
    def ci95(self) -> float:
        from scipy import special

        return float(special.stdtrit(self.freedom, 0.975)) * self.error


def paired_difference(differences: NDArray[np.float64]) -> Difference:
    """differences [R,E]: R repeats, such as fixed sets, each on the same E episodes.

    Repeats and episodes both count as samples: the variances of their means add, with Welch and
    Satterthwaite's degrees of freedom. That counts the residual twice, so the interval errs wide.
    """
    means = [differences.mean(axis=axis) for axis in (0, 1)]
    parts = [(float(values.var(ddof=1)) / len(values), len(values) - 1) for values in means if len(values) > 1]
    variance = sum(part for part, _ in parts) if differences.shape[1] > 1 else math.nan
    freedom = variance**2 / sum(part**2 / count for part, count in parts) if variance > 0 else math.inf
    return Difference(float(differences.mean()), math.sqrt(variance), freedom)
