"""Decoded images on demand, from memory or from a store on disk."""

import math
import shutil
import zlib
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fsbench.core.cache import cache_path, decoded_limit, digest
from fsbench.core.files import has_sparse_files, reporting_full_disk, size_on_disk
from fsbench.core.log import logger, progress
from fsbench.datasets.images import Images, are_bytes, inputs_of, resizing_of
from fsbench.methods.toolkit.features import Embed, batch_size, cached_tensor, from_shares, to_unit_range
from fsbench.methods.toolkit.parallel import own_share
from fsbench.methods.toolkit.seeding import distinct_rows
from fsbench.methods.toolkit.workers import prefetch

_MEMORY_BUDGET = 1024 * 2**20


class PixelSource:
    """positions [...] -> images [...,3,size,size] in 0..1. Each is decoded once, into memory or else into a store."""

    def __init__(self, images: Images, size: int, device: torch.device) -> None:
        self.images, self.size, self.device = images, size, device
        self._in_bytes, fits = are_bytes(images, size), len(images) * 3 * size**2 <= _MEMORY_BUDGET
        self._kept = np.empty((len(images), 3, size, size), dtype=np.uint8) if self._in_bytes and fits else None
        self._decoded = np.zeros(len(images), dtype=bool)
        is_stored = self._in_bytes and not fits and has_sparse_files(cache_path("pixels"))
        self._store = DecodedStore(images, size, self._key) if is_stored else None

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
        positions, pixels = prefetch(self._read_random_rows, rows, count)
        return positions, from_shares(pixels, self.device)

    def random_batch(self, count: int) -> Tensor:
        """[count,3,size,size]: distinct images."""
        return self.random_rows(1, count)[1][0]

    def _read_random_rows(self, rows: int, count: int) -> tuple[Tensor, Tensor]:
        positions = distinct_rows(rows, count, len(self))
        return positions, self.read_share(positions)


class DecodedStore:
    """A sparse, memory-mapped file with a row for each image, which is filled when it is first read.

    A row is used only if its checksum holds. So processes share the file without locks, and a row that is damaged,
    or half written, is decoded again.
    """

    def __init__(self, images: Images, size: int, key: str) -> None:
        self._images, self._size, self._path = images, size, cache_path("pixels", f"{key}.rows")
        self._row = np.dtype([("checksum", "<u4"), ("pixels", "u1", (3, size, size))])
        self._map: np.memmap | None = None
        self._is_full = False

    def read(self, positions: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """positions [P] -> `out` [P,3,size,size]."""
        rows, absent = self._mapped(), []
        for place, position in enumerate(positions.tolist()):
            stored = int(rows["checksum"][position])
            if stored:
                out[place] = rows["pixels"][position]
            if not stored or stored != self._checksum(position, out[place]):
                absent.append(place)
        if absent:
            out[absent] = decoded = self._images.pixels(positions[absent], self._size)
            if self._has_room(decoded.nbytes):
                self._write(positions[absent], decoded)

    def _mapped(self) -> NDArray[np.void]:
        if self._map is None:
            length = len(self._images) * self._row.itemsize
            with reporting_full_disk(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    if file.tell() != length:
                        logger.info(f"Decoded images are kept in {self._path.parent}, up to {length / 1e9:.1f} GB.")
                        file.truncate(length)
            self._map = np.memmap(self._path, self._row, "r")
        return np.asarray(self._map)

    def _checksum(self, position: int, pixels: NDArray[np.uint8]) -> int:
        return zlib.crc32(pixels.data, int(self._images.ids[position]) % 2**32)

    def _has_room(self, size: int) -> bool:
        """It never takes more than it leaves free."""
        if not self._is_full:
            taken, limit = size_on_disk(self._path), decoded_limit()
            self._is_full = taken + size > min(shutil.disk_usage(self._path).free, math.inf if limit is None else limit)
            if self._is_full and limit is None:
                logger.warning(f"{self._path.parent} is short of room, so further images are decoded each time.")
        return not self._is_full

    def _write(self, positions: NDArray[np.int64], decoded: NDArray[np.uint8]) -> None:
        # Through the map, a full disk would be a bus error.
        with reporting_full_disk(self._path), self._path.open("r+b") as file:
            for position, pixels in zip(positions.tolist(), decoded, strict=True):
                file.seek(position * self._row.itemsize)
                file.write(self._checksum(position, pixels).to_bytes(4, "little") + pixels.tobytes())
