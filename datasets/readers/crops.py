"""Images that are cropped to boxes, and COCO's annotations."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, UnreadableImageError, first_line
from fsbench.core.seeds import counter_hash
from fsbench.datasets.decoding import as_ppm, decode
from fsbench.datasets.delimited import read_text
from fsbench.datasets.image_info import Box, within
from fsbench.datasets.images import indexed
from fsbench.datasets.readers.files import File, FileStore, info_of_files, list_files
from fsbench.datasets.readers.listing import Listing

Parts = Sequence[tuple[str, str]]  # for each of a file's boxes: its class, and a tag that tells it from the others
# Where the archive has them, and where Meta-Dataset's instructions put them.
COCO_ANNOTATIONS = ("annotations/instances_train2017.json", "instances_train2017.json")
_BOX_ENLARGEMENT = 1.2
Annotation = tuple[str, int, str, int, list[float]]  # the file, the category's id and name, its own id, its box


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
    present, info, gaps = info_of_files(root, files)
    described = [part for file in present for part in (parts[file.name] if parts else [(file.label, "")])]
    boxes = np.array([box for file in present for box in file.boxes], dtype=np.int64).reshape(-1, 4)
    info["id"] = counter_hash(info["id"], *boxes.T.astype(np.uint64))
    names = FileStore(root, [file.name for file in present for _ in file.boxes])
    images = indexed(CropStore(names, boxes, [tag for _, tag in described]), info)
    return Listing(layout, images, [label for label, _ in described], gaps=gaps)


def read_fungi(root: Path) -> Listing | None:
    """None for the lists of other projects, which have the same names."""
    if b'"categories"' not in (root / "train.json").read_bytes():
        return None
    annotations = [annotation for name in ("train.json", "val.json") for annotation in _annotations(root / name)]
    files = [File(file, f"{number:04}.{name}") for file, number, name, _, _ in annotations]
    return list_files("FGVCx Fungi's archives", root, files)


def read_coco(root: Path, file: str, cropped: bool) -> Listing:
    """A crop for each annotation; or each image whole, in the class of its largest box."""
    by_file: dict[str, list[Annotation]] = {}
    for annotation in _annotations(root / file):
        by_file.setdefault(f"train2017/{annotation[0]}", []).append(annotation)
    files = [
        File(name, max(reversed(found), key=lambda annotation: annotation[4][2] * annotation[4][3])[2])
        for name, found in by_file.items()
    ]
    if not cropped:
        return list_files("MSCOCO's archives", root, files)
    files = [whole._replace(boxes=tuple(enlarged(found[4]) for found in by_file[whole.name])) for whole in files]
    parts = {name: [(label, str(number)) for _, _, label, number, _ in found] for name, found in by_file.items()}
    return replace(list_crops("MSCOCO's archives", root, files, parts), is_cropped=True)


def enlarged(box: list[float]) -> Box:
    """Meta-Dataset's crop of a box given as x, y, width and height."""
    width, height = box[2] * _BOX_ENLARGEMENT, box[3] * _BOX_ENLARGEMENT
    x, y = box[0] - (width - box[2]) / 2, box[1] - (height - box[3]) / 2
    return round(x - 0.5), round(y - 0.5), round(x + width - 0.5) + 1, round(y + height - 0.5) + 1


def _annotations(path: Path) -> list[Annotation]:
    """In the order of their files, so that each is decoded once for all its crops."""
    return list(cached_json("annotations", digest(file_stamp(path)), partial(_parse, path)))


def _parse(path: Path) -> list[Annotation]:
    def without_outline(item: dict[str, Any]) -> dict[str, Any]:
        item.pop("segmentation", None)  # most of the file's size
        return item

    try:
        document = json.loads(read_text(path), object_hook=without_outline)
        files = {image["id"]: image["file_name"] for image in document["images"]}
        names = {category["id"]: category["name"] for category in document["categories"]}
        return sorted(
            (files[item["image_id"]], item["category_id"], names[item["category_id"]], item["id"], item.get("bbox", []))
            for item in document["annotations"]
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged or holds no COCO annotations: {cause}.") from error
