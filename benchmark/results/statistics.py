"""Paired differences, Holm's correction and ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05

Scores = NDArray[np.float64]  # [R,E]: R repeats, such as training seeds or fixed sets, each on the same E episodes


@dataclass(frozen=True)
class Difference:
    """A mean difference. Each of its `parts` is one source's variance of that mean, and its degrees of freedom.

    Every source gets its own t quantile, and the half-widths add in squares (Banerjee, 1961). Welch's
    pooled degrees of freedom would raise too many false alarms with two or three seeds.
    """

    mean: float
    parts: tuple[tuple[float, int], ...]

    @property
    def ci95(self) -> float | None:
        """None with a single episode."""
        return self._half_width(ALPHA) if self.parts else None

    @property
    def p_value(self) -> float:
        return self._level_that_reaches(abs(self.mean))

    def p_below(self, bound: float) -> float:
        """One-sided: small if the true difference is below `bound`."""
        tail = self._level_that_reaches(abs(self.mean - bound)) / 2
        return tail if self.mean < bound else 1 - tail

    def _half_width(self, level: float) -> float:
        return math.hypot(*(special.stdtrit(count, level / 2) * math.sqrt(part) for part, count in self.parts if part))

    def _level_that_reaches(self, distance: float) -> float:
        """The two-sided level whose interval has this half-width."""
        parts = [(part, count) for part, count in self.parts if part]
        if not (distance and self.parts):
            return 1.0
        if not parts:
            return 0.0
        # The answer lies between the t tests that give all the variance the most and the fewest degrees of freedom.
        t = distance / math.sqrt(sum(part for part, _ in parts))
        levels = [max(2 * float(special.stdtr(count, -t)), 1e-100) for _, count in parts]
        low, high = min(levels), max(levels)
        if self._half_width(high) >= distance:
            return high
        if self._half_width(low) <= distance:
            return low
        from scipy.optimize import brentq

        def excess(log_level: float) -> float:
            return math.log(self._half_width(math.exp(log_level)) / distance)

        # A little wider, so that rounding in exp cannot put both ends on one side.
        return math.exp(brentq(excess, math.log(low) - 1e-6, min(math.log(high) + 1e-6, -1e-15), xtol=1e-8))


def difference(first: Scores, second: Scores) -> Difference:
    """`first` less `second`, paired by episode. Their repeats are independent, and may differ in number."""
    return _from_means(first.mean(axis=0) - second.mean(axis=0), first.mean(axis=1), second.mean(axis=1))


def matched_difference(first: Scores, second: Scores) -> Difference:
    """The same where the repeats are paired too, as the seeds of two versions of one method are."""
    return _from_means((first - second).mean(axis=0), (first - second).mean(axis=1))


def _from_means(by_episode: NDArray[np.float64], *by_repeat: NDArray[np.float64]) -> Difference:
    sources = [means for means in (by_episode, *by_repeat) if len(means) > 1 and len(by_episode) > 1]
    parts = tuple((float(means.var(ddof=1)) / len(means), len(means) - 1) for means in sources)
    return Difference(round(float(by_episode.mean()), 10), parts)  # equal scores must not differ by rounding


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, below a level, the chance of any false alarm among them all is at most that level."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted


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
