"""Hugging Face image parquet: one file, or a folder of shards."""

import bisect
import os
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, first_line
from fsbench.core.names import some, squeezed
from fsbench.datasets.image_info import FILES_PER_TASK, ImageInfo, cached_info, info_key, info_of_bytes
from fsbench.datasets.images import Images, indexed
from fsbench.datasets.readers.arrow import HUB_LABEL_HEADINGS, holds_files, image_heading, text_columns
from fsbench.datasets.readers.columns import Labels, NoLabelsError, choose_labels
from fsbench.datasets.readers.listing import SPLIT_REMEDY, LayoutOptions, Listing, split_named, split_within
from fsbench.datasets.readers.walking import list_folder

_DEEPEST_SHARDS = 3
_MOST_SHARD_FOLDERS = 12
_INDEX_VERSION = 3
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
    """The parquet files of images in a folder; none if it is another layout."""
    level = [path]
    for _ in range(_DEEPEST_SHARDS):
        contents = [list_folder(folder) for folder in level]
        found = (folder / name for folder, (_, files) in zip(level, contents, strict=True) for name in files)
        if shards := [file for file in found if file.name.lower().endswith(".parquet") and holds_images(file)]:
            return shards
        level = [folder / name for folder, (folders, _) in zip(level, contents, strict=True) for name in folders]
        if len(level) > _MOST_SHARD_FOLDERS:  # these are classes, and listing their files would be slow
            break
    return []


def holds_images(path: Path) -> bool:
    """And not only their paths, which makes it a label table."""

    def read_info() -> bool:
        with _opened(path) as file:
            columns = [field.name for field in file.schema_arrow if holds_files(field.type)]
            first = next(file.iter_batches(batch_size=1, columns=columns), None) if columns else None
            return bool(columns) and (first is None or any(_image_bytes(cell[0].as_py()) for cell in first.columns))

    return bool(cached_json("parquet", digest("holds images", file_stamp(path)), read_info))


def read_columns(path: Path, without: str | None = None) -> dict[str, list[str]]:
    with _opened(path) as file:
        return text_columns(file.schema_arrow, lambda name: file.read(columns=[name]).column(0), path, without)


def read_parquet(shards: list[Path], hints: LayoutOptions) -> Listing:
    stores = {shard: _store(shard, hints) for shard in shards}
    columns = {shard: read_columns(shard, store.column) for shard, store in stores.items()}
    stated = {name: {shard: _take(columns[shard], name) for shard in shards} for name in ("split", "sourcesplit")}
    labels, chosen = _labels(columns, hints)
    kept = {shard: [row for row, label in enumerate(labels.get(shard, ())) if label] for shard in shards}
    warnings = [warning for choice in chosen for warning in choice.warnings]
    if unlabelled := [shard.name for shard in shards if not kept[shard] and stores[shard].group_starts[-1]]:
        warnings.append(f"Ignoring {some(unlabelled)}, whose labels are withheld.")
    warnings += _missing_shards(shards)
    shards = [shard for shard in shards if kept[shard]]
    if not shards:
        raise InputError(
            f"{next(iter(stores))} has no usable class in any row. Name another column with --label-column."
        )
    _refuse_configurations({shard: set(filter(None, labels[shard])) for shard in shards})

    info = _info([stores[shard] for shard in shards])
    images = Images.join([indexed(stores[shard], info[shard]).select(kept[shard]) for shard in shards])
    splits: list[Any] = []
    partitions: list[Any] = []
    # Hugging Face calls a dataset's only part "train", so names mean a split only if they differ.
    names_differ = len(set(map(_split_in_name, shards))) > 1
    for shard in shards:
        named, (own, source) = _split_in_name(shard), (values[shard] for values in stated.values())
        spelled = {value: _split(value, shard) for value in set(own or ())}
        splits += [spelled[own[row]] if own else named if names_differ else None for row in kept[shard]]
        partitions += [source[row] if source else named for row in kept[shard]]
    if any(splits) and not all(splits):
        raise InputError(
            f"Only some parquet files in {shards[0].parent} name a split. Name it in all or none, or give one file as "
            "the --dataset."
        )
    return Listing(
        f"Hugging Face parquet ({chosen[0].source})",
        images,
        [label for shard in shards for label in labels[shard] if label],
        splits if all(splits) else None,
        partitions if all(partitions) else None,
        warnings=warnings,
        hints_used=hints.given("image_column", "label_column"),
    )


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as parquet: {first_line(error)}") from error


def _take(columns: dict[str, list[str]], plain: str) -> list[str] | None:
    return next((columns.pop(name) for name in list(columns) if squeezed(name) == plain), None)


def _labels(
    columns: dict[Path, dict[str, list[str]]], hints: LayoutOptions
) -> tuple[dict[Path, list[str | None]], list[Labels]]:
    """Shards with the same headings get the same label column, since one of them may hold a single class."""
    labels: dict[Path, list[str | None]] = {}
    chosen, failure = [], None
    for headings in dict.fromkeys(map(tuple, columns.values())):
        group = [shard for shard in columns if tuple(columns[shard]) == headings]
        whole = {name: [cell for shard in group for cell in columns[shard][name]] for name in headings}
        try:
            chosen.append(choose_labels(whole, hints.label_column, group[0], HUB_LABEL_HEADINGS))
        except NoLabelsError as error:
            failure = failure or error
            continue
        values = iter(chosen[-1].values)
        labels |= {shard: [next(values) for _ in columns[shard][headings[0]]] for shard in group}
        if "" in chosen[-1].values and (
            blank := next((shard for shard in group if "" in labels[shard] and any(labels[shard])), None)
        ):
            raise InputError(
                f"Row {labels[blank].index('')} of {blank} has no usable class: its {chosen[-1].source} is empty."
            )
    if failure and not chosen:
        raise failure
    return labels, chosen


def _refuse_configurations(classes: dict[Path, set[str]]) -> None:
    """Each configuration of a Hugging Face dataset may number its own classes from 0."""
    numbers: dict[tuple[str, ...], set[str]] = {}
    examples: dict[tuple[str, ...], Path] = {}
    for shard, names in classes.items():
        folders = [
            name for name in shard.parent.parts if not split_named(name.removeprefix("partial-")) and "=" not in name
        ]
        words = [
            word
            for word in re.split(r"[-_. ]", re.sub(r"-\d{5}.*", "", shard.stem))
            if word.isalpha() and len(word) > 1 and not split_named(word)
        ]
        key = (*folders, *(word for word in words if word not in ("of", "part", "data")))
        numbers.setdefault(key, set()).update(filter(str.isdecimal, names))
        examples.setdefault(key, shard)
    for first, second in combinations(numbers, 2):
        if numbers[first] & numbers[second]:
            common = os.path.commonpath([examples[first], examples[second]])
            parts = [examples[key].relative_to(common).parts[0] for key in (first, second)]
            raise InputError(
                f"{parts[0]} and {parts[1]} in {common} look like two configurations, and use the same class numbers, "
                f"which need not mean the same classes. Give one of them, as in --dataset {Path(common, parts[0])}."
            )


def _missing_shards(shards: Sequence[Path]) -> list[str]:
    """`train-00000-of-00003` says how many there are."""
    named = (re.match(r"(.*)-\d+-of-(\d+)", shard.stem) for shard in shards)
    counts = Counter((shard.parent, name[1], int(name[2])) for shard, name in zip(shards, named, strict=True) if name)
    return [
        f"Only {count} of the {whole} shards of '{prefix}' are read."
        for (_, prefix, whole), count in counts.items()
        if count < whole
    ]


def _split_in_name(shard: Path) -> str | None:
    """`train-00000-of-00002.parquet` and `train/0000.parquet` both hold training rows."""
    return split_within(shard.stem) or split_named(shard.parent.name)


def _split(value: str, shard: Path) -> str:
    split = split_named(value)
    if split is None:
        raise InputError(f"The 'split' column of {shard} holds '{value}'. {SPLIT_REMEDY}")
    return split


def _store(shard: Path, hints: LayoutOptions) -> ParquetStore:
    stamp = digest(_INDEX_VERSION, file_stamp(shard), hints.image_column)
    return ParquetStore(shard, stamp, **cached_json("parquet", stamp, partial(_index, shard, hints)))


def _index(shard: Path, hints: LayoutOptions) -> dict[str, Any]:
    with _opened(shard) as file:
        column = image_heading(file.schema_arrow, hints.image_column, shard)
        counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        return {"column": column, "group_starts": [0, *accumulate(counts)], "paths": _paths(file, column)}


def _info(stores: Sequence[ParquetStore]) -> dict[Path, ImageInfo]:
    keys = {store.path: digest(store.stamp, info_key()) for store in stores}
    shards = {keys[store.path]: (store.group_starts[-1], _tasks(store)) for store in stores}
    info = cached_info("parquet", "Indexing", info_of_bytes, shards)
    return {path: info[key] for path, key in keys.items()}


def _tasks(store: ParquetStore) -> Iterator[list[bytes]]:
    row = 0
    with _opened(store.path) as file:
        for batch in file.iter_batches(batch_size=FILES_PER_TASK, columns=[store.column]):
            files = list(map(_image_bytes, batch.column(0).to_pylist()))
            if not all(files):
                row += list(map(bool, files)).index(False)
                raise InputError(
                    f"Row {row} of {store.path} holds no image bytes. Embed all the images in it, or none."
                )
            row += len(files)
            yield files


def _image_bytes(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _paths(file: pq.ParquetFile, column: str) -> list[str] | None:
    """The images' original paths, if each has its own."""
    kind = file.schema_arrow.field(column).type
    if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
        return None
    paths = file.read(columns=[f"{column}.path"]).flatten().column(0).to_pylist()
    return paths if all(paths) and len(set(paths)) == len(paths) else None
