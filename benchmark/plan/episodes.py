"""What a run tests on: sets of episodes, each under one protocol."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.config import AZS_1, AZS_2, MOST_EPISODES, STANDARD, EpisodeConfig, EpisodeSources
from fsbench.core.errors import InputError
from fsbench.datasets.dataset import Dataset, DatasetSource
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet, FixedSetInfo, is_noise
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.samplers import SAMPLERS
from fsbench.datasets.samplers.all_way import AllWayValidation
from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.split import Split
from fsbench.options import EpisodeOptions, Options
from fsbench.stats.intervals import CLASSES, IMAGES, interval
from fsbench.stats.jackknife import variances
from fsbench.storage.episode_files import EpisodeFile
from fsbench.storage.predictions import MOST_IMAGES
from fsbench.storage.sampling import Draws, Sampling


@dataclass(frozen=True, eq=False)
class EpisodeSet:
    """`unscored` [total] marks the queries that count under no protocol, because a fixed set holds their images."""

    dataset: Dataset
    split: Split
    episodes: Episodes
    sources: EpisodeSources
    protocol: str = STANDARD
    fixed: FixedSet | None = None
    unscored: NDArray[np.bool_] | None = None

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling.of(self.episodes)

    def sampling_for(self, hits: NDArray[np.bool_]) -> Sampling:
        """With the intervals of these `hits` [total] where the episodes are listed, for want of their side file."""
        if not self.sampling.listed_images or self.episodes.count < 2:
            return self.sampling
        scored = np.ones(len(hits), dtype=bool) if self.unscored is None else ~self.unscored
        found = variances(Draws.of(self.sampling.sizes, self.episodes.batches()), 100 * hits.astype(np.float64), scored)
        return replace(self.sampling, intervals={scope: interval(found, scope) for scope in (IMAGES, CLASSES)})

    @cached_property
    def config(self) -> EpisodeConfig:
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
        return EpisodeConfig(
            dataset=split.dataset,
            dataset_digest=split.digest,
            variant=split.variant,
            split="val" if isinstance(sampler, AllWayValidation) else split.name,
            subset=split.subset,
            protocol=self.protocol,
            episodes=self.episodes.count,
            sampler=sampler.name,
            resized=split.resized,
            fingerprint=self.episodes.fingerprint,
            sources=self.sources,
            **fields,
        )


def draw_episodes(
    dataset: Dataset, split_name: str, drawn: Sequence[Sampler] | EpisodeFile, count: int
) -> list[Episodes]:
    """A set for each sampler, or the file's."""
    dataset.require_labels("evaluation")
    split = split_for(dataset, split_name, None if isinstance(drawn, EpisodeFile) else drawn[0])
    split.warn_of_omissions()
    if isinstance(drawn, EpisodeFile):
        listed = drawn.on(split)
        _require_storable(listed.count, listed.sampler.shape.most_images)
        return [listed]
    largest = max(drawn, key=lambda sampler: sampler.shape.most_shots)
    largest.check(split.data, str(split))
    _require_storable(count, min(largest.fitted(split.data).shape.most_images, len(split.data)))
    return [Episodes(split.data, sampler.fitted(split.data), count) for sampler in drawn]


def split_for(dataset: Dataset, name: str, sampler: Sampler | None) -> Split:
    if isinstance(sampler, AllWayValidation):  # the draws are those of the test images, or of val in their place
        name = "test" if "test" in dataset.split_names else "val"
    return dataset.with_support_pools(name) if sampler and sampler.takes_all_classes else dataset.split(name)


def asked_episodes(dataset: Dataset, options: EpisodeOptions) -> list[Episodes]:
    return draw_episodes(dataset, options.split, options.episode_file or options.samplers, options.episode_count)


def one_set_of_episodes(options: Options) -> Episodes:
    """For other programs."""
    options.require_sampler_effect()
    if len(options.dataset) > 1 or len(options.samplers) > 1:
        raise InputError("A set of episodes has one dataset and one number of shots. Name one of each.")
    loader = options.loader()
    (episodes,) = asked_episodes(loader.open(options.dataset[0]), options)
    loader.require_options_used(class_split=False)
    return episodes


def under_protocols(
    split_name: str, episodes: Episodes, sources: EpisodeSources, loader: DatasetLoader
) -> list[EpisodeSet]:
    dataset, fixed_sets = loader.open(sources.dataset), dict[str, Sequence[FixedSet | None]]({STANDARD: [None]})
    if AZS_1 in sources.protocols:
        fixed_sets[AZS_1] = [FixedSet.draw(dataset, *draw) for draw in sources.fixed_draws]
    if AZS_2 in sources.protocols:
        drawn = draw_fixed_sets(sources.fixed_from, sources.fixed_draws, loader)
        fixed_sets[AZS_2] = [FixedSet(sources.stripped_set)] if sources.stripped_set else drawn
    conditions = [(protocol, fixed) for protocol in sources.protocols for fixed in fixed_sets[protocol]]
    fixed_ids = [fixed.info.ids for _, fixed in conditions if fixed]
    split = split_for(dataset, split_name, episodes.sampler)
    unscored = _unscored(split, episodes, np.concatenate(fixed_ids)) if fixed_ids else None
    return [EpisodeSet(dataset, split, episodes, sources, protocol, fixed, unscored) for protocol, fixed in conditions]


def draw_fixed_sets(
    sources: Sequence[DatasetSource], draws: Sequence[tuple[int, int]], loader: DatasetLoader
) -> list[FixedSet]:
    """AZS-II's, which all tested datasets share."""
    return [
        FixedSet.noise(*draw) if is_noise(source.location) else FixedSet.draw(loader.open(source), *draw)
        for source in sources
        for draw in draws
    ]


class EpisodeOpener:
    """From records to their sets of episodes. Those that differ only in their protocol share their episodes."""

    def __init__(self, loader: DatasetLoader) -> None:
        self._loader, self._opened = loader, dict[str, list[EpisodeSet]]()

    def open(self, test: EpisodeConfig, stripped_set: FixedSetInfo | None = None) -> EpisodeSet:
        """On today's data, which may give another fingerprint."""
        sources = (
            test.sources
            if test.sources.fixed_from or not stripped_set
            else replace(test.sources, stripped_set=stripped_set)
        )
        key = repr((test.split, test.sampler, test.episodes, sources))
        if key not in self._opened:
            file = EpisodeFile.read(Path(sources.episode_file)) if sources.episode_file else None
            drawn = file or [SAMPLERS[test.sampler](**sources.sampler)]
            (episodes,) = draw_episodes(self._loader.open(sources.dataset), test.split, drawn, test.episodes)
            self._opened[key] = under_protocols(test.split, episodes, sources, self._loader)
        for found in self._opened[key]:
            if _protocol(found.config) == _protocol(test):
                return found
        raise InputError("Its fixed set is no longer drawn.")


def _protocol(test: EpisodeConfig) -> tuple[str, str, int | None]:
    return test.protocol, test.fixed_from, test.fixed_seed


def _require_storable(episodes: int, images: int) -> None:
    most = min(MOST_EPISODES, MOST_IMAGES // images)
    if episodes > most:
        raise InputError(
            f"A result holds at most {MOST_EPISODES:,} episodes, and {MOST_IMAGES:,} images in all of them. With up to "
            f"{images:,} images each, that is {most:,} episodes, not {episodes:,}. Lower --episodes."
        )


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
