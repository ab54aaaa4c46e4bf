"""Archives with COCO-style annotations: MSCOCO and FGVCx Fungi."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, first_line
from fsbench.datasets.delimited import read_text
from fsbench.datasets.looks import Box
from fsbench.datasets.readers.crops import list_crops
from fsbench.datasets.readers.files import File, list_files
from fsbench.datasets.readers.listing import Listing

# Where the archive has them, and where Meta-Dataset's instructions put them.
COCO_ANNOTATIONS = ("annotations/instances_train2017.json", "instances_train2017.json")
_BOX_ENLARGEMENT = 1.2

Annotation = tuple[str, int, str, int, list[float]]  # the file, the category's id and name, its own id, its box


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
