"""Arrow columns, as parquet files and Hugging Face's `datasets` have them."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.core.names import some
from fsbench.datasets.readers.columns import LABEL_HEADINGS, WITHHELD, Ranks, as_text, find_heading, has_label_heading

HUB_LABEL_HEADINGS: Ranks = (
    ("classname",),
    ("finelabel",),
    ("variation",),
    ("label", "labels", "class"),
    LABEL_HEADINGS[-1],
)


def holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def image_heading(schema: pa.Schema, wanted: str | None, where: object) -> str:
    candidates = [field.name for field in schema if holds_files(field.type)]
    if wanted:
        return find_heading(candidates, wanted, "image_column", where)
    found = [name for name in candidates if name.lower() in ("image", "img")] or candidates
    if len(found) != 1:
        raise InputError(
            f"{where} needs one column of images, and has {some(schema.names, 12)}. Name it with --image-column."
        )
    return str(found[0])


def text_columns(
    schema: pa.Schema, read: Callable[[str], Any], where: object, without: str | None = None
) -> dict[str, list[str]]:
    """Those that could name an image, a class or a split. `without` is the column of the images themselves."""
    features, columns = _features(schema, where), {}
    for field in schema:
        is_path = without is None and pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0
        is_plain = not (pa.types.is_nested(field.type) or holds_files(field.type))
        if is_path:
            columns[field.name] = [as_text(cell and cell["path"]) for cell in read(field.name).to_pylist()]
        elif field.name != without and (is_plain or has_label_heading([field.name])):
            names = _class_names(features.get(field.name))
            columns[field.name] = _cells(read(field.name).to_pylist(), names, f"'{field.name}' in {where}")
    return columns


def _features(schema: pa.Schema, where: object) -> dict[str, Any]:
    try:
        return dict(parse_json((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {}))
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"The Hugging Face metadata in {where} is damaged: {first_line(error)}.") from error


def _class_names(feature: Any) -> list[Any]:
    """Of a ClassLabel, or of a list of them."""
    if not isinstance(feature, dict):
        return []
    return feature["names"] if isinstance(feature.get("names"), list) else _class_names(feature.get("feature"))


def _cells(values: list[Any], names: list[Any], where: str) -> list[str]:
    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        if isinstance(value, int) and not -1 <= value < len(names):
            raise InputError(f"The column {where} holds {value}, which is no usable class: it names only {len(names)}.")
        return value if not isinstance(value, int) else WITHHELD if value < 0 else names[value]

    return [as_text(named(value) if names else value) for value in values]
