"""Intervals, paired differences, Holm's correction and ranks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fsbench.stats.jackknife import Variances

ALPHA = 0.05
POWER = 0.8
# What a verdict holds for: these very episodes, new images of these classes, or new classes.
SCOPES = EPISODES, IMAGES, CLASSES = "episodes", "images", "classes"
Scores = NDArray[np.float64]  # [R,E]: R repeats, such as training seeds or fixed sets, each on the same E episodes


@dataclass(frozen=True)
class Difference:
    """A mean difference. Each of its `parts` is one source's variance of that mean, and its degrees of freedom.

    Every source gets its own t quantile, and the half-widths add in squares (Banerjee, 1961). Welch's
    pooled degrees of freedom would raise too many false alarms with two or three seeds.
    """

    mean: float
    parts: tuple[tuple[float, int], ...]
    repeats: int = 0  # how many of the parts, at the end, are those of training runs

    @property
    def ci95(self) -> float | None:
        """None where nothing varies that could give one, as with a single episode."""
        return self.half_width_at(ALPHA) if self.parts else None

    @property
    def p_value(self) -> float:
        return self._level_that_reaches(abs(self.mean))

    def is_significant(self, level: float) -> bool:
        return bool(self.parts) and abs(self.mean) > self.half_width_at(level)

    def p_below(self, bound: float) -> float:
        """One-sided: small if the true difference is below `bound`."""
        tail = self._level_that_reaches(abs(self.mean - bound)) / 2
        return tail if self.mean < bound else 1 - tail

    def over(self, scope: str, variances: Variances) -> "Difference":
        """The same difference, for new images or classes. The episodes' part comes first, and it grows."""
        (variance, degrees), *repeats = self.parts
        added = variances.images if scope == IMAGES else variances.classes
        if added is None:
            return Difference(self.mean, ())
        degrees = degrees if scope == IMAGES else min(degrees, variances.class_count - 1)
        return Difference(self.mean, ((variance + added, degrees), variances.queries, *repeats), len(repeats))

    def detectable_drop(self, tolerance: float, level: float, queries: int) -> float | None:
        """The drop, in points, that `p_below(-tolerance)` would put under `level` with the chance `POWER`.

        Unchanged answers show no variance, so it is at least that of a drop that strikes the queries at random.
        """
        if not self.parts:
            return None
        (variance, degrees), *repeats = self.parts
        drop = tolerance
        for _ in range(20):  # the variance depends a little on the drop
            struck = min(max(drop, 100 / queries), 50)
            noisy = Difference(0, ((max(variance, struck * (100 - struck) / queries), degrees), *repeats))
            drop = tolerance + noisy.half_width_at(2 * level) + noisy.half_width_at(2 * (1 - POWER))
        return min(drop, 100.0)

    def half_width_at(self, level: float) -> float:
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
        if self.half_width_at(high) >= distance:
            return high
        if self.half_width_at(low) <= distance:
            return low
        from scipy.optimize import brentq

        def excess(log_level: float) -> float:
            return math.log(self.half_width_at(math.exp(log_level)) / distance)

        # A little wider, so that rounding in exp cannot put both ends on one side.
        return math.exp(brentq(excess, math.log(low) - 1e-6, min(math.log(high) + 1e-6, -1e-15), xtol=1e-8))


def half_width(variance: float, degrees: int) -> float:
    """Of Student's 95% interval."""
    return -float(special.stdtrit(degrees, ALPHA / 2)) * math.sqrt(variance)


def episode_interval(scores: NDArray[np.float64]) -> float | None:
    """The 95% half-width of the mean of the episodes' `scores` [E]. One episode has none."""
    return half_width(float(scores.var(ddof=1)) / len(scores), len(scores) - 1) if len(scores) > 1 else None


def interval(variances: Variances, scope: str) -> float | None:
    """Of one accuracy, for new images or classes."""
    return Difference(0, ((variances.episodes, variances.episode_count - 1),)).over(scope, variances).ci95


def mean_difference(by_dataset: Sequence[Sequence[Difference]]) -> Difference:
    """The mean over all these cells. Datasets are independent.

    A dataset's cells share its images, and all cells may share their training runs. Those parts are taken to move
    together, which can only widen the interval.
    """
    every = [one for alike in by_dataset for one in alike]

    def together(parts: Iterable[Sequence[tuple[float, int]]]) -> list[tuple[float, int]]:
        sources = [list(filter(None, source)) for source in zip_longest(*parts)]
        return [
            ((sum(math.sqrt(part) for part, _ in source) / len(every)) ** 2, min(degrees for _, degrees in source))
            for source in sources
        ]

    own = [
        part for alike in by_dataset for part in together(one.parts[: len(one.parts) - one.repeats] for one in alike)
    ]
    runs = together(one.parts[len(one.parts) - one.repeats :] for one in every)
    return Difference(fmean(one.mean for one in every), (*own, *runs) if all(one.parts for one in every) else ())


def difference(first: Scores, second: Scores) -> Difference:
    """`first` less `second`, paired by episode. Their repeats are independent, and may differ in number."""
    return _from_means(first.mean(axis=0) - second.mean(axis=0), first.mean(axis=1), second.mean(axis=1))


def matched_difference(first: Scores, second: Scores) -> Difference:
    """The same where the repeats are paired too, as the seeds of two versions of one method are."""
    return _from_means((first - second).mean(axis=0), (first - second).mean(axis=1))


def _from_means(by_episode: NDArray[np.float64], *by_repeat: NDArray[np.float64]) -> Difference:
    sources = [means for means in (by_episode, *by_repeat) if len(means) > 1 and len(by_episode) > 1]
    parts = tuple((float(means.var(ddof=1)) / len(means), len(means) - 1) for means in sources)
    return Difference(
        round(float(by_episode.mean()), 10), parts, len(parts[1:])
    )  # equal scores must not differ by rounding


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, below a level, the chance of any false alarm among them all is at most that level."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return adjusted


def holm_levels(p_values: Sequence[float]) -> list[float]:
    """The level at which Holm's procedure tests each. At that level an interval excludes 0 where `holm` rejects."""
    levels, remaining = [ALPHA] * len(p_values), len(p_values)
    for place in sorted(range(len(p_values)), key=p_values.__getitem__):
        levels[place] = ALPHA / remaining
        remaining -= p_values[place] < levels[place]
    return levels


def significant(differences: Sequence[Difference]) -> list[bool]:
    """As `holm` finds at `ALPHA`, but without solving for each p, which is slow."""
    found = [False] * len(differences)
    while remaining := found.count(False):
        found = [
            before or one.is_significant(ALPHA / remaining) for before, one in zip(found, differences, strict=True)
        ]
        if found.count(False) == remaining:
            break
    return found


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
