"""The keywords of `fsbench.run` that give one cell again. Results record them for `fsbench check`."""

import os
from typing import Any

from fsbench.methods.backbones.pretraining import ROLE
from fsbench.methods.settings import settings_to_json
from fsbench.plan.declarations import CHECKPOINT_ROLE
from fsbench.plan.options import Options
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial


def request_for(recipe: Recipe, trial: Trial, options: Options) -> dict[str, Any] | None:
    """Paths are as they were typed. None if a Python object was among the input."""
    configuration = recipe.configuration
    settings = settings_to_json(configuration.settings)
    roles = recipe.declarations.roles_in(recipe.known_lineage()) if recipe.declarations.by_role else []
    training = recipe.training.datasets if recipe.training else ()
    keywords = {
        "method": configuration.method.spec,
        "dataset": [trial.dataset.spec],
        "split": options.split,
        **_episodes(trial, options),
        **_protocols(recipe, trial, options),
        "train_on": [dataset.spec for dataset in training],
        "preset": configuration.preset,
        "set": {key: settings[key] for key in configuration.replaced},
        "checkpoint": recipe.checkpoint and recipe.checkpoint.path,
        "backbone": configuration.backbone and options.backbone,
        "image_size": options.image_size,
        "backbone_trained_on": list(options.backbone_trained_on) * (ROLE in roles),
        "checkpoint_trained_on": list(options.checkpoint_trained_on) * (CHECKPOINT_ROLE in roles),
        "skip_unreadable": options.skip_unreadable or None,
    }
    if recipe.is_control and configuration.backbone:  # it follows another method's backbone, not its own preset's
        keywords |= {
            "backbone": options.backbone or configuration.backbone.name,
            "image_size": configuration.image_size,
        }
    if split := next(
        filter(None, (dataset.class_split for dataset in (trial.dataset, *training, *trial.sources))), None
    ):
        keywords |= {"class_split": list(split.shares), "class_split_seed": split.seed}
    try:
        return {key: _plain(value) for key, value in keywords.items() if value not in (None, [], {})}
    except TypeError:
        return None


def _episodes(trial: Trial, options: Options) -> dict[str, Any]:
    if options.episode_file:
        return {"episodes_from": options.episode_file.path}
    sampler = dict(vars(trial.episodes.sampler))
    kind = "fixed" if "ways" in sampler else "meta-dataset"
    return {"sampler": kind, "episodes": trial.episodes.count, "episode_seed": sampler.pop("seed"), **sampler}


def _protocols(recipe: Recipe, trial: Trial, options: Options) -> dict[str, Any]:
    """All of the run's, because together they decide which queries are scored."""
    keywords: dict[str, Any] = {"protocol": list(options.protocols or ())}
    if options.chooses_fixed_sets or (trial.sources and not recipe.built_in_set):
        sources = options.fixed_from or [dataset.spec for dataset in trial.sources]
        keywords |= {
            "fixed_from": list(sources),
            "fixed_size": options.fixed_size,
            "fixed_seeds": list(options.fixed_seeds),
        }
    return keywords


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | dict) else os.fspath(value)
