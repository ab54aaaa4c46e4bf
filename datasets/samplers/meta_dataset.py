"""Meta-Dataset's episodes (Triantafillou et al., 2020): the ways vary, and so do the shots of each class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, draw_distinct, uniform
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape, Stream, classes_found, shuffled

_MOST_ASKED_OF_A_CLASS = 100


@dataclass(frozen=True)
class MetaDatasetSampler(Sampler):
    max_ways: int = 50
    max_support: int = 500
    max_queries: int = 10  # for each class
    seed: int = 0

    name = "meta-dataset"
    title = "the meta-dataset sampler"
    keeps_within_groups = True
    MIN_WAYS: ClassVar[int] = 5

    def __post_init__(self) -> None:
        if not self.MIN_WAYS <= self.max_ways <= self.max_support:
            raise InputError(
                f"The limit on ways ({self.max_ways}) must lie between {self.MIN_WAYS} and the limit on support "
                f"images ({self.max_support})."
            )

    @property
    def shape(self) -> Shape:
        most_images = self.max_support + self.max_ways * self.max_queries
        return Shape(None, self.max_ways, 1, self.max_support, most_images)

    def describe(self) -> dict[str, Any]:
        return {"limits": (self.max_ways, self.max_support, self.max_queries), "episode_seed": self.seed}

    def check(self, data: LabelledImages, where: str) -> None:
        if not self._usable_groups(data):
            most = max(map(len, data.class_groups))
            within = " in one group" if most < len(data.sizes) else ""
            found = f"{most}." if most < len(data.sizes) else classes_found(data)
            raise InputError(f"Meta-Dataset episodes need {self.MIN_WAYS} classes{within}, but {where} has {found}")
        size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
        if size < self.shape.smallest_class:
            raise InputError(
                f"Class '{name}' of {where} has {size} images, but a support image and a query are needed."
            )

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        """Episodes differ in shape, so each is a batch of its own."""
        return (self.draw(data, episode) for episode in range(count))

    def draw(self, data: Classes, episode: int) -> EpisodeBatch:
        classes, shots, queries = self.composition(data, episode)
        picks = np.arange(queries + shots.max())
        bits = counter_hash(self.seed, Stream.MEMBERS, episode, np.arange(len(classes))[:, None], picks)
        members = draw_distinct(bits, data.sizes[classes]) + data.starts[classes][:, None]
        in_query = np.broadcast_to(picks < queries, members.shape)
        in_support = ~in_query & (picks < queries + shots[:, None])
        return EpisodeBatch(
            len(classes),
            *shuffled(members[None], in_support[None], self.seed, Stream.SUPPORT_ORDER, np.array([episode])),
            *shuffled(members[None], in_query[None], self.seed, Stream.QUERY_ORDER, np.array([episode])),
        )

    def composition(self, data: Classes, episode: int) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        """The episode's classes [N], their shots [N], and the queries of each."""
        classes = self._classes(data, episode)
        sizes, ways = data.sizes[classes], len(classes)
        queries = min(self.max_queries, int(sizes.min()) // 2)
        remaining = sizes - queries
        share = uniform(counter_hash(self.seed, Stream.SUPPORT_SIZE, episode))
        budget = min(self.max_support, int((share * remaining.clip(max=_MOST_ASKED_OF_A_CLASS) + 1).astype(int).sum()))
        # e to a power that is uniform between ln 0.5 and ln 2
        weights = sizes * 2 ** (2 * uniform(counter_hash(self.seed, Stream.SHOTS, episode, np.arange(ways))) - 1)
        shots = (weights / weights.sum() * (budget - ways)).astype(np.int64) + 1
        return classes, np.minimum(shots, remaining), queries

    def _classes(self, data: Classes, episode: int) -> NDArray[np.int64]:
        groups = self._usable_groups(data)
        group_bits, ways_bits = counter_hash(self.seed, Stream.GROUP, episode, [0, 1]).tolist()
        group = groups[group_bits % len(groups)]
        most = min(self.max_ways, len(group))
        ways = most if data.takes_whole_groups else self.MIN_WAYS + ways_bits % (most - self.MIN_WAYS + 1)
        return np.array(group)[
            draw_distinct(counter_hash(self.seed, Stream.CLASSES, episode, np.arange(ways)), len(group))
        ]

    def _usable_groups(self, data: Classes) -> list[list[int]]:
        return [group for group in data.class_groups if len(group) >= self.MIN_WAYS]
