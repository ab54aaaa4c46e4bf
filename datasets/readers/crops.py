"""Images that are parts of stored ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.errors import UnreadableImageError
from fsbench.core.seeds import counter_hash
from fsbench.datasets.decoding import as_ppm, decode
from fsbench.datasets.images import looked_at
from fsbench.datasets.looks import within
from fsbench.datasets.readers.files import File, FileStore, look_at_files
from fsbench.datasets.readers.listing import Listing

Parts = Sequence[tuple[str, str]]  # for each of a file's boxes: its class, and a tag that tells it from the others


@dataclass(frozen=True)
class CropStore:
    files: FileStore  # a row for each crop
    boxes: NDArray[np.int64]  # [N,4]
    tags: Sequence[str]
    _last: dict[str, Image.Image] = field(default_factory=dict)

    def read(self, row: int) -> bytes:
        name = self.files.names[row]
        if name not in self._last:
            self._last.clear()
            self._last[name] = decode(self.files.read(row), self.describe(row))
        box = within(self._last[name].size, self.boxes[row].tolist())
        if box is None:
            raise UnreadableImageError(f"The box {self.boxes[row].tolist()} lies outside {self.describe(row)}.")
        return as_ppm(np.asarray(self._last[name].crop(box)))

    def name(self, row: int) -> str:
        return self.files.name(row) + (f"#{self.tags[row]}" if self.tags[row] else "")

    def describe(self, row: int) -> str:
        return self.files.describe(row)


def list_crops(layout: str, root: Path, files: Sequence[File], parts: Mapping[str, Parts] | None = None) -> Listing:
    """An image for each box. Without `parts`, which go by file name, each file has one box, of its own class."""
    present, looks, gaps = look_at_files(root, files)
    described = [part for file in present for part in (parts[file.name] if parts else [(file.label, "")])]
    boxes = np.array([box for file in present for box in file.boxes], dtype=np.int64).reshape(-1, 4)
    looks["id"] = counter_hash(looks["id"], *boxes.T.astype(np.uint64))
    names = FileStore(root, [file.name for file in present for _ in file.boxes])
    images = looked_at(CropStore(names, boxes, [tag for _, tag in described]), looks)
    return Listing(layout, images, [label for label, _ in described], gaps=gaps)
