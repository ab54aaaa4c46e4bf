"""Which images a set of episodes holds, as flat arrays."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsbench.datasets.samplers.base import EpisodeBatch

Numbers = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Draws:
    """Images are positions in a split whose classes, of `sizes` [C], lie one after another.

    A slot is one class in one episode. Slots are numbered through the episodes, and by label within each.
    """

    sizes: NDArray[np.int64]
    ways: Numbers  # [E]
    support: Numbers  # [all the support images]
    support_slots: Numbers
    query: Numbers  # [all the queries], in the order of a result's predictions
    query_slots: Numbers

    @classmethod
    def of(cls, sizes: NDArray[np.int64], batches: Iterable[EpisodeBatch]) -> Self:
        parts, slots = [], 0
        for batch in batches:
            firsts = slots + batch.ways * np.arange(len(batch))[:, None]
            support, query = (batch.support, firsts + batch.support_labels), (batch.query, firsts + batch.query_labels)
            parts.append(
                [part.astype(np.int32).ravel() for part in (np.full(len(batch), batch.ways), *support, *query)]
            )
            slots += batch.ways * len(batch)
        return cls(sizes, *map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def checksum(self) -> str:
        running = 0
        for part in (self.ways, self.support, self.support_slots, self.query, self.query_slots):
            running = zlib.crc32(part.astype("<i4", copy=False).data, running)
        return f"{running:08x}"

    @cached_property
    def slot_episodes(self) -> Numbers:
        return np.repeat(np.arange(len(self.ways), dtype=np.int32), self.ways)

    @cached_property
    def slot_classes(self) -> Numbers:
        classes = np.zeros(len(self.slot_episodes), dtype=np.int32)
        classes[self.support_slots] = self.classes_of(self.support)
        return classes

    @cached_property
    def slot_shots(self) -> NDArray[np.int64]:
        return np.bincount(self.support_slots)

    @cached_property
    def query_episodes(self) -> Numbers:
        return self.slot_episodes[self.query_slots]

    @cached_property
    def query_classes(self) -> Numbers:
        return self.slot_classes[self.query_slots]

    @cached_property
    def used(self) -> tuple[NDArray[np.int64], Numbers, Numbers]:
        """The distinct images, and the place among them of each support image and of each query."""
        used = np.union1d(np.unique(self.support), np.unique(self.query)).astype(np.int64)
        support, query = (np.searchsorted(used, images).astype(np.int32) for images in (self.support, self.query))
        return used, support, query

    @property
    def query_labels(self) -> NDArray[np.int64]:
        return self.query_slots - self._first_slots[self.query_episodes]

    def mean_recalls(self, hits: NDArray[np.float64], scored: NDArray[np.bool_]) -> NDArray[np.float64]:
        """hits [total] -> each episode's mean recall [E], over its classes that have a `scored` query."""
        slots = len(self.slot_episodes)
        asked, right = (np.bincount(self.query_slots, part, slots) for part in (scored, hits * scored))
        return np.bincount(self.slot_episodes, right / asked.clip(min=1)) / np.bincount(self.slot_episodes, asked > 0)

    def classes_of(self, images: NDArray[np.integer]) -> NDArray[np.int64]:
        return np.searchsorted(np.cumsum(self.sizes), images, side="right")

    def classes_labelled(self, labels: NDArray[np.int64]) -> Numbers:
        """A label for each query -> the class that has it in that query's episode."""
        if (labels >= self.ways[self.query_episodes]).any():
            raise ValueError("a predicted label is not one of its episode's")
        return self.slot_classes[self._first_slots[self.query_episodes] + labels]

    @property
    def _first_slots(self) -> NDArray[np.int64]:
        return np.cumsum(self.ways) - self.ways
