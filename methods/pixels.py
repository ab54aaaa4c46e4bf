"""Decoded images on demand."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fsbench.core.seeds import draw_distinct
from fsbench.datasets.images import Images
from fsbench.methods.features import to_unit_range

_MEMORY_BUDGET = 1024 * 2**20


class PixelSource:
    """positions [...] -> images [...,3,size,size] in 0..1. A set that fits the budget is decoded only once."""

    def __init__(self, images: Images, size: int, device: torch.device) -> None:
        self.images, self.size, self.device = images, size, device
        fits = len(images) * 3 * size**2 <= _MEMORY_BUDGET
        self._kept = np.empty((len(images), 3, size, size), dtype=np.uint8) if fits else None
        self._decoded = np.zeros(len(images), dtype=bool)

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, positions: ArrayLike | Tensor) -> Tensor:
        wanted = np.asarray(positions)
        if self._kept is None:
            return to_unit_range(self.images.pixels(wanted, self.size), self.device)
        new = np.unique(wanted[~self._decoded[wanted]])
        if len(new):
            self._kept[new] = self.images.pixels(new, self.size)
            self._decoded[new] = True
        return to_unit_range(self._kept[wanted], self.device)

    def random_batch(self, count: int) -> Tensor:
        """[count,3,size,size]: distinct images."""
        return self(distinct_rows(1, count, len(self))[0])


def distinct_rows(rows: int, count: int, population: int) -> Tensor:
    """[rows,count]: in each row, distinct numbers below `population`, from torch's generator."""
    bits = torch.randint(2**62, (rows, count)).numpy().astype(np.uint64)
    return torch.from_numpy(draw_distinct(bits, population))
