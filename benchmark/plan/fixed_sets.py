"""Choosing AZS-II's fixed sets, which all tested datasets share."""

from collections.abc import Sequence
from contextlib import suppress

from fsbench.core.errors import InputError
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.fixed_set import NOISE, FixedSet, is_noise
from fsbench.datasets.loading import Library
from fsbench.options.groups import EpisodeOptions
from fsbench.plan.model import Model


def shared_fixed_sets(
    models: Sequence[Model], first: Dataset, library: Library, options: EpisodeOptions
) -> list[FixedSet]:
    """From `--fixed-from`, or else a stripped model's own set, the first training dataset, or the `first` tested."""
    built_in = [model.built_in_set for model in models if model.built_in_set]
    if built_in and not (options.fixed_from or options.fixed_size or options.fixed_seeds):
        return [FixedSet(built_in[0])]
    named = [None if is_noise(spec) else library.open(spec) for spec in options.fixed_from]
    return [
        FixedSet.draw(source, size, seed) if source else FixedSet.noise(size, seed)
        for source in dict.fromkeys(named or [_first_training_dataset(models, library) or first])
        for size, seed in options.fixed_draws
    ]


def _first_training_dataset(models: Sequence[Model], library: Library) -> Dataset | None:
    for model in models:
        if model.training:
            return model.training.datasets[0]
        if model.checkpoint:
            name = model.train_on[0]
            with suppress(InputError):
                dataset = library.open(name)
                if any(map(dataset.split(dataset.split_names[0]).is_domain_of, model.training_sources[:1])):
                    return dataset
            raise InputError(
                f"The fixed set comes from the checkpoint's first training dataset, {name}, which was not found. "
                f"Name a dataset, or {NOISE}, with --fixed-from."
            )
    return None
