"""Sets of episodes, and the fingerprints that name them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.datasets.labelled import LabelledImages


@dataclass(frozen=True)
class EpisodeBatch:
    """E episodes of one shape. Images are positions in the split; labels lie in 0..ways-1."""

    ways: int
    support: NDArray[np.int64]  # [E,S]
    support_labels: NDArray[np.int64]  # [E,S]
    query: NDArray[np.int64]  # [E,Q]
    query_labels: NDArray[np.int64]  # [E,Q]

    def __len__(self) -> int:
        return len(self.support)


class Sampler(Protocol):
    @property
    def most_images(self) -> int:
        """The size of the largest possible episode."""

    def batches(self, data: LabelledImages, count: int, size: int) -> Iterator[EpisodeBatch]:
        """The first `count` episodes, at most `size` in a batch."""


@dataclass(frozen=True)
class Listed:
    """Episodes that were drawn already, each a batch of one."""

    episodes: Sequence[EpisodeBatch]

    @property
    def most_images(self) -> int:
        return max(episode.support.size + episode.query.size for episode in self.episodes)

    @cached_property
    def shape(self) -> tuple[set[int], set[int], set[int]]:
        """The numbers of ways, of shots and of queries a class that occur."""
        ways, shots, queries = set(), set(), set()
        for episode in self.episodes:
            ways.add(episode.ways)
            shots |= set(np.bincount(episode.support_labels[0]).tolist())
            queries |= set(np.bincount(episode.query_labels[0], minlength=episode.ways).tolist())
        return ways, shots, queries

    def batches(self, data: LabelledImages, count: int, size: int) -> Iterator[EpisodeBatch]:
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

    def used_images(self) -> NDArray[np.int64]:
        used = np.zeros(len(self.data), dtype=bool)
        for batch in self.batches():
            used[batch.support] = used[batch.query] = True
            if used.all():
                break
        return np.flatnonzero(used)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every episode's images and labels, in the order that a method sees them."""
        ids = self.data.images.ids
        running = hashlib.sha256()
        for batch in self.batches():
            shape = np.tile([batch.support.shape[1], batch.query.shape[1]], (len(batch), 1))
            columns = (shape, ids[batch.support], batch.support_labels, ids[batch.query], batch.query_labels)
            running.update(np.hstack([column.astype("<u8") for column in columns]).tobytes())
        return running.hexdigest()[:16]
