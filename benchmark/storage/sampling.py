"""What a result keeps in place of its episodes: enough to draw them again, without the images."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers import SAMPLERS
from fsbench.datasets.samplers.all_way import POOLS
from fsbench.datasets.samplers.base import EpisodeBatch, Sampler
from fsbench.storage.predictions import MOST_IMAGES, pack, unpack

Numbers = NDArray[np.int32]
_Count = Annotated[int, Field(ge=0, le=MOST_IMAGES)]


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
    support_share: float | None = None  # the sampler's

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
        joined: list[Any] = [np.concatenate(part) for part in zip(*parts, strict=True)]
        return cls(sizes, *joined)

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


@dataclass(frozen=True)
class Sampling:
    """It stands in for the split when a sampler draws. Arrays are packed."""

    classes: _Count
    class_sizes: str
    checksum: str  # of the `Draws`
    names_checksum: str = ""  # of the split's class names and image ids, which a side file holds
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # the sampler's
    groups: _Count = 0  # of classes, where the sampler keeps an episode within one
    group_sizes: str = ""
    group_members: str = ""
    takes_whole_groups: bool = False
    pool_sizes: str = ""  # where the support and the queries come from different images of a class
    listed_images: _Count = 0  # in all the episodes, where those are listed in a side file and not drawn
    intervals: dict[str, float | None] = field(default_factory=dict, hash=False)  # by scope; for want of that file

    @classmethod
    def of(cls, episodes: Episodes) -> Self:
        data, sampler = episodes.data, episodes.sampler
        draws = Draws.of(data.sizes, episodes.batches())
        details: dict[str, Any] = {"listed_images": len(draws.support) + len(draws.query)}
        if sampler.name in SAMPLERS:
            details = {"settings": vars(sampler)}
        if data.pools.size:
            details["pool_sizes"] = pack(data.pools)
        if sampler.keeps_within_groups and (len(data.class_groups) > 1 or data.takes_whole_groups):
            details |= {
                "groups": len(data.class_groups),
                "group_sizes": pack(list(map(len, data.class_groups))),
                "group_members": pack([member for group in data.class_groups for member in group]),
                "takes_whole_groups": data.takes_whole_groups,
            }
        return cls(
            len(data.sizes),
            pack(data.sizes),
            draws.checksum,
            names_checksum(data.class_names, data.images.ids),
            **details,
        )

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        sizes = unpack(self.class_sizes, self.classes, "classes").astype(np.int64)
        if sizes.sum() > MOST_IMAGES:
            raise ValueError(f"it claims {sizes.sum():,} images, and the limit is {MOST_IMAGES:,}")
        return sizes

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def pools(self) -> NDArray[np.int64]:
        pools = unpack(self.pool_sizes, self.classes * len(POOLS), "pools").astype(np.int64).reshape(self.classes, -1)
        if (pools.sum(axis=1) != self.sizes).any():
            raise ValueError("its pools do not add up to its classes")
        return pools

    @cached_property
    def class_groups(self) -> list[list[int]]:
        if not self.groups:
            return [list(range(self.classes))]
        sizes = unpack(self.group_sizes, self.groups, "groups").astype(np.int64)
        members = unpack(self.group_members, min(int(sizes.sum()), MOST_IMAGES), "grouped classes")
        return [group.tolist() for group in np.split(members, np.cumsum(sizes)[:-1])]

    def sampler(self, name: str) -> Sampler:
        if name not in SAMPLERS:
            raise ValueError(f"this fsbench has no sampler '{name}'")
        return SAMPLERS[name](**self.settings)


def names_checksum(classes: Sequence[str], ids: NDArray[np.uint64]) -> str:
    return f"{zlib.crc32(json.dumps(classes).encode() + ids.astype('<u8').tobytes()):08x}"


@lru_cache(maxsize=64)
def redraw(sampling: Sampling, sampler_name: str, count: int) -> Draws:
    sampler = sampling.sampler(sampler_name)
    if count * min(sampler.shape.most_images, int(sampling.sizes.sum())) > MOST_IMAGES:
        raise ValueError(f"its episodes may hold more than the limit of {MOST_IMAGES:,} images")
    draws = Draws.of(sampling.sizes, sampler.batches(sampling, count, 1024))
    return replace(draws, support_share=sampler.support_share(sampling))
