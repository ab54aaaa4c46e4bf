"""Sets of episodes, drawn or listed, and the fingerprints that name them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.seeds import counter_hash
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape

_MOST_SAMPLED_QUERIES = 500


@dataclass(frozen=True)
class Listed(Sampler):
    episodes: Sequence[EpisodeBatch]  # each a batch of one

    name = "file"
    title = "the episode file"
    shuffles_queries = False

    @cached_property
    def _counts(self) -> dict[str, set[int]]:
        """The numbers of ways, of shots and of queries a class that occur."""
        ways, shots, queries = set(), set(), set()
        for episode in self.episodes:
            ways.add(episode.ways)
            shots |= set(np.bincount(episode.support_labels[0]).tolist())
            queries |= set(np.bincount(episode.query_labels[0], minlength=episode.ways).tolist())
        return {"ways": ways, "shots": shots, "queries": queries}

    @cached_property
    def shape(self) -> Shape:
        ways, shots = self._counts["ways"], self._counts["shots"]
        most_images = max(episode.support.size + episode.query.size for episode in self.episodes)
        return Shape(max(ways) if len(ways) == 1 else None, max(ways), min(shots), max(shots), most_images)

    def describe(self) -> dict[str, Any]:
        is_uniform = all(len(values) == 1 for values in self._counts.values())
        return {key: max(values) for key, values in self._counts.items() if is_uniform}

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        return iter(self.episodes[:count])


@dataclass(frozen=True, eq=False)
class Episodes:
    """The first `count` episodes of a sampler on one split, drawn a batch at a time."""

    data: LabelledImages
    sampler: Sampler
    count: int

    @classmethod
    def listed(cls, data: LabelledImages, episodes: Sequence[EpisodeBatch]) -> Self:
        return cls(data, Listed(episodes), len(episodes))

    def batches(self, size: int = 1024) -> Iterator[EpisodeBatch]:
        return self.sampler.batches(self.data, self.count, size)

    def query_order(self, batch: EpisodeBatch) -> NDArray[np.int64] | None:
        """[E,Q]: the order in which a method gets the queries, if the sampler's could give their labels away."""
        if self.sampler.shuffles_queries:
            return None
        ids = self.data.images.ids[batch.query]
        return np.stack([counter_hash(np.bitwise_xor.reduce(row), row).argsort() for row in ids])

    def samples(self, count: int) -> list[EpisodeBatch]:
        """For a check: the first episodes, one in each batch, as a method gets them but with few queries."""
        shown = (batch.with_queries(self.query_order(batch)) for batch in islice(self.batches(1), count))
        return [one.with_queries(np.arange(one.query.size)[None, :_MOST_SAMPLED_QUERIES]) for one in shown]

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.sampler.describe() | self.sampler.describe_on(self.data, self.count)

    @cached_property
    def used_images(self) -> NDArray[np.int64]:
        return self.images_as("support", "query")

    def images_as(self, *roles: str) -> NDArray[np.int64]:
        """The distinct ones in these fields of any batch."""
        used = np.zeros(len(self.data), dtype=bool)
        for batch in self.batches():
            for positions in (getattr(batch, role) for role in roles):
                used[[] if positions is None else positions] = True
            if used.all():
                break
        return np.flatnonzero(used)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every episode's images and labels, in the sampler's order."""
        ids = self.data.images.ids
        running = hashlib.sha256()
        for batch in self.batches():
            shape = np.tile([batch.support.shape[1], batch.query.shape[1]], (len(batch), 1))
            columns: tuple[NDArray[Any], ...] = (
                shape,
                ids[batch.support],
                batch.support_labels,
                ids[batch.query],
                batch.query_labels,
            )
            columns += (ids[batch.validation],) if batch.validation_size else ()
            running.update(np.hstack([column.astype("<u8") for column in columns]).tobytes())
        return running.hexdigest()[:16]
