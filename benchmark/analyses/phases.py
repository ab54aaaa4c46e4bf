"""The CAMeLU paper's Appendix A.8: a logistic fit to a validation curve, and the three phases that it implies."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

_SHARE_OF_FASTEST_GROWTH = 0.2
_LEAST_VARIANCE_EXPLAINED = 0.8
_RISE_IN_DEVIATIONS = 4
FEWEST_POINTS = 6


@dataclass(frozen=True)
class Logistic:
    """low + (high - low) / (1 + exp(-rate (x - middle)))."""

    low: float
    high: float
    rate: float
    middle: float

    @classmethod
    def fit(cls, steps: ArrayLike, values: ArrayLike, noise: float = 0) -> Self | None:
        """None for a curve that is too short, that a logistic does not describe, or that rises by no more than noise.

        `noise` is what sampling alone could add to a difference of two values. Their scatter about the fit counts too.
        """
        x, y = np.asarray(steps, dtype=float), np.asarray(values, dtype=float)
        if len(x) < FEWEST_POINTS or not np.ptp(y):
            return None
        span = np.ptp(x)
        bounds = [-np.inf, -np.inf, 0, x[0] - span], [np.inf, np.inf, np.inf, x[-1] + span]
        fits = [
            optimize.least_squares(
                lambda guess: cls(*guess)(x) - y, [y[0], y[-1], 15 / span, middle], bounds=bounds, x_scale="jac"
            )
            for middle in np.quantile(x, [0.1, 0.3, 0.5, 0.8])
        ]
        best = min(fits, key=lambda found: found.cost)
        curve = cls(*best.x.tolist())
        explained = 1 - 2 * best.cost / (len(y) * y.var())
        first, last = curve(x[[0, -1]])
        scatter = math.sqrt(2 * best.cost / (len(y) - len(best.x)))
        rises = last - first > max(noise, _RISE_IN_DEVIATIONS * scatter)
        return curve if rises and explained >= _LEAST_VARIANCE_EXPLAINED else None

    def __call__(self, steps: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(self.low + (self.high - self.low) * special.expit(self.rate * (steps - self.middle)))

    @property
    def boundaries(self) -> tuple[float, float]:
        """Where learning and generalisation begin: the two points at which the slope is a fifth of its greatest."""
        reach = 2 * math.acosh(_SHARE_OF_FASTEST_GROWTH**-0.5) / self.rate
        return self.middle - reach, self.middle + reach
