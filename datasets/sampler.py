"""The one episode sampler.

Episode i is a function of the classes' sizes and groups, the sampler's settings, the seed and i. Released
fingerprints depend on every draw below: changing one breaks the pairing with stored results.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, draw_distinct, uniform
from fsbench.datasets.episodes import EpisodeBatch
from fsbench.datasets.labelled import LabelledImages

_CLASSES, _MEMBERS, _SUPPORT_ORDER, _QUERY_ORDER, _GROUP, _SUPPORT_SIZE, _SHOTS, _REDRAW = range(8)
_MOST_ASKED_OF_A_CLASS = 100


@dataclass(frozen=True)
class FixedSampler:
    """Episodes of `ways` classes, with `shots` support images and `queries` queries in each."""

    ways: int
    shots: int
    queries: int
    seed: int = 0

    @property
    def most_images(self) -> int:
        return self.ways * (self.shots + self.queries)

    def check(self, data: LabelledImages, where: str) -> None:
        if len(data.sizes) < self.ways:
            raise InputError(
                f"{self.ways}-way episodes need {self.ways} classes, but {where} has {len(data.sizes)}. Lower --ways."
            )
        needed = self.shots + self.queries
        too_small = int((data.sizes < needed).sum())
        if too_small:
            size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
            others = f" {too_small} classes are too small in all." if too_small > 1 else ""
            raise InputError(
                f"Class '{name}' of {where} has {size} images, but {needed} are needed ({self.shots} shots "
                f"+ {self.queries} queries).{others} Lower --shots or --queries, or add images."
            )

    def batches(self, data: LabelledImages, count: int, size: int) -> Iterator[EpisodeBatch]:
        return (self.draw(data.sizes, first, min(size, count - first)) for first in range(0, count, size))

    def draw(self, sizes: NDArray[np.int64], first: int, count: int) -> EpisodeBatch:
        """Episodes first..first+count-1, over classes of `sizes` [C] that lie one after another."""
        episodes = np.arange(first, first + count)[:, None]
        slots = np.arange(self.ways)
        classes = draw_distinct(counter_hash(self.seed, _CLASSES, episodes, slots), len(sizes))
        picks = np.arange(self.queries + self.shots)
        bits = counter_hash(self.seed, _MEMBERS, episodes[..., None], slots[:, None], picks)
        members = draw_distinct(bits, sizes[classes]) + (np.cumsum(sizes) - sizes)[classes][..., None]
        # Queries are drawn first, so episodes that differ only in shots share them.
        support = self._shuffle(members[..., self.queries :], _SUPPORT_ORDER, episodes)
        query = self._shuffle(members[..., : self.queries], _QUERY_ORDER, episodes)
        return EpisodeBatch(self.ways, *support, *query)

    def _shuffle(
        self, members: NDArray[np.int64], stream: int, episodes: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """members [E,N,K] -> images [E,N*K] and their labels, in random order."""
        count, ways, per_class = members.shape
        order = counter_hash(self.seed, stream, episodes, np.arange(ways * per_class)).argsort(kind="stable")
        return np.take_along_axis(members.reshape(count, ways * per_class), order, axis=1), order // per_class


@dataclass(frozen=True)
class MetaDatasetSampler:
    """Meta-Dataset's episodes (Triantafillou et al., 2020): the ways vary, and so do the shots of each class."""

    max_ways: int = 50
    max_support: int = 500
    max_queries: int = 10  # for each class
    seed: int = 0

    MIN_WAYS: ClassVar[int] = 5
    MIN_CLASS_SIZE: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if not self.MIN_WAYS <= self.max_ways <= self.max_support:
            raise InputError(
                f"The limit on ways ({self.max_ways}) must lie between {self.MIN_WAYS} and the limit on support "
                f"images ({self.max_support})."
            )

    @property
    def most_images(self) -> int:
        return self.max_support + self.max_ways * self.max_queries

    def check(self, data: LabelledImages, where: str) -> None:
        if not self._usable_groups(data):
            most = max(map(len, data.class_groups))
            within = " in one group" if most < len(data.sizes) else ""
            raise InputError(f"Meta-Dataset episodes need {self.MIN_WAYS} classes{within}, but {where} has {most}.")
        size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
        if size < self.MIN_CLASS_SIZE:
            raise InputError(
                f"Class '{name}' of {where} has {size} images, but a support image and a query are needed."
            )

    def batches(self, data: LabelledImages, count: int, size: int) -> Iterator[EpisodeBatch]:
        """Episodes differ in shape, so each is a batch of its own."""
        return (self.draw(data, episode) for episode in range(count))

    def draw(self, data: LabelledImages, episode: int) -> EpisodeBatch:
        classes, shots, queries = self.shape(data, episode)
        picks = np.arange(queries + shots.max())
        bits = counter_hash(self.seed, _MEMBERS, episode, np.arange(len(classes))[:, None], picks)
        members = draw_distinct(bits, data.sizes[classes]) + data.starts[classes][:, None]
        in_query = np.broadcast_to(picks < queries, members.shape)
        in_support = ~in_query & (picks < queries + shots[:, None])
        return EpisodeBatch(
            len(classes),
            *self._shuffle(members, in_support, _SUPPORT_ORDER, episode),
            *self._shuffle(members, in_query, _QUERY_ORDER, episode),
        )

    def shape(self, data: LabelledImages, episode: int) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        """The episode's classes [N], their shots [N], and the queries of each."""
        classes = self._classes(data, episode)
        sizes, ways = data.sizes[classes], len(classes)
        queries = min(self.max_queries, int(sizes.min()) // 2)
        remaining = sizes - queries
        share = uniform(counter_hash(self.seed, _SUPPORT_SIZE, episode))
        budget = min(self.max_support, int((share * remaining.clip(max=_MOST_ASKED_OF_A_CLASS) + 1).astype(int).sum()))
        # e to a power that is uniform between ln 0.5 and ln 2
        weights = sizes * 2 ** (2 * uniform(counter_hash(self.seed, _SHOTS, episode, np.arange(ways))) - 1)
        shots = (weights / weights.sum() * (budget - ways)).astype(np.int64) + 1
        return classes, np.minimum(shots, remaining), queries

    def _classes(self, data: LabelledImages, episode: int) -> NDArray[np.int64]:
        groups = self._usable_groups(data)
        group_bits, ways_bits = counter_hash(self.seed, _GROUP, episode, [0, 1]).tolist()
        group = groups[group_bits % len(groups)]
        most = min(self.max_ways, len(group))
        ways = most if data.takes_whole_groups else self.MIN_WAYS + ways_bits % (most - self.MIN_WAYS + 1)
        return np.array(group)[draw_distinct(counter_hash(self.seed, _CLASSES, episode, np.arange(ways)), len(group))]

    def _usable_groups(self, data: LabelledImages) -> list[list[int]]:
        return [group for group in data.class_groups if len(group) >= self.MIN_WAYS]

    def _shuffle(
        self, members: NDArray[np.int64], taken: NDArray[np.bool_], stream: int, episode: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """members [N,K] -> the taken images [1,T] and their labels, in random order."""
        order = counter_hash(self.seed, stream, episode, np.arange(taken.sum())).argsort(kind="stable")
        return members[taken][order][None], taken.nonzero()[0][order][None]


def redraw_support(data: LabelledImages, episode: EpisodeBatch, seed: int) -> EpisodeBatch:
    """One episode with its classes, shots and queries kept, and its support images drawn again."""
    support = episode.support.copy()
    for label in range(episode.ways):
        slots = episode.support_labels == label
        members = np.flatnonzero(data.labels == data.labels[episode.support[slots][0]])
        free = np.setdiff1d(members, episode.query)
        support[slots] = free[draw_distinct(counter_hash(seed, _REDRAW, label, np.arange(slots.sum())), len(free))]
    return replace(episode, support=support)
