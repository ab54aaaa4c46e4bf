"""Choosing AZS-II's fixed sets, which all tested datasets share."""

from collections.abc import Sequence
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.fixed_set import NOISE, FixedSet
from fsbench.datasets.loading import Library
from fsbench.options.groups import EpisodeOptions
from fsbench.plan.recipe import Recipe


def shared_fixed_sets(
    recipes: Sequence[Recipe], first: Dataset, library: Library, options: EpisodeOptions
) -> list[FixedSet]:
    """From `--fixed-from`, or else a stripped model's own set, the first training dataset, or the `first` tested."""
    built_in = [recipe.built_in_set for recipe in recipes if recipe.built_in_set]
    if built_in and not (options.fixed_from or options.fixed_size or options.fixed_seeds):
        return [FixedSet(built_in[0])]
    named = [None if _is_noise(spec) else library.open(spec) for spec in options.fixed_from]
    return [
        FixedSet.draw(source, size, seed) if source else FixedSet.noise(size, seed)
        for source in dict.fromkeys(named or [_first_training_dataset(recipes, library) or first])
        for size, seed in options.fixed_draws
    ]


def _is_noise(spec: Any) -> bool:
    return isinstance(spec, str) and canonical(spec) == NOISE


def _first_training_dataset(recipes: Sequence[Recipe], library: Library) -> Dataset | None:
    for recipe in recipes:
        if recipe.training:
            return recipe.training.datasets[0]
        if recipe.checkpoint:
            name = recipe.describe().train_on[0]
            try:
                return library.open(name)
            except InputError as error:
                raise InputError(
                    f"The fixed set comes from the checkpoint's first training dataset, {name}, which was not found. "
                    f"Name a dataset, or {NOISE}, with --fixed-from."
                ) from error
    return None
