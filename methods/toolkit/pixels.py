"""Decoded images on demand."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fsbench.core.cache import digest
from fsbench.core.log import progress
from fsbench.datasets.images import Images, are_bytes, inputs_of, resizing_of
from fsbench.methods.toolkit.decoded import DecodedStore
from fsbench.methods.toolkit.features import Embed, cached_tensor
from fsbench.methods.toolkit.loading import batch_size, from_shares, to_unit_range
from fsbench.methods.toolkit.parallel import own_share
from fsbench.methods.toolkit.seeding import distinct_rows
from fsbench.methods.toolkit.workers import ahead

_MEMORY_BUDGET = 1024 * 2**20


class PixelSource:
    """positions [...] -> images [...,3,size,size] in 0..1. Each is decoded once, into memory or else into a store."""

    def __init__(self, images: Images, size: int, device: torch.device) -> None:
        self.images, self.size, self.device = images, size, device
        self._in_bytes, fits = are_bytes(images, size), len(images) * 3 * size**2 <= _MEMORY_BUDGET
        self._kept = np.empty((len(images), 3, size, size), dtype=np.uint8) if self._in_bytes and fits else None
        self._decoded = np.zeros(len(images), dtype=bool)
        self._store = DecodedStore(images, size, self._key) if self._in_bytes and not fits else None

    @classmethod
    def for_training(cls, images: Images, size: int, device: torch.device) -> Self:
        """Training visits every image, so a set that fits is decoded now and cached for later runs."""
        source, everything = cls(images, size, device), np.arange(len(images))
        if source._kept is not None:
            decoded = cached_tensor("pixels", source._key, lambda: torch.from_numpy(images.pixels(everything, size)))
            source._kept, source._decoded[:] = decoded.numpy(), True
        return source

    @property
    def _key(self) -> str:
        return digest(self.images.digest, self.size, *resizing_of(self.images).key_parts)

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, positions: ArrayLike | Tensor) -> Tensor:
        return to_unit_range(self.read(positions), self.device)

    def read(self, positions: ArrayLike | Tensor) -> Tensor:
        """On the host, and as bytes where it has those."""
        wanted = np.asarray(positions)
        if self._store:
            pixels = np.empty((*wanted.shape, 3, self.size, self.size), dtype=np.uint8)
            self._store.read(wanted.ravel(), pixels.reshape(-1, *pixels.shape[-3:]))
            return torch.from_numpy(pixels)
        if self._kept is None:
            return torch.from_numpy(inputs_of(self.images, wanted, self.size))
        new = np.unique(wanted[~self._decoded[wanted]])
        if len(new):
            self._kept[new] = self.images.pixels(new, self.size)
            self._decoded[new] = True
        return torch.from_numpy(self._kept[wanted])

    def read_share(self, positions: ArrayLike | Tensor) -> Tensor:
        """As `read`, for `from_shares`: under torchrun, the other processes' images are black."""
        wanted = np.asarray(positions)
        own = own_share(wanted.size)
        if len(own) == wanted.size or not self._in_bytes:
            return self.read(wanted)
        pixels = torch.zeros(wanted.size, 3, self.size, self.size, dtype=torch.uint8)
        pixels[own.start : own.stop] = self.read(wanted.ravel()[own.start : own.stop])
        return pixels.unflatten(0, wanted.shape)

    @torch.no_grad()
    def embedded(self, embed: Embed) -> Tensor:
        """Every image's features [len,...], on the CPU."""
        batches = torch.arange(len(self)).split(batch_size(self.size, self.device))
        return torch.cat([embed(self(batch)).cpu() for batch in progress(batches, "Embedding", "batches")])

    def random_rows(self, rows: int, count: int) -> tuple[Tensor, Tensor]:
        """Positions [rows,count], distinct within each row, and their images. Workers read them ahead."""
        positions, pixels = ahead(self._read_random_rows, rows, count)
        return positions, from_shares(pixels, self.device)

    def random_batch(self, count: int) -> Tensor:
        """[count,3,size,size]: distinct images."""
        return self.random_rows(1, count)[1][0]

    def _read_random_rows(self, rows: int, count: int) -> tuple[Tensor, Tensor]:
        positions = distinct_rows(rows, count, len(self))
        return positions, self.read_share(positions)
