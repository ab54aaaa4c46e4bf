"""Carrying out a plan. Only what has no stored result is computed, and only then does torch load."""

from __future__ import annotations

import platform
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsbench.core.cache import cache_root
from fsbench.core.device import describe_hardware, select_device
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, require_free, require_writable
from fsbench.datasets.copies import copies_within_classes
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.scan import require_readable
from fsbench.leakage import judge
from fsbench.plan.applicability import obstacle
from fsbench.plan.options import Options
from fsbench.plan.planning import plan_run, plan_stripping, plan_training
from fsbench.plan.recipe import UNDECLARED, Recipe
from fsbench.plan.request import request_for
from fsbench.plan.trials import Trial
from fsbench.results.record import Predictions, Result
from fsbench.results.store import ResultStore

if TYPE_CHECKING:
    import torch

    from fsbench.evaluation import Answers
    from fsbench.models import ReadyModel

_RECORDED_PACKAGES = ("fsbench", "torch", "torchvision", "timm", "numpy", "pillow")
_FIXED_FEATURES = "Its features are fixed, so the score equals the standard one."

Job = tuple[Recipe, int, Trial]  # the number is the training seed


def run(options: Options) -> list[Result]:
    """The results that `options` asks for, stored ones and new ones."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    return complete(jobs_of(*plan_run(options)), options)


def jobs_of(recipes: list[Recipe], trials: list[Trial]) -> list[Job]:
    return [(recipe, seed, trial) for recipe in recipes for seed in recipe.seeds for trial in trials]


def stored_results(jobs: list[Job], options: Options) -> list[Result | None]:
    store = ResultStore(options.results)
    return [store.find(recipe.describe(), trial.describe(), seed) for recipe, seed, trial in jobs]


def complete(jobs: list[Job], options: Options) -> list[Result]:
    results = stored_results(jobs, options)
    missing = [place for place, result in enumerate(results) if result is None]
    if missing:
        require_writable(options.results, "--results")
        for place, result in zip(missing, compute([jobs[place] for place in missing], options), strict=True):
            results[place] = result
            ResultStore(options.results).add(result)
    return [result for result in results if result]


def train(options: Options, output: Path | None, overwrite: bool) -> Path:
    """Train one model, unless the cache has it, and return its checkpoint's path."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    recipe = plan_training(options)
    if output:
        require_free(output, overwrite)
    from fsbench.models import obtain

    stored = obtain(recipe, recipe.seeds[0], select_device(options.device)).file
    if stored is None:
        raise InputError(f"{recipe.configuration.method.name}'s state_dict returned nothing to store.")
    if output is None:
        return stored
    with atomic_path(output) as partial:
        shutil.copyfile(stored, partial)
    return output


def strip(options: Options, output: Path, overwrite: bool) -> None:
    """Adapt one model to a fixed set, and store it without the parts that adapt."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    recipe, fixed = plan_stripping(options)
    require_free(output, overwrite)
    from fsbench.models import write_stripped

    write_stripped(recipe, fixed, select_device(options.device), output)


def compute(work: list[Job], options: Options) -> Iterator[Result]:
    """A result for each job, in order. Jobs of one model lie together, so that it is loaded once."""
    from fsbench.models import obtain

    device = select_device(options.device)
    _check_before_training([job for job in work if not obstacle(job[0], job[2])], device)
    for _, jobs in groupby(work, key=lambda job: (id(job[0]), job[1])):
        scorer = None
        for recipe, seed, trial in jobs:
            provenance = {
                "changed_settings": sorted(recipe.configuration.replaced),
                "request": request_for(recipe, trial, options),
            }
            if reason := obstacle(recipe, trial):
                note = f"Not applicable: {reason}."
                yield Result(recipe.describe(), trial.describe(), seed, "", "", "", provenance, None, note)
            else:
                scorer = scorer or _Scorer(recipe, obtain(recipe, seed, device), seed)
                yield scorer.score(trial, provenance)


def _check_before_training(work: list[Job], device: torch.device) -> None:
    """A later method's bad weights, or a broken image, must not surface after hours of training."""
    recipes = list({id(recipe): recipe for recipe, _, _ in work}.values())
    for recipe in recipes[1:]:
        recipe.configuration.build(device, 0)
    trials = dict.fromkeys(trial for _, _, trial in work)
    for split in dict.fromkeys(trial.split for trial in trials):
        require_readable(split.data.images)
    for fixed in dict.fromkeys(trial.fixed for trial in trials):
        if fixed and fixed.images:
            require_readable(fixed.images)
    for recipe in recipes:
        if recipe.training:
            recipe.training.require_readable(recipe.configuration)


class _Scorer:
    """Scores one model. Protocols that cannot differ for it share one evaluation."""

    def __init__(self, recipe: Recipe, model: ReadyModel, seed: int) -> None:
        self.recipe, self.model, self.seed = recipe, model, seed
        self.lineage = recipe.lineage(selected=bool(model.report and model.report.selected_on))
        self._answers: dict[tuple[Episodes, str | None], Answers] = {}

    def score(self, trial: Trial, provenance: dict[str, Any]) -> Result:
        model, described, test = self.model, self.recipe.describe(), trial.describe()
        started = time.monotonic()
        model.method._cross_domain = test.dataset not in described.train_on
        answers = self._answer(trial, f"{described.method} on {test.dataset}, {test.task}, {test.protocol}")
        verdict = judge(self.lineage, trial.split)
        return Result(
            described,
            test,
            self.seed,
            model.report.selected_on if model.report else UNDECLARED if self.recipe.checkpoint else "",
            verdict.status,
            verdict.reason,
            self._provenance(trial, time.monotonic() - started) | provenance,
            Predictions.pack(answers.counts, answers.predicted, answers.true, trial.unscored),
            _FIXED_FEATURES if trial.fixed and not self.recipe.configuration.adapts else "",
        )

    def _answer(self, trial: Trial, label: str) -> Answers:
        from fsbench.evaluation import evaluate

        model, fixed = self.model, trial.fixed if self.recipe.configuration.adapts else None
        key = trial.episodes, fixed.info.digest if fixed else None
        if key not in self._answers:
            self._answers[key] = evaluate(model.method, trial.episodes, self.seed, model.features_key, label, fixed)
        return self._answers[key]

    def _provenance(self, trial: Trial, seconds: float) -> dict[str, Any]:
        model, training = self.model, self.recipe.training
        skipped = [item for split in (trial.split, *(training.splits if training else ())) for item in split.skipped]
        return {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(seconds, 2),
            "hardware": describe_hardware(model.method.device),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
            "classes": len(trial.split.data.sizes),
            "images": len(trial.split.data),
            "duplicates_left_out": trial.split.duplicates_left_out,
            "near_copies": len(copies_within_classes(trial.split.data, trial.split.kind)),
            "skipped": list(dict.fromkeys(skipped)),
            "lineage": [f"{source.role} on {source.dataset}" for source in self.lineage],
            "training": asdict(model.report) if model.report else None,
            "fixed_set": asdict(trial.fixed.info) if trial.fixed else None,
        }
