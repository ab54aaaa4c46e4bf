"""Hugging Face image parquet: one file, or a folder of shards."""

import bisect
import re
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from textwrap import shorten
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.core.log import progress
from fsbench.datasets.images import Images, content_id
from fsbench.datasets.readers.files import list_folder
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, Listing

_LABEL_COLUMNS = ("class_name", "fine_label", "variation", "label", "labels", "class")
_DEEPEST_SHARDS = 3
_MOST_SHARD_FOLDERS = 12
_INDEX_VERSION = 2
_ROW_GROUP_BUDGET = 512 * 2**20

# Parquet reads a whole row group at a time, so recent ones are kept, within one budget for all files.
_row_groups: OrderedDict[tuple[str, int], pa.ChunkedArray] = OrderedDict()


@dataclass(frozen=True)
class ParquetStore:
    path: Path
    stamp: str
    column: str
    group_starts: list[int]
    paths: list[str] | None

    def read(self, row: int) -> bytes:
        group = bisect.bisect_right(self.group_starts, row) - 1
        return _image_bytes(self._row_group(group)[row - self.group_starts[group]].as_py())

    def name(self, row: int) -> str:
        return self.paths[row] if self.paths else f"{self.path.name}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.path}" + (f" ({self.paths[row]})" if self.paths else "")

    def _row_group(self, group: int) -> pa.ChunkedArray:
        key = (self.stamp, group)
        if key not in _row_groups:
            while sum(kept.nbytes for kept in _row_groups.values()) > _ROW_GROUP_BUDGET:
                _row_groups.popitem(last=False)
            with pq.ParquetFile(self.path) as file:
                _row_groups[key] = file.read_row_group(group, columns=[self.column]).column(0)
        _row_groups.move_to_end(key)
        return _row_groups[key]


def find_shards(path: Path) -> list[Path]:
    """The parquet files that `path` stands for; none if it is another layout."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    level = [path]
    for _ in range(_DEEPEST_SHARDS):
        contents = [list_folder(folder) for folder in level]
        shards = [
            folder / name
            for folder, (_, files) in zip(level, contents, strict=True)
            for name in files
            if name.lower().endswith(".parquet")
        ]
        if shards:
            return shards
        level = [folder / name for folder, (folders, _) in zip(level, contents, strict=True) for name in folders]
        if len(level) > _MOST_SHARD_FOLDERS:  # these are classes, and listing their files would be slow
            break
    return []


def read_parquet(shards: list[Path]) -> Listing:
    parts: list[Images] = []
    labels: list[str] = []
    splits: list[Any] = []
    partitions: list[Any] = []
    # Hugging Face calls a dataset's only part "train", so names mean a split only if they differ.
    names_differ = len({_split_in_name(shard) for shard in shards}) > 1
    for shard in progress(shards, "Indexing", "shards"):
        stamp = digest(_INDEX_VERSION, file_stamp(shard))
        index = cached_json("parquet", stamp, partial(_index, shard))
        store = ParquetStore(shard, stamp, index["column"], index["group_starts"], index["paths"])
        parts.append(Images.from_store(store, index["ids"]))
        labels += index["labels"]
        named = [_split_in_name(shard)] * len(index["ids"])
        splits += index["splits"] or (named if names_differ else [None] * len(named))
        partitions += index["partitions"] or named
    if not labels:
        raise InputError(f"{shards[0]} has no rows.")
    if any(splits) and not all(splits):
        raise InputError(f"Only some parquet files in {shards[0].parent} name a split. Name it in all or none.")
    known = [values if all(values) else None for values in (splits, partitions)]
    return Listing("Hugging Face parquet", Images.join(parts), labels, known[0], known[1])


def _split_in_name(shard: Path) -> str | None:
    """`train-00000-of-00002.parquet` and `train/0000.parquet` both hold training rows."""
    words = [*re.split(r"[-_.]", shard.stem.lower()), shard.parent.name.lower()]
    return next((SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS), None)


def _index(shard: Path) -> dict[str, Any]:
    try:
        with pq.ParquetFile(shard) as file:
            column = _image_column(file.schema_arrow, shard)
            counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            return {
                "column": column,
                "group_starts": [0, *accumulate(counts)],
                "labels": _labels(file, shard),
                "splits": _splits(file, shard),
                "partitions": _partitions(file),
                "paths": _paths(file, column),
                "ids": _content_ids(file, column, shard),
            }
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {shard} as parquet: {first_line(error)}") from error


def _image_column(schema: pa.Schema, shard: Path) -> str:
    def holds_files(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    candidates = [field.name for field in schema if holds_files(field.type)]
    usual = [name for name in candidates if name.lower() in ("image", "img")]
    if len(usual or candidates) != 1:
        columns = shorten(", ".join(schema.names), 200)
        raise InputError(
            f"{shard} needs one column of image bytes, best named 'image'; it has {columns}. "
            "Precomputed features are one file, with a list for each row in the column 'features'."
        )
    return str((usual or candidates)[0])


def _image_bytes(cell: dict[str, bytes] | bytes) -> bytes:
    return cell["bytes"] if isinstance(cell, dict) else cell


def _content_ids(file: pq.ParquetFile, column: str, shard: Path) -> list[int]:
    ids: list[int] = []
    for batch in file.iter_batches(batch_size=256, columns=[column]):
        for cell in batch.column(0).to_pylist():
            if not _image_bytes(cell):
                raise InputError(f"Row {len(ids)} of {shard} holds no image bytes. Embed the images in it.")
            ids.append(content_id(_image_bytes(cell)))
    return ids


def _paths(file: pq.ParquetFile, column: str) -> list[str] | None:
    """The images' original paths, if each has its own."""
    kind = file.schema_arrow.field(column).type
    if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
        return None
    paths = file.read(columns=[f"{column}.path"]).flatten().column(0).to_pylist()
    return paths if all(paths) and len(set(paths)) == len(paths) else None


def _find_column(file: pq.ParquetFile, wanted: tuple[str, ...]) -> str | None:
    present = {name.strip().lower(): name for name in file.schema_arrow.names}
    return next((present[name] for name in wanted if name in present), None)


def _labels(file: pq.ParquetFile, shard: Path) -> list[str]:
    column = _find_column(file, _LABEL_COLUMNS)
    if column is None:
        raise InputError(
            f"{shard} has no label column ({', '.join(_LABEL_COLUMNS)}); it has {', '.join(file.schema_arrow.names)}."
        )
    try:
        metadata = parse_json((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
    except (ValueError, AttributeError) as error:
        raise InputError(f"The Hugging Face metadata in {shard} is damaged: {first_line(error)}.") from error
    labels = []
    for row, value in enumerate(file.read(columns=[column]).column(0).to_pylist()):
        # Hugging Face marks a withheld label as -1.
        numbered = isinstance(value, int) and value >= 0 and (not names or value < len(names))
        if not numbered and not (isinstance(value, str) and value.strip()):
            raise InputError(f"Row {row} of {shard} has no usable class: its '{column}' is {value!r}.")
        labels.append(names[value] if numbered and names else str(value).strip())
    return labels


def _splits(file: pq.ParquetFile, shard: Path) -> list[str] | None:
    column = _find_column(file, ("split",))
    if column is None:
        return None
    values = [str(value).strip().lower() for value in file.read(columns=[column]).column(0).to_pylist()]
    unknown = sorted(set(values) - SPLIT_SPELLINGS.keys())
    if unknown:
        raise InputError(f"The '{column}' column of {shard} holds '{unknown[0]}'. Use train, val or test.")
    return [SPLIT_SPELLINGS[value] for value in values]


def _partitions(file: pq.ParquetFile) -> list[str] | None:
    column = _find_column(file, ("source_split",))
    return list(file.read(columns=[column]).column(0).to_pylist()) if column else None
