"""The one episode sampler.

Episode i is a function of the class sizes, the sampler's settings, the seed and i. Released
fingerprints depend on every draw below: changing one breaks the pairing with stored results.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, draw_distinct
from fsbench.datasets.labelled import LabelledImages

_CLASSES, _MEMBERS, _SUPPORT_ORDER, _QUERY_ORDER = range(4)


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


@dataclass(frozen=True)
class FixedSampler:
    """Episodes of `ways` classes, with `shots` support images and `queries` queries in each."""

    ways: int
    shots: int
    queries: int
    seed: int = 0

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


@dataclass(frozen=True, eq=False)
class Episodes:
    """The first `count` episodes of a sampler on one split, drawn a batch at a time."""

    data: LabelledImages
    sampler: FixedSampler
    count: int

    def batches(self, size: int = 1024) -> Iterator[EpisodeBatch]:
        for first in range(0, self.count, size):
            yield self.sampler.draw(self.data.sizes, first, min(size, self.count - first))

    def used_images(self) -> NDArray[np.int64]:
        used = np.zeros(len(self.data), dtype=bool)
        for batch in self.batches():
            used[batch.support] = used[batch.query] = True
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
