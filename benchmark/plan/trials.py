"""What a run tests on: sets of episodes, each under one protocol."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.split import Split
from fsbench.options.groups import EpisodeOptions
from fsbench.results.predictions import MOST_EPISODES, MOST_IMAGES
from fsbench.results.record import AZS_1, AZS_2, STANDARD, TrialInfo
from fsbench.results.sampling import Sampling


@dataclass(frozen=True, eq=False)
class Trial:
    """`unscored` [total] marks the queries that count under no protocol, because a fixed set holds their images."""

    dataset: Dataset
    split: Split
    episodes: Episodes
    protocol: str = STANDARD
    fixed: FixedSet | None = None
    unscored: NDArray[np.bool_] | None = None
    sources: tuple[Dataset, ...] = ()  # of the run's AZS-II sets

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling.of(self.episodes)

    def describe(self) -> TrialInfo:
        split, sampler = self.split, self.episodes.sampler
        fields: dict[str, Any] = {"ways": None, "shots": None, "queries": None, "episode_seed": 0, "fixed_from": ""}
        fields |= self.episodes.description
        if self.fixed:
            info = self.fixed.info
            fields |= {"fixed_from": info.source, "fixed_seed": info.seed, "fixed_size": info.size}
            fields["fixed_digest"] = info.digest
        if self.unscored is not None:
            fields["unscored_queries"] = int(self.unscored.sum())
            fields["unscored_digest"] = hashlib.sha256(self.unscored.tobytes()).hexdigest()[:16]
        return TrialInfo(
            dataset=split.dataset,
            dataset_digest=split.digest,
            variant=split.variant,
            split=split.name,
            subset=split.subset,
            protocol=self.protocol,
            episodes=self.episodes.count,
            sampler=sampler.name,
            resized=split.resized,
            fingerprint=self.episodes.fingerprint,
            **fields,
        )


def episode_sets(dataset: Dataset, options: EpisodeOptions) -> list[Episodes]:
    dataset.require_labels("evaluation")
    split = dataset.split(options.split)
    split.warn_of_omissions()
    if options.episode_file:
        listed = options.episode_file.on(split)
        _require_storable(listed.count, listed.sampler.shape.most_images)
        return [listed]
    largest = max(options.samplers, key=lambda sampler: sampler.shape.most_images)
    largest.check(split.data, str(split))
    _require_storable(options.count, min(largest.shape.most_images, len(split.data)))
    return [Episodes(split.data, sampler, options.count) for sampler in options.samplers]


def _require_storable(episodes: int, images: int) -> None:
    most = min(MOST_EPISODES, MOST_IMAGES // images)
    if episodes > most:
        raise InputError(
            f"A result holds at most {MOST_EPISODES:,} episodes, and {MOST_IMAGES:,} images in all of them. With up to "
            f"{images:,} images each, that is {most:,} episodes, not {episodes:,}. Lower --episodes."
        )


def trials_on(
    dataset: Dataset,
    sets: Sequence[Episodes],
    protocols: Sequence[str],
    shared: Sequence[FixedSet],
    options: EpisodeOptions,
) -> list[Trial]:
    """`shared` are AZS-II's fixed sets."""
    fixed_sets: dict[str, Sequence[FixedSet | None]] = {STANDARD: [None], AZS_2: shared}
    if AZS_1 in protocols:
        fixed_sets[AZS_1] = [FixedSet.draw(dataset, *draw) for draw in options.fixed_draws]
    conditions = [(protocol, fixed) for protocol in protocols for fixed in fixed_sets[protocol]]
    fixed_ids = [fixed.info.ids for _, fixed in conditions if fixed]
    sources = tuple(dict.fromkeys(fixed.dataset for fixed in shared if fixed.dataset))
    split, trials = dataset.split(options.split), []
    for episodes in sets:
        unscored = _unscored(split, episodes, np.concatenate(fixed_ids)) if fixed_ids else None
        trials += [
            Trial(dataset, split, episodes, protocol, fixed, unscored, sources) for protocol, fixed in conditions
        ]
    return trials


def _unscored(split: Split, episodes: Episodes, fixed_ids: NDArray[np.uint64]) -> NDArray[np.bool_] | None:
    in_fixed_set = np.isin(split.data.images.ids, fixed_ids)
    if not in_fixed_set.any():
        return None
    marks = [in_fixed_set[batch.query] for batch in episodes.batches()]
    if any(batch.all(axis=1).any() for batch in marks):
        raise InputError(
            f"The fixed sets hold {in_fixed_set.sum()} of the {len(in_fixed_set)} images of {split}, which leaves an "
            "episode with no query to score. Use a lower --fixed-size, fewer --fixed-seeds or more queries."
        )
    unscored = np.concatenate([batch.ravel() for batch in marks])
    return unscored if unscored.any() else None
