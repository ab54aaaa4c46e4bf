"""Episodes that were drawn already."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape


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
