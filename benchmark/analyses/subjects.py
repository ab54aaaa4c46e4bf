"""The models and trials that an analysis looks at."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.methods.api.method import overrides
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_models, plan_run
from fsbench.plan.trials import Trial
from fsbench.scoring.briefing import brief
from fsbench.scoring.evaluation import shared_features
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load


def subjects(options: Options, why_not: Callable[[Model, Trial], str | None]) -> Iterator[tuple[Instance, Trial]]:
    """Each model with each dataset. Every method is checked before any is trained."""
    models, trials = plan_run(options)
    if len(trials) > len({trial.split for trial in trials}) or len(models[0].seeds) > 1:
        raise InputError(
            "This analysis takes one value each of --shots, --seeds, --protocol and the fixed set's options."
        )
    for model in models:
        for trial in trials:
            if reason := why_not_applicable(model, trial) or why_not(model, trial):
                raise InputError(f"Cannot analyse {model.name}: {reason}.")
    for model in models:
        instance = load(model, model.seeds[0], select_device(options.execution.device))
        for trial in trials:
            brief(instance, trial.split)
            yield instance, trial


def episode_features(instance: Instance, trial: Trial) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Features [P,D] and class numbers [P] of the images in the trial's episodes."""
    data, used = trial.split.data, trial.episodes.used_images
    features = shared_features(instance, data.images, used, trial.fixed)
    return features.flatten(1).cpu().double().numpy(), data.labels[used]


def untrained_with_data(options: Options) -> list[tuple[Model, Any]]:
    """Each model, with what its `fit` would receive."""
    found = []
    for model in plan_models(options):
        if model.training is None:
            raise InputError(f"{model.name} does not train here, so it has no training tasks.")
        model.training.require_readable(model.traits)
        found.append((model, model.training_view()[0]))
    return found


def needs_shared_features(model: Model, trial: Trial) -> str | None:
    if not (model.spec.frozen_backbone or overrides(model.spec.load(), "embed")):
        return "it has no features of its own"
    if model.traits.adapts and trial.fixed is None:
        return "its features change with each task under the standard protocol; use --protocol azs-1 or azs-2"
    return None


def describe_protocol(trial: Trial) -> str:
    if trial.fixed is None:
        return trial.protocol
    return f"{trial.protocol} from {trial.fixed.info.source}, set {trial.fixed.info.seed}"
