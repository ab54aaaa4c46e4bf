"""The models and trials that an analysis looks at."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.evaluation import shared_features
from fsbench.models import ReadyModel, obtain
from fsbench.options.groups import Options
from fsbench.plan.applicability import obstacle
from fsbench.plan.planning import named_methods, plan_run, recipes_for
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial

Objection = Callable[[Recipe, Trial], str | None]


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    model: ReadyModel
    trial: Trial

    @property
    def title(self) -> str:
        return self.recipe.configuration.method.title

    @property
    def seed(self) -> int:
        return self.recipe.seeds[0]

    def features(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Features [P,D] and class numbers [P] of the images in the trial's episodes."""
        data, used, model = self.trial.split.data, self.trial.episodes.used_images(), self.model
        features = shared_features(model.method, data.images, used, self.seed, model.features_key, self.trial.fixed)
        return features.flatten(1).cpu().double().numpy(), data.labels[used]


def subjects(options: Options, objection: Objection) -> Iterator[Subject]:
    """Each model with each dataset. Every `objection` is heard before any training."""
    recipes, trials = plan_run(options)
    if len(trials) > len({trial.split for trial in trials}) or len(recipes[0].seeds) > 1:
        raise InputError(
            "This analysis takes one value each of --shots, --seeds, --protocol and the fixed set's options."
        )
    for recipe in recipes:
        for trial in trials:
            if reason := obstacle(recipe, trial) or objection(recipe, trial):
                raise InputError(f"Cannot analyse {recipe.configuration.method.name}: {reason}.")
    for recipe in recipes:
        model = obtain(recipe, recipe.seeds[0], select_device(options.execution.device))
        for trial in trials:
            model.method._cross_domain = trial.split.dataset not in recipe.describe().train_on
            yield Subject(recipe, model, trial)


def untrained_with_data(options: Options) -> list[tuple[Recipe, Any]]:
    """Each recipe, with what its `fit` would receive. No episodes are needed."""
    library, found = options.data.library(), []
    for recipe in recipes_for(
        named_methods(options.model.method), options, library, library.open(options.episodes.dataset[0])
    ):
        if recipe.training is None:
            raise InputError(f"{recipe.configuration.method.name} does not train here, so it has no training tasks.")
        recipe.configuration.check([])
        recipe.training.require_readable(recipe.configuration)
        found.append((recipe, recipe.training.view(recipe.configuration)[0]))
    return found


def needs_shared_features(recipe: Recipe, trial: Trial) -> str | None:
    cls = recipe.configuration.method.cls
    if not (cls.frozen_backbone or cls._overrides("embed")):
        return "it has no features of its own"
    if recipe.configuration.adapts and trial.fixed is None:
        return "its features change with each task under the standard protocol; use --protocol azs-1 or azs-2"
    return None


def describe_protocol(trial: Trial) -> str:
    if trial.fixed is None:
        return trial.protocol
    return f"{trial.protocol} from {trial.fixed.info.source}, set {trial.fixed.info.seed}"
