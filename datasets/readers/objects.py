"""Python datasets: (image, label) pairs such as torchvision's, lists of dicts, and Hugging Face's `datasets`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.names import squeezed
from fsbench.core.processes import pieces
from fsbench.datasets.decoding import MAX_PIXELS, as_ppm, to_rgb
from fsbench.datasets.deep_images import DeepImage, PixelRange, Scaling, choose_scaling, from_pillow
from fsbench.datasets.image_info import FILES_PER_TASK, content_id, info_of_bytes, joined, on_all_cores
from fsbench.datasets.images import Images, indexed
from fsbench.datasets.readers.columns import IMAGE_HEADINGS, as_text, choose_labels, take_splits
from fsbench.datasets.readers.files import File, is_image, list_files
from fsbench.datasets.readers.listing import LayoutOptions, Listing
from fsbench.datasets.readers.shards import class_names, holds_files, image_heading, joined_columns, text_columns

_NO_TRANSFORM = "Pass the dataset with no transform."


@dataclass(frozen=True)
class ObjectStore:
    image_at: Callable[[int], Any]  # a path, a file's bytes, a PIL image or an array
    kind: str
    ids: list[int]
    pixel_range: PixelRange | None = None

    def read(self, row: int) -> bytes:
        stored = _encode(_take(self.image_at(row), self.describe(row)), self.pixel_range)
        if content_id(stored) != self.ids[row]:
            raise InputError(f"{self.describe(row)} changes each time it is read. {_NO_TRANSFORM}")
        return stored

    def name(self, row: int) -> str:
        return str(row)

    def describe(self, row: int) -> str:
        return f"Item {row} of the {self.kind}"


def read_object(dataset: Any, hints: LayoutOptions) -> Listing:
    kind = type(dataset).__name__
    if hasattr(dataset, "iterrows"):  # a DataFrame
        dataset = dataset.to_dict("records")
    if _is_by_split(dataset):
        return _read_records(list(dataset.values()), list(dataset), kind, hints)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)) or isinstance(
        dataset, Mapping
    ):
        raise InputError(
            f"{kind} is not a dataset. Give a name, a path, or an object with a length whose items are "
            "(image, label), or dicts of an image and a label."
        )
    if _is_arrow(dataset) or isinstance(dataset[0], Mapping):
        return _read_records([dataset], [""], kind, hints)
    labels: dict[int, Any] = {}

    def image_at(row: int) -> Any:
        item = dataset[row]
        if not isinstance(item, tuple | list) or len(item) != 2 or not _is_one_label(item[1]):
            raise InputError(
                f"Item {row} of the {kind} is not one (image, label) pair. Pass the dataset, not its tasks."
            )
        labels.setdefault(row, item[1].item() if hasattr(item[1], "item") else item[1])
        return item[0]

    if paths := _files_behind(dataset, image_at):
        root = Path(os.path.commonpath([path.parent.parent for path in paths]))
        listing = list_files("a Python dataset", root, [File(path.relative_to(root).as_posix(), "") for path in paths])
    else:
        images, scaling = images_from(image_at, len(dataset), kind, hints.pixel_range)
        listing = Listing("a Python dataset", images, [], scaling=scaling)
    classes = getattr(_unwrapped(dataset)[0], "classes", None)
    names = _name_labels([labels[row] for row in range(len(dataset))], classes)
    return replace(listing, labels=names, classes=classes if isinstance(classes, list | tuple) else ())


def _unwrapped(dataset: Any) -> tuple[Any, Sequence[int]]:
    """The dataset within any `Subset` or other wrapper, and its rows there."""
    rows: Sequence[int] = range(len(dataset))
    while hasattr(inner := getattr(dataset, "__dict__", {}).get("dataset"), "__getitem__"):
        if "indices" in vars(dataset):
            rows = [int(dataset.indices[row]) for row in rows]
        dataset = inner
    return dataset, rows


def _files_behind(dataset: Any, image_at: Callable[[int], Any]) -> list[Path]:
    """An `ImageFolder`'s files, if its items are just their pixels. It then has the episodes that its folder has."""
    inner, rows = _unwrapped(dataset)
    try:
        paths = [Path(inner.samples[row][0]).absolute() for row in rows]
        for row, path in enumerate(paths):
            with Image.open(path) as stored:
                if _encode(_take(image_at(row), ""), None) != as_ppm(np.asarray(stored.convert("RGB"))):
                    return []
    except (AttributeError, LookupError, TypeError, OSError, ValueError):
        return []
    return paths


def _is_one_label(label: Any) -> bool:
    """MedMNIST's is an array of one."""
    return label is not None and not isinstance(label, list | tuple) and np.prod(np.shape(label)) == 1


def images_from(
    image_at: Callable[[int], Any], count: int, kind: str, pixel_range: PixelRange | None
) -> tuple[Images, Scaling | None]:
    """The scaling is that of deep images in memory. Files keep their bytes, and so their ids."""
    store, deep = ObjectStore(image_at, kind, []), dict[int, tuple[list[float], bool]]()

    def first_read(row: int) -> bytes:
        image = _take(image_at(row), store.describe(row))
        if isinstance(image, DeepImage):
            deep[row] = image.levels, image.is_float
            return _encode(image, image.extremes)
        return _encode(image, None)

    tasks = (list(map(first_read, rows)) for rows in pieces(range(count), FILES_PER_TASK))
    found = on_all_cores(info_of_bytes, tasks, count)
    info, scaling = joined(progress(found, "Indexing", "parts")), None
    if deep:
        levels, are_floats = zip(*deep.values(), strict=True)
        scaling = choose_scaling(levels, all(are_floats), pixel_range)
        store = replace(store, pixel_range=scaling.pixel_range)
        for row in deep:
            info["levels"][row] = deep[row][0]
            info["id"][row] = content_id(_encode(_take(image_at(row), store.describe(row)), scaling.pixel_range))
    store.ids.extend(info["id"].tolist())
    if count:
        store.read(0)
    return indexed(store, info), scaling


def _is_arrow(dataset: Any) -> bool:
    return hasattr(dataset, "with_format") and hasattr(dataset, "features") and hasattr(dataset, "__len__")


def _is_by_split(dataset: Any) -> bool:
    """As a `datasets.DatasetDict` is."""
    return isinstance(dataset, Mapping) and bool(dataset) and all(map(_is_arrow, dataset.values()))


def _read_records(parts: Sequence[Any], names: Sequence[str], kind: str, hints: LayoutOptions) -> Listing:
    read = [(_from_arrow if _is_arrow(part) else _from_dicts)(part, f"The {kind}", hints) for part in parts]
    places = [(image_at, row) for part, (image_at, _) in zip(parts, read, strict=True) for row in range(len(part))]
    columns = joined_columns([own for _, own in read], list(map(len, parts)))
    stated = take_splits(columns, f"The {kind}")
    labels = choose_labels(columns, hints.label_column, f"The {kind}")
    images, scaling = images_from(lambda row: places[row][0](places[row][1]), len(places), kind, hints.pixel_range)
    declared = class_names(parts[0].features.arrow_schema, kind) if _is_arrow(parts[0]) else {}
    return Listing(
        f"a Python dataset ({labels.source})",
        images,
        labels.values,
        stated or [name for name, part in zip(names, parts, strict=True) for _ in range(len(part)) if len(parts) > 1],
        states_split=bool(stated),
        classes={name for listed in declared.values() for name in listed},
        words=labels.words,
        hints_used=hints.given("image_column", "label_column"),
        scaling=scaling,
    )


def _from_arrow(dataset: Any, where: str, hints: LayoutOptions) -> tuple[Callable[[int], Any], dict[str, list[str]]]:
    """In Arrow's form its images are still files, and no transform is applied."""
    raw, schema = dataset.with_format("arrow"), dataset.features.arrow_schema
    if files := [field.name for field in schema if holds_files(field.type)]:
        heading = image_heading(files, schema.names, hints.image_column, where)
    else:
        heading = _image_key(dataset.with_format(None)[0], hints, where)
    images = raw.select_columns([heading])
    columns = text_columns(schema, lambda name: raw.select_columns([name])[:].column(0), where, heading)
    return lambda row: images[row].column(0)[0].as_py(), columns


def _from_dicts(dataset: Any, where: str, hints: LayoutOptions) -> tuple[Callable[[int], Any], dict[str, list[str]]]:
    heading = _image_key(dataset[0], hints, where)
    columns: dict[str, list[str]] = {}
    for row in range(len(dataset)):
        item = dataset[row]
        if not isinstance(item, Mapping) or heading not in item:
            raise InputError(f"{where}'s item {row} is not a dict with the key '{heading}'.")
        for key, value in item.items():
            cell = value.item() if getattr(value, "ndim", None) == 0 else value
            if key != heading and isinstance(cell, str | int | float | list):
                columns.setdefault(str(key), [""] * len(dataset))[row] = as_text(cell)
    return lambda row: dataset[row][heading], columns


def _image_key(item: Mapping[str, Any], hints: LayoutOptions, where: str) -> str:
    paths = [key for key, value in item.items() if isinstance(value, str | os.PathLike) and is_image(os.fspath(value))]
    held = [
        key
        for key, value in item.items()
        if isinstance(value, Image.Image | bytes | Mapping) or getattr(value, "ndim", 0) > 1
    ]
    usual = [key for key in item if squeezed(key) in ("image", "img")]
    found = usual or held or [key for key in paths if squeezed(key) in IMAGE_HEADINGS] or paths
    return image_heading([] if hints.image_column else found, list(item), hints.image_column, where)


def _name_labels(labels: list[Any], class_names: Any) -> list[str]:
    """Names help to find leakage, but are used only where they keep every label apart."""
    distinct = set(labels)
    if isinstance(class_names, list | tuple) and distinct <= set(range(len(class_names))):
        names = {label: str(class_names[int(label)]) for label in distinct}
        if len(set(names.values())) == len(names):
            return [names[label] for label in labels]
    return list(map(as_text, labels))


def _take(image: Any, where: str) -> bytes | Image.Image | DeepImage:
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).expanduser().read_bytes()
        except OSError as error:
            raise InputError(f"{where} is {image}, which cannot be read: {error.strerror}.") from error
    if isinstance(image, bytes):
        return image
    try:
        return from_pillow(image) if isinstance(image, Image.Image) else _from_array(np.asarray(image), where)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{where} cannot be decoded: {error}.") from error


def _encode(image: bytes | Image.Image | DeepImage, pixel_range: PixelRange | None) -> bytes:
    try:
        return image if isinstance(image, bytes) else as_ppm(np.asarray(to_rgb(image, pixel_range)))
    except ValueError as error:
        raise InputError(f"An image of the dataset cannot be decoded: {error}.") from error


def _from_array(values: np.ndarray, where: str) -> Image.Image | DeepImage:
    """[H,W], [C,H,W] or [H,W,C], in 0..1, as whole numbers in 0..255, or of 16 bits."""
    if values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "biuf" or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))):
        raise InputError(f"{where} is not an image: it has shape {list(values.shape)} and type {values.dtype}.")
    if values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise InputError(f"{where} has more than the limit of {MAX_PIXELS:,} pixels.")
    if values.dtype == np.uint16:
        return DeepImage.of(values)
    if values.dtype.kind in "bf" and values.min() >= 0 and values.max() <= 1:
        values = np.rint(values * 255)
    if not (values.min() >= 0 and values.max() <= 255 and (values == np.rint(values)).all()):
        raise InputError(
            f"{where} has values from {values.min():.3g} to {values.max():.3g}, as if normalised. {_NO_TRANSFORM}"
        )
    return Image.fromarray((values[..., 0] if values.shape[2:] == (1,) else values).astype(np.uint8))
