"""Validation accuracy in training, with its logistic fit and its three phases (CAMeLU's Figures 2 and 7)."""

import math
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

from fsbench.config import cell_key
from fsbench.core.cache import cached_json, digest
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.scan import require_readable
from fsbench.evaluate import configure, evaluate
from fsbench.loaded import LoadedModel
from fsbench.methods.api.settings import TrainingSettings
from fsbench.options import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.report.charts import panels
from fsbench.report.escaping import plot_text
from fsbench.stats.intervals import episode_interval
from fsbench.storage.predictions import episode_means
from fsbench.training import fit

_SHARE_OF_FASTEST_GROWTH = 0.2
_LEAST_VARIANCE_EXPLAINED = 0.8
_RISE_IN_DEVIATIONS = 4
FEWEST_POINTS = 6
Score = tuple[float, float]  # an accuracy, and its 95% half-width over episodes
_PHASES = {"memorisation": "#fde9d9", "learning": "#fff8cc", "generalisation": "#e2f2e0"}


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


def plot_curves(options: Options, points: int) -> Figure:
    """A row for each method, and a column for each dataset and number of shots."""
    models, episode_sets = plan_run(options)
    for model in models:
        name = model.name
        if not (model.training and isinstance(model.settings, TrainingSettings) and model.settings.steps):
            raise InputError(f"A curve needs a method that trains with context.train, and {name} takes no such step.")
        if len(model.seeds) > 1:
            raise InputError("A curve follows one training run, so --seeds takes one value.")
        if reason := next(filter(None, (why_not_applicable(model, episode_set) for episode_set in episode_sets)), None):
            raise InputError(f"Cannot follow {name}: {reason}.")
    for episode_set in episode_sets:
        require_readable(episode_set.split.data.images)

    figure, grid = panels(len(models), len(episode_sets))
    for model, row in zip(models, grid, strict=True):
        keys = [cell_key(model.config(episode_set.split), episode_set.config) for episode_set in episode_sets]
        measure = partial(follow, model, episode_sets, options.device, points)
        measured = cached_json("curves", digest(keys, model.seeds, points, "on the scored queries"), measure)
        steps, curves = np.array([step for step, _ in measured]), np.array([scores for _, scores in measured])
        for axes, episode_set, (accuracies, intervals) in zip(
            row, episode_sets, curves.transpose(1, 2, 0), strict=True
        ):
            test = episode_set.config
            heading = f"{model.spec.title} on {test.dataset} ({test.split}), {test.task}"
            axes.set_title(f"{plot_text(heading)}\n{_draw(axes, steps, accuracies, intervals)}", fontsize="medium")
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=len(entries))
    return figure


def follow(model: Model, episode_sets: list[EpisodeSet], device: str, points: int) -> list[tuple[int, list[Score]]]:
    """Trains the model once more. Each row is a step, and each set's score at it."""
    assert model.training is not None
    model.training.require_readable(model.traits)
    settings = replace(model.settings, validate_every=math.ceil(model.settings.steps / points), keep_best=False)
    instance, rows = LoadedModel.build(replace(model, settings=settings), model.seeds[0], select_device(device)), []

    def score(episode_set: EpisodeSet) -> Score:
        configure(instance, episode_set.split)
        answers = evaluate(instance, episode_set.episodes, "Validating", episode_set.fixed)
        scored = None if episode_set.unscored is None else ~episode_set.unscored
        means = episode_means(answers.predicted == answers.true, answers.counts, scored)
        interval = episode_interval(means)
        return float(means.mean()), 100 if interval is None else interval

    def measure(step: int, selects: bool) -> list[float]:
        if selects:
            raise InputError(f"{model.name} calls context.validate() itself, so its training cannot be followed.")
        rows.append((step, list(map(score, episode_sets))))
        return [accuracy for accuracy, _ in rows[-1][1]]

    with tempfile.TemporaryDirectory() as folder:
        fit(instance, Path(folder), measure)
    if not rows:
        raise InputError(f"{model.name} does not call context.train with its own settings, so it has no curve.")
    return rows


def _draw(axes: Axes, steps: np.ndarray, accuracies: np.ndarray, intervals: np.ndarray) -> str:
    """Returns a line about the phases."""
    gains = accuracies - accuracies[0]
    axes.plot(steps, gains, "o", markersize=3.5, label="measured")
    axes.set(
        xlim=(0, steps[-1] * 1.02), xlabel="Step", ylabel=f"Points above the first accuracy ({accuracies[0]:.1f}%)"
    )
    curve = Logistic.fit(steps, gains, noise=math.hypot(intervals[0], intervals[-1]))
    if curve is None:
        return "No logistic rise beyond the noise, so no phases"
    fine = np.linspace(steps[0], steps[-1], 300)
    axes.plot(fine, curve(fine), color="C3", label="logistic fit")
    if not any(steps[0] <= step <= steps[-1] for step in curve.boundaries):
        return "No phase begins within the measured steps"
    edges = np.clip([0, *curve.boundaries, np.inf], 0, steps[-1] * 1.02)
    for (phase, colour), start, end in zip(_PHASES.items(), edges, edges[1:], strict=False):
        if start < end:
            axes.axvspan(start, end, color=colour, zorder=0, label=phase)
    begins = [f"{step:.0f}" if steps[0] <= step <= steps[-1] else "outside" for step in curve.boundaries]
    return f"Learning begins: {begins[0]}. Generalisation: {begins[1]}"
