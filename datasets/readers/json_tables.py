"""The shapes in which JSON holds a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fsbench.core.names import squeezed
from fsbench.datasets.readers.columns import IMAGE_HEADINGS, LABEL_HEADINGS
from fsbench.datasets.readers.listing import split_named
from fsbench.datasets.readers.walking import is_image

Cells = dict[str, list[Any]]

_NAME_LISTS = ("labelnames", "classnames", "classes", "categories", "names")
_NUMBERED_LABELS = frozenset(name for rank in LABEL_HEADINGS for name in rank)


def columns_in(document: Any) -> Cells:
    """A document of no known shape gives one column of the images that it names, so that it is not overlooked."""
    columns = _columns(document)
    if not any(_names_images(cells) for cells in columns.values()) and len(images := list(_images_in(document))) > 1:
        return {"1": images, "a shape that is not known": [None] * len(images)}
    return columns


def _columns(document: Any) -> Cells:
    if isinstance(document, list):
        return _from_rows(document)
    if not isinstance(document, dict) or not document:
        return {}
    values = list(document.values())
    if all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        return _from_coco(document)
    if isinstance(document.get("columns"), list) and _all_are(list, document.get("data")):  # pandas' "split"
        return _from_rows([dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]])
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if not parts:
        return {"key": list(document), "label": values}
    splits = {key: _columns(value) for key, value in parts.items() if split_named(key)}
    if splits and all(key in splits or squeezed(key) in _NAME_LISTS or isinstance(parts[key], dict) for key in parts):
        rows = [row | {"split": split} for split, columns in splits.items() for row in _rows(columns)]
        return _named(_from_rows(rows), parts)
    if (
        isinstance(labels := document.get("labels"), dict)
        and not any(isinstance(v, dict) for v in labels.values())
        and not _all_are(dict, values)
    ):
        return _named({"image": list(labels), "label": list(labels.values())}, parts)  # FiftyOne's
    if _all_are(dict, values):
        if all(key.isdecimal() for key in values[0]):  # pandas' default, by column and then by row
            return {name: [cells.get(row) for row in values[0]] for name, cells in document.items()}
        return _from_rows([{"key": key} | row for key, row in document.items()])
    return _from_lists({key: value for key, value in parts.items() if isinstance(value, list)})


def _from_lists(lists: Cells) -> Cells:
    if nested := [cells for cells in lists.values() if isinstance(cells[0], dict | list)]:
        return _named(_from_rows(max(nested, key=len)), lists)
    has_headings = any(squeezed(key) in (*IMAGE_HEADINGS, *_NUMBERED_LABELS) for key in lists)
    if not has_headings and len({_names_images(cells) for cells in lists.values()}) == 1:  # each class's images
        return _from_rows([{"image": cell, "label": key} for key, cells in lists.items() for cell in cells])
    length = max(map(len, lists.values()), default=0)
    return _named({key: cells for key, cells in lists.items() if len(cells) == length}, lists)


def _from_rows(rows: Sequence[Any]) -> Cells:
    records = [_flat(row) for row in rows]
    headings = dict.fromkeys(heading for record in records for heading in record)
    return {heading: [record.get(heading) for record in records] for heading in headings}


def _flat(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        return {str(place): cell for place, cell in enumerate(row if isinstance(row, list) else [row], 1)}
    record: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            record |= {key: value["path"]} if "path" in value else {f"{key}.{inner}": value[inner] for inner in value}
        else:
            record[key] = value
    return record


def _rows(columns: Cells) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _named(columns: Cells, beside: Mapping[str, Any]) -> Cells:
    """Class numbers become names, where a list of those lies beside the table."""
    lists = [names for key, names in beside.items() if squeezed(key) in _NAME_LISTS and key not in columns]
    names: list[str] = next((names for names in lists if _all_are(str, names) and len(set(names)) == len(names)), [])
    return {
        heading: [names[cell] for cell in cells]
        if squeezed(heading) in _NUMBERED_LABELS and all(type(cell) is int and 0 <= cell < len(names) for cell in cells)
        else cells
        for heading, cells in columns.items()
    }


def _from_coco(document: dict[str, Any]) -> Cells:
    """An image with boxes of several classes has several labels."""
    try:
        files = {image["id"]: image["file_name"] for image in document["images"]}
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels: dict[str, set[str]] = {}
        for item in document["annotations"]:
            labels.setdefault(files[item["image_id"]], set()).add(str(names[item["category_id"]]))
    except (KeyError, TypeError):
        return {}
    return {"file_name": list(labels), "category": list(map(sorted, labels.values()))}


def _all_are(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _names_images(cells: Sequence[Any]) -> bool:
    return any(isinstance(cell, str) and is_image(cell) for cell in cells[:100])


def _images_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and is_image(value):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _images_in(item)
