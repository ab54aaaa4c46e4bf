"""Sets of episodes, and the fingerprints that name them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.seeds import counter_hash
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch, Sampler
from fsbench.datasets.samplers.listed import Listed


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

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.sampler.describe() | self.sampler.describe_on(self.data, self.count)

    @cached_property
    def used_images(self) -> NDArray[np.int64]:
        used = np.zeros(len(self.data), dtype=bool)
        for batch in self.batches():
            used[batch.support] = used[batch.query] = True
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
            columns = (shape, ids[batch.support], batch.support_labels, ids[batch.query], batch.query_labels)
            running.update(np.hstack([column.astype("<u8") for column in columns]).tobytes())
        return running.hexdigest()[:16]
