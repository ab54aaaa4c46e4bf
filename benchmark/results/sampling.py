"""What a result keeps in place of its episodes: enough to draw them again, without the images."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers import SAMPLERS
from fsbench.datasets.samplers.base import Sampler
from fsbench.results.draws import Draws
from fsbench.results.packing import pack, unpack
from fsbench.results.predictions import MOST_IMAGES

_Count = Annotated[int, Field(ge=0, le=MOST_IMAGES)]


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
    listed_images: _Count = 0  # in all the episodes, where those are listed in a side file and not drawn
    intervals: dict[str, float | None] = field(default_factory=dict, hash=False)  # by scope; for want of that file

    @classmethod
    def of(cls, episodes: Episodes) -> Self:
        data, sampler = episodes.data, episodes.sampler
        draws = Draws.of(data.sizes, episodes.batches())
        details: dict[str, Any] = {"listed_images": len(draws.support) + len(draws.query)}
        if sampler.name in SAMPLERS:
            details = {"settings": vars(sampler)}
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
    return Draws.of(sampling.sizes, sampler.batches(sampling, count, 1024))
