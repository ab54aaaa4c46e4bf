"""Archives with COCO-style annotations: MSCOCO and FGVCx Fungi."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.delimited import read_text
from fsbench.core.errors import InputError, first_line
from fsbench.datasets.readers.crops import Box, crop
from fsbench.datasets.readers.files import File, list_files
from fsbench.datasets.readers.listing import Listing

COCO_ANNOTATIONS = "annotations/instances_train2017.json"
_BOX_ENLARGEMENT = 1.2

Annotation = tuple[str, int, str, int, list[float]]  # the file, the category's id and name, its own id, its box


def read_fungi(root: Path) -> Listing:
    annotations = [annotation for name in ("train.json", "val.json") for annotation in _annotations(root / name)]
    files = [File(file, f"{number:04}.{name}") for file, number, name, _, _ in annotations]
    return list_files("FGVCx Fungi's archives", root, files)


def read_coco(root: Path, cropped: bool) -> Listing:
    """A crop for each annotation; or each image whole, in the class of its largest box."""
    annotations = _annotations(root / COCO_ANNOTATIONS)
    by_area = sorted(annotations, key=lambda annotation: annotation[4][2] * annotation[4][3])
    largest = {file: name for file, _, name, _, _ in by_area}
    whole = list_files(
        "MSCOCO's archives", root, [File(f"train2017/{file}", largest[file]) for file in sorted(largest)]
    )
    if not cropped:
        return whole
    positions = {Path(name).name: place for place, name in enumerate(whole.images.names(range(len(whole.labels))))}
    files, _, labels, numbers, boxes = zip(*(found for found in annotations if found[0] in positions), strict=True)
    images = crop(
        whole.images, [positions[file] for file in files], list(map(enlarged, boxes)), list(map(str, numbers))
    )
    return Listing(whole.layout, images, labels, gaps=whole.gaps, is_cropped=True)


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
