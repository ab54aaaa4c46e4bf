"""The CAMeLU paper's Figures 2 and 7: accuracy on other datasets while a model trains."""

import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsbench.analyses.phases import Logistic
from fsbench.core.cache import cached_json, digest
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.scan import require_readable
from fsbench.evaluation import evaluate
from fsbench.methods.base import FitContext
from fsbench.methods.runtime.seeding import seeded
from fsbench.models import features_key
from fsbench.options.groups import Options
from fsbench.plan.applicability import obstacle
from fsbench.plan.planning import plan_run
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial
from fsbench.report.escaping import plot_text
from fsbench.report.figures import panels
from fsbench.results.record import cell_key

_PHASES = {"memorisation": "#fde9d9", "learning": "#fff8cc", "generalisation": "#e2f2e0"}


def plot_curves(options: Options, points: int) -> Figure:
    """A row for each method, and a column for each dataset and number of shots."""
    recipes, trials = plan_run(options)
    for recipe in recipes:
        name = recipe.configuration.method.name
        if recipe.training is None or not getattr(recipe.configuration.settings, "steps", 0) or len(recipe.seeds) > 1:
            raise InputError(
                f"A curve needs one training run of a built-in method, and {name} has none here, or several."
            )
        for reason in filter(None, (obstacle(recipe, trial) for trial in trials)):
            raise InputError(f"Cannot follow {name}: {reason}.")
    for trial in trials:
        require_readable(trial.split.data.images)

    figure, grid = panels(len(recipes), len(trials))
    for recipe, row in zip(recipes, grid, strict=True):
        key = digest([cell_key(recipe.describe(), trial.describe()) for trial in trials], recipe.seeds, points)
        steps, *curves = np.array(cached_json("curves", key, partial(_follow, recipe, trials, options, points))).T
        for axes, trial, accuracies in zip(row, trials, curves, strict=True):
            test = trial.describe()
            heading = f"{recipe.configuration.method.title} on {test.dataset} ({test.split}), {test.task}"
            axes.set_title(f"{plot_text(heading)}\n{_draw(axes, steps, accuracies)}", fontsize="medium")
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=len(entries))
    return figure


def _follow(recipe: Recipe, trials: list[Trial], options: Options, points: int) -> list[list[float]]:
    """Trains the model once more. Each row is a step, and then each trial's accuracy at it."""
    assert recipe.training is not None
    total, seed = recipe.configuration.settings.steps, recipe.seeds[0]
    every = math.ceil(total / points)
    settings = replace(recipe.configuration.settings, validate_every=every, keep_best=False)
    configuration = replace(recipe.configuration, settings=settings)
    recipe.training.require_readable(recipe.configuration)
    method, rows = configuration.build(select_device(options.execution.device), seed), list[list[float]]()

    def accuracy(trial: Trial) -> float:
        method._cross_domain = trial.split.dataset not in recipe.describe().train_on
        return evaluate(
            method, trial.episodes, seed, features_key(configuration, None), "Validating", trial.fixed
        ).accuracy

    def measure(selects: bool) -> list[float]:
        rows.append([min(total, every * (len(rows) + 1)), *map(accuracy, trials)])
        return rows[-1][1:]

    with tempfile.TemporaryDirectory() as folder, seeded(seed, "fit"):
        method.fit(
            recipe.training.view(configuration)[0], FitContext(seed, method.device, Path(folder), float, measure)
        )
    return rows


def _draw(axes: Axes, steps: np.ndarray, accuracies: np.ndarray) -> str:
    """Returns a line about the phases."""
    gains = accuracies - accuracies[0]
    axes.plot(steps, gains, "o", markersize=3.5, label="measured")
    axes.set(
        xlim=(0, steps[-1] * 1.02), xlabel="Step", ylabel=f"Points above the first accuracy ({accuracies[0]:.1f}%)"
    )
    curve = Logistic.fit(steps, gains)
    if curve is None:
        return "No rising logistic fits, so there are no phases"
    fine = np.linspace(steps[0], steps[-1], 300)
    axes.plot(fine, curve(fine), color="C3", label="logistic fit")
    edges = np.clip([0, *curve.boundaries, np.inf], 0, steps[-1] * 1.02)
    for (phase, colour), start, end in zip(_PHASES.items(), edges, edges[1:], strict=False):
        axes.axvspan(start, end, color=colour, zorder=0, label=phase)
    begins = [f"{step:.0f}" if steps[0] <= step <= steps[-1] else "outside" for step in curve.boundaries]
    return f"Learning begins: {begins[0]}. Generalisation: {begins[1]}"
