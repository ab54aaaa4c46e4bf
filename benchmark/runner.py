"""Carrying out a plan. Only what has no stored result is computed, and only then does torch load."""

from __future__ import annotations

import platform
import shutil
import time
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from fsbench.core.cache import cache_root
from fsbench.core.device import describe_hardware, select_device
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, require_writable
from fsbench.leakage import judge
from fsbench.plan.options import Options
from fsbench.plan.planning import Trial, plan_run, plan_training
from fsbench.plan.recipe import UNDECLARED, Recipe
from fsbench.results.record import Predictions, Result
from fsbench.results.store import ResultStore

if TYPE_CHECKING:
    import torch

    from fsbench.models import ReadyModel

_RECORDED_PACKAGES = ("fsbench", "torch", "torchvision", "timm", "numpy", "pillow")


def run(options: Options) -> list[Result]:
    """The results that `options` asks for, stored ones and new ones."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    recipes, trials = plan_run(options)
    store = ResultStore(options.results)
    wanted = [(recipe, seed, trial) for recipe in recipes for seed in recipe.seeds for trial in trials]
    results = [store.find(recipe.describe(), trial.describe(), seed) for recipe, seed, trial in wanted]
    missing = [place for place, result in enumerate(results) if result is None]
    if missing:
        from fsbench.models import obtain

        require_writable(options.results, "--results")
        device = select_device(options.device)
        _check_before_training([wanted[place] for place in missing], device)
        loaded_for, model = None, None
        for place in missing:
            recipe, seed, trial = wanted[place]
            if model is None or loaded_for != (id(recipe), seed):
                model = None  # frees the last model before the next is built
                loaded_for, model = (id(recipe), seed), obtain(recipe, seed, device)
            results[place] = result = _score(recipe, model, seed, trial)
            store.add(result)
    return [result for result in results if result]


def train(options: Options, output: Path | None, overwrite: bool) -> Path:
    """Train one model, unless the cache has it, and return its checkpoint's path."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    recipe = plan_training(options)
    if output:
        require_writable(output.parent, "--output")
        if output.is_dir() or (output.exists() and not overwrite):
            raise InputError(f"{output} exists. Choose another --output, or replace a file with --overwrite.")
    from fsbench.models import obtain

    stored = obtain(recipe, recipe.seeds[0], select_device(options.device)).file
    if stored is None:
        raise InputError(f"{recipe.configuration.method.name}'s state_dict returned nothing to store.")
    if output is None:
        return stored
    with atomic_path(output) as partial:
        shutil.copyfile(stored, partial)
    return output


def _check_before_training(work: list[tuple[Recipe, int, Trial]], device: torch.device) -> None:
    """A later method's bad weights, or a broken test image, must not surface after hours of training."""
    recipes = list({id(recipe): recipe for recipe, _, _ in work}.values())
    for recipe in recipes[1:]:
        recipe.configuration.build(device, 0)
    for trial in {id(trial): trial for recipe, _, trial in work if recipe.training}.values():
        trial.split.data.images.select(trial.episodes.used_images()).verify()


def _score(recipe: Recipe, model: ReadyModel, seed: int, trial: Trial) -> Result:
    from fsbench.evaluation import evaluate

    described, test = recipe.describe(), trial.describe()
    started = time.monotonic()
    label = f"{described.method} on {test.dataset}, {test.shots}-shot"
    model.method._cross_domain = test.dataset not in described.train_on
    answers = evaluate(model.method, trial.episodes, seed, model.features_key, label)
    verdict = judge(model.lineage, trial.split)
    provenance = {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - started, 2),
        "hardware": describe_hardware(model.method.device),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
        "changed_settings": sorted(recipe.configuration.replaced),
        "classes": len(trial.split.data.sizes),
        "images": len(trial.split.data),
        "duplicates_left_out": trial.split.duplicates_left_out,
        "lineage": [f"{source.role} on {source.dataset}" for source in model.lineage],
        "training": asdict(model.report) if model.report else None,
    }
    selected_on = model.report.selected_on if model.report else UNDECLARED if recipe.checkpoint else ""
    predictions = Predictions.pack(answers.predicted, answers.true)
    return Result(described, test, seed, selected_on, verdict.status, verdict.reason, provenance, predictions)
