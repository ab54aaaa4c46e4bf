"""The models and trials that an analysis looks at."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.evaluate import configure, shared_features
from fsbench.loaded import LoadedModel
from fsbench.methods.api.method import overrides
from fsbench.options import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_models, plan_run
from fsbench.training import load


def subjects(
    options: Options, why_not: Callable[[Model, EpisodeSet], str | None]
) -> Iterator[tuple[LoadedModel, EpisodeSet]]:
    """Each model with each dataset. Every method is checked before any is trained."""
    models, episode_sets = plan_run(options)
    if len(episode_sets) > len({episode_set.split for episode_set in episode_sets}) or len(models[0].seeds) > 1:
        raise InputError(
            "This analysis takes one value each of --shots, --seeds, --protocol and the fixed set's options."
        )
    for model in models:
        for episode_set in episode_sets:
            if reason := why_not_applicable(model, episode_set) or why_not(model, episode_set):
                raise InputError(f"Cannot analyse {model.name}: {reason}.")
    for model in models:
        instance = load(model, model.seeds[0], select_device(options.device))
        for episode_set in episode_sets:
            configure(instance, episode_set.split)
            yield instance, episode_set


def episode_features(instance: LoadedModel, episode_set: EpisodeSet) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Features [P,D] and class numbers [P] of the images in the set's episodes."""
    data, used = episode_set.split.data, episode_set.episodes.used_images
    features = shared_features(instance, data.images, used, episode_set.fixed)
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


def needs_shared_features(model: Model, episode_set: EpisodeSet) -> str | None:
    if not (model.spec.declared.frozen_backbone or overrides(model.spec.load(), "embed")):
        return "it has no features of its own"
    if model.traits.adapts and episode_set.fixed is None:
        return "its features change with each task under the standard protocol; use --protocol azs-1 or azs-2"
    return None


def describe_protocol(episode_set: EpisodeSet) -> str:
    if episode_set.fixed is None:
        return episode_set.protocol
    return f"{episode_set.protocol} from {episode_set.fixed.info.source}, set {episode_set.fixed.info.seed}"
