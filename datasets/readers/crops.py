"""Images that are parts of stored ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.errors import UnreadableImageError
from fsbench.core.seeds import counter_hash
from fsbench.datasets.decoding import as_ppm
from fsbench.datasets.images import Images
from fsbench.datasets.readers.listing import Listing

# Left, top, right, bottom; the last two are exclusive. A negative bottom counts up from the lower edge.
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class CropStore:
    whole: Images
    positions: NDArray[np.int64]  # [N]
    boxes: NDArray[np.int64]  # [N,4]
    tags: Sequence[str] | None  # tell several crops of one image apart
    _last: dict[int, Image.Image] = field(default_factory=dict)

    def read(self, row: int) -> bytes:
        position = int(self.positions[row])
        if position not in self._last:
            self._last.clear()
            self._last[position] = self.whole.open(position)
        left, top, right, bottom = self.boxes[row].tolist()
        part = np.asarray(self._last[position])[max(top, 0) : bottom, max(left, 0) : max(right, 0)]
        if not part.size:
            raise UnreadableImageError(f"The box {self.boxes[row].tolist()} lies outside {self.describe(row)}.")
        return as_ppm(part)

    def name(self, row: int) -> str:
        return self.whole.names([self.positions[row]])[0] + (f"#{self.tags[row]}" if self.tags else "")

    def describe(self, row: int) -> str:
        return self.whole._describe(self.positions[row])


def crop(whole: Images, positions: Sequence[int], boxes: Sequence[Box], tags: Sequence[str] | None = None) -> Images:
    store = CropStore(whole, np.array(positions, dtype=np.int64), np.array(boxes, dtype=np.int64).reshape(-1, 4), tags)
    return Images.from_store(store, counter_hash(whole.ids[store.positions], *store.boxes.T.astype(np.uint64)))


def crop_each(listing: Listing, boxes: Sequence[Box]) -> Listing:
    return replace(listing, images=crop(listing.images, range(len(boxes)), boxes))
