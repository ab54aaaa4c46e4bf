"""Python datasets of (image, label) pairs, such as torchvision's and learn2learn's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.decoding import as_ppm, to_rgb
from fsbench.datasets.images import Images, content_id
from fsbench.datasets.readers.listing import Listing

_REMEDY = "Pass the dataset with no transform."


@dataclass(frozen=True)
class ObjectStore:
    dataset: Any
    ids: list[int]

    def read(self, row: int) -> bytes:
        stored = _encode(self.dataset[row][0], self.describe(row))
        if content_id(stored) != self.ids[row]:
            raise InputError(f"{self.describe(row)} changes each time it is read. {_REMEDY}")
        return stored

    def name(self, row: int) -> str:
        return str(row)

    def describe(self, row: int) -> str:
        return f"Item {row} of the {type(self.dataset).__name__}"


def read_object(dataset: Any) -> Listing:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise InputError(
            f"{type(dataset).__name__} is not a dataset. Give a name, a path, or an object with a length whose items "
            "are (image, label)."
        )
    store, labels = ObjectStore(dataset, []), []
    class_names = getattr(dataset, "classes", None)
    for row in progress(range(len(dataset)), "Indexing", "images"):
        item = dataset[row]
        if not isinstance(item, tuple | list) or len(item) != 2 or np.ndim(item[1]) != 0:
            raise InputError(f"{store.describe(row)} is not one (image, label) pair. Pass the dataset, not its tasks.")
        store.ids.append(content_id(_encode(item[0], store.describe(row))))
        labels.append(item[1].item() if hasattr(item[1], "item") else item[1])
    store.read(0)
    return Listing("a Python dataset", Images.from_store(store, store.ids), _name_labels(labels, class_names))


def _name_labels(labels: list[Any], class_names: Any) -> list[str]:
    """Names help to find leakage, but are used only where they keep every label apart."""
    distinct = set(labels)
    if isinstance(class_names, list | tuple) and distinct <= set(range(len(class_names))):
        names = {label: str(class_names[int(label)]) for label in distinct}
        if len(set(names.values())) == len(names):
            return [names[label] for label in labels]
    return [str(label) for label in labels]


def _encode(image: Any, where: str) -> bytes:
    if not isinstance(image, Image.Image):
        image = _from_array(np.asarray(image), where)
    return as_ppm(np.asarray(to_rgb(image)))


def _from_array(values: np.ndarray, where: str) -> Image.Image:
    """[H,W], [C,H,W] or [H,W,C], in 0..1 or as whole numbers in 0..255."""
    if values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "biuf" or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))):
        raise InputError(f"{where} is not an image: it has shape {list(values.shape)} and type {values.dtype}.")
    if values.dtype.kind in "bf" and values.min() >= 0 and values.max() <= 1:
        values = np.rint(values * 255)
    if not (values.min() >= 0 and values.max() <= 255 and (values == np.rint(values)).all()):
        raise InputError(
            f"{where} has values from {values.min():.3g} to {values.max():.3g}, as if normalised. {_REMEDY}"
        )
    return Image.fromarray((values[..., 0] if values.shape[2:] == (1,) else values).astype(np.uint8))
