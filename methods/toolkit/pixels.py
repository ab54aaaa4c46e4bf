"""Decoded images on demand."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fsbench.core.cache import digest
from fsbench.core.log import progress
from fsbench.core.seeds import draw_distinct
from fsbench.datasets.images import Images, are_bytes, inputs_of, resizing_of
from fsbench.datasets.resizing import SQUASHING
from fsbench.methods.toolkit.features import Embed, cached_tensor
from fsbench.methods.toolkit.loading import batch_size, to_unit_range

_MEMORY_BUDGET = 1024 * 2**20


class PixelSource:
    """positions [...] -> images [...,3,size,size] in 0..1. A set that fits the budget is decoded only once."""

    def __init__(self, images: Images, size: int, device: torch.device) -> None:
        self.images, self.size, self.device = images, size, device
        fits = len(images) * 3 * size**2 <= _MEMORY_BUDGET and are_bytes(images, size)
        self._kept = np.empty((len(images), 3, size, size), dtype=np.uint8) if fits else None
        self._decoded = np.zeros(len(images), dtype=bool)

    @classmethod
    def for_training(cls, images: Images, size: int, device: torch.device) -> Self:
        """Training visits every image, so a set that fits is decoded now and cached for later runs."""
        source = cls(images, size, device)
        if source._kept is not None:
            resizing, everything = resizing_of(images), np.arange(len(images))
            key = digest(images.digest, size, *([] if resizing == SQUASHING else [resizing.key]))
            decoded = cached_tensor("pixels", key, lambda: torch.from_numpy(images.pixels(everything, size)))
            source._kept, source._decoded[:] = decoded.numpy(), True
        return source

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, positions: ArrayLike | Tensor) -> Tensor:
        wanted = np.asarray(positions)
        if self._kept is None:
            return to_unit_range(inputs_of(self.images, wanted, self.size), self.device)
        new = np.unique(wanted[~self._decoded[wanted]])
        if len(new):
            self._kept[new] = self.images.pixels(new, self.size)
            self._decoded[new] = True
        return to_unit_range(self._kept[wanted], self.device)

    @torch.no_grad()
    def embedded(self, embed: Embed) -> Tensor:
        """Every image's features [len,...], on the CPU."""
        batches = torch.arange(len(self)).split(batch_size(self.size, self.device))
        return torch.cat([embed(self(batch)).cpu() for batch in progress(batches, "Embedding", "batches")])

    def random_batch(self, count: int) -> Tensor:
        """[count,3,size,size]: distinct images."""
        return self(distinct_rows(1, count, len(self))[0])


def distinct_rows(rows: int, count: int, population: int) -> Tensor:
    """[rows,count]: in each row, distinct numbers below `population`, from torch's generator."""
    bits = torch.randint(2**62, (rows, count)).numpy().astype(np.uint64)
    return torch.from_numpy(draw_distinct(bits, population))
