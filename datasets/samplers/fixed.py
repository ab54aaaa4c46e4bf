"""Episodes of one shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, draw_distinct
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape, Stream, require_classes

DEFAULT_SHOTS = (1, 5)


@dataclass(frozen=True)
class FixedSampler(Sampler):
    """Episodes of `ways` classes, with `shots` support images and `queries` queries in each."""

    ways: int = 5
    shots: int = 1
    queries: int = 5
    seed: int = 0

    name = "fixed"
    title = "the fixed sampler"

    @classmethod
    def from_options(cls, **given: Any) -> list[Self]:
        return [cls(**given | {"shots": shots}) for shots in given.get("shots", DEFAULT_SHOTS)]

    @property
    def shape(self) -> Shape:
        per_class = self.shots + self.queries
        return Shape(self.ways, self.ways, self.shots, self.shots, self.ways * per_class, per_class)

    def describe(self) -> dict[str, Any]:
        return {"ways": self.ways, "shots": self.shots, "queries": self.queries, "episode_seed": self.seed}

    def check(self, data: LabelledImages, where: str) -> None:
        require_classes(data, self.ways, where)
        needed = self.shots + self.queries
        too_small = int((data.sizes < needed).sum())
        if too_small:
            size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
            others = f" {too_small} classes are too small in all." if too_small > 1 else ""
            raise InputError(
                f"Class '{name}' of {where} has {size} images, but {needed} are needed ({self.shots} shots "
                f"+ {self.queries} queries).{others} Lower --shots or --queries, or add images."
            )

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        return (self.draw(data.sizes, first, min(size, count - first)) for first in range(0, count, size))

    def draw(self, sizes: NDArray[np.int64], first: int, count: int) -> EpisodeBatch:
        """Episodes first..first+count-1, over classes of `sizes` [C] that lie one after another."""
        episodes = np.arange(first, first + count)
        members = self.members(sizes, episodes, self.classes(len(sizes), episodes), self.queries + self.shots)
        # Queries are drawn first, so episodes that differ only in shots share them.
        support = self._shuffle(members[..., self.queries :], Stream.SUPPORT_ORDER, episodes[:, None])
        query = self._shuffle(members[..., : self.queries], Stream.QUERY_ORDER, episodes[:, None])
        return EpisodeBatch(self.ways, *support, *query)

    def classes(self, available: int, episodes: NDArray[np.int64]) -> NDArray[np.int64]:
        """episodes [E] -> [E,N]."""
        bits = counter_hash(self.seed, Stream.CLASSES, episodes[:, None], np.arange(self.ways))
        return draw_distinct(bits, available)

    def members(
        self, sizes: NDArray[np.int64], episodes: NDArray[np.int64], classes: NDArray[np.int64], count: int
    ) -> NDArray[np.int64]:
        """episodes [E] and their classes [E,N] -> `count` distinct images of each class [E,N,count]."""
        counters = episodes[:, None, None], np.arange(self.ways)[:, None], np.arange(count)
        bits = counter_hash(self.seed, Stream.MEMBERS, *counters)
        return draw_distinct(bits, sizes[classes]) + (np.cumsum(sizes) - sizes)[classes][..., None]

    def _shuffle(
        self, members: NDArray[np.int64], stream: int, episodes: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """members [E,N,K] -> images [E,N*K] and their labels, in random order."""
        count, ways, per_class = members.shape
        order = counter_hash(self.seed, stream, episodes, np.arange(ways * per_class)).argsort(kind="stable")
        return np.take_along_axis(members.reshape(count, ways * per_class), order, axis=1), order // per_class
