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
from fsbench.methods.api.settings import TrainingSettings
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.plan.trials import Trial
from fsbench.report.escaping import plot_text
from fsbench.report.figures import panels
from fsbench.results.predictions import episode_means
from fsbench.results.record import cell_key
from fsbench.results.statistics import episode_interval
from fsbench.scoring.briefing import brief
from fsbench.scoring.evaluation import evaluate
from fsbench.scoring.instance import Instance
from fsbench.scoring.training import fit

Score = tuple[float, float]  # an accuracy, and its 95% half-width over episodes

_PHASES = {"memorisation": "#fde9d9", "learning": "#fff8cc", "generalisation": "#e2f2e0"}


def plot_curves(options: Options, points: int) -> Figure:
    """A row for each method, and a column for each dataset and number of shots."""
    models, trials = plan_run(options)
    for model in models:
        name = model.name
        if not (model.training and isinstance(model.settings, TrainingSettings) and model.settings.steps):
            raise InputError(f"A curve needs a method that trains with context.train, and {name} takes no such step.")
        if len(model.seeds) > 1:
            raise InputError("A curve follows one training run, so --seeds takes one value.")
        if reason := next(filter(None, (why_not_applicable(model, trial) for trial in trials)), None):
            raise InputError(f"Cannot follow {name}: {reason}.")
    for trial in trials:
        require_readable(trial.split.data.images)

    figure, grid = panels(len(models), len(trials))
    for model, row in zip(models, grid, strict=True):
        keys = [cell_key(model.describe(trial.split), trial.describe()) for trial in trials]
        measure = partial(follow, model, trials, options.execution.device, points)
        measured = cached_json("curves", digest(keys, model.seeds, points, "on the scored queries"), measure)
        steps, curves = np.array([step for step, _ in measured]), np.array([scores for _, scores in measured])
        for axes, trial, (accuracies, intervals) in zip(row, trials, curves.transpose(1, 2, 0), strict=True):
            test = trial.describe()
            heading = f"{model.spec.title} on {test.dataset} ({test.split}), {test.task}"
            axes.set_title(f"{plot_text(heading)}\n{_draw(axes, steps, accuracies, intervals)}", fontsize="medium")
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=len(entries))
    return figure


def follow(model: Model, trials: list[Trial], device: str, points: int) -> list[tuple[int, list[Score]]]:
    """Trains the model once more. Each row is a step, and each trial's score at it."""
    assert model.training is not None
    model.training.require_readable(model.traits)
    settings = replace(model.settings, validate_every=math.ceil(model.settings.steps / points), keep_best=False)
    instance, rows = Instance.build(replace(model, settings=settings), model.seeds[0], select_device(device)), []

    def score(trial: Trial) -> Score:
        brief(instance, trial.split)
        answers = evaluate(instance, trial.episodes, "Validating", trial.fixed)
        scored = None if trial.unscored is None else ~trial.unscored
        means = episode_means(answers.predicted == answers.true, answers.counts, scored)
        interval = episode_interval(means)
        return float(means.mean()), 100 if interval is None else interval

    def measure(step: int, selects: bool) -> list[float]:
        if selects:
            raise InputError(f"{model.name} calls context.validate() itself, so its training cannot be followed.")
        rows.append((step, list(map(score, trials))))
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
