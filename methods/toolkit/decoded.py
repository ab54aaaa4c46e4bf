"""The store of decoded images, for a set that is too large for memory."""

import math
import shutil
import zlib

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import cache_path, decoded_limit
from fsbench.core.files import reporting_full_disk, size_on_disk
from fsbench.core.log import logger
from fsbench.datasets.images import Images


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
