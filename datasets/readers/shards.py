"""Hugging Face's files: parquet, and the Arrow files that `save_to_disk` writes. One file, or a folder of shards."""

import bisect
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.core.names import group_by, some, squeezed
from fsbench.datasets.catalogue import CATALOGUE, WORDNET
from fsbench.datasets.image_info import FILES_PER_TASK, cached_info, info_key, info_of_bytes
from fsbench.datasets.images import Images, features_in, indexed
from fsbench.datasets.readers.columns import as_text, choose_labels, find_heading, is_label_heading, take_splits
from fsbench.datasets.readers.files import Tree, base_name, folder_of
from fsbench.datasets.readers.listing import (
    SPLIT_NUMBERS,
    Claim,
    Listing,
    MissingFile,
    left_out,
    split_named,
    split_within,
)

_INDEX_VERSION = 4
_ROW_GROUP_BUDGET = 512 * 2**20
# The hub's two ways to name a split's shards: data/SPLIT-00000-of-00001, and CONFIGURATION/SPLIT/0000.
_SPLIT_OF_SHARD = re.compile(r"(?:.*/)?(?:([^/]+)-\d{5}-of-\d{5}[^/]*|([^/]+)/\d{4})\.parquet")
_COUNTED = re.compile(r"(.*-)(\d+)(-of-(\d+))")

# A whole row group is read at a time, so recent ones are kept, within one budget for all files.
_row_groups: OrderedDict[tuple[str, int], pa.ChunkedArray] = OrderedDict()


class _ArrowFile:
    """With the methods of `pq.ParquetFile` that are needed here. It is memory-mapped, and so is one row group."""

    def __init__(self, table: pa.Table) -> None:
        self.schema_arrow, self.read = table.schema, lambda columns: table.select(columns)
        self.read_row_group = lambda group, columns: table.select(columns)
        self.iter_batches = lambda batch_size, columns: iter(table.select(columns).to_batches(batch_size))


class ShardStore(NamedTuple):
    path: Path
    prefix: str  # of its rows' names, where they have no paths
    stamp: str
    column: str
    group_starts: list[int]
    paths: list[str] | None

    def read(self, row: int) -> bytes:
        group = bisect.bisect_right(self.group_starts, row) - 1
        if (key := (self.stamp, group)) not in _row_groups:
            while sum(kept.nbytes for kept in _row_groups.values()) > _ROW_GROUP_BUDGET:
                _row_groups.popitem(last=False)
            with _opened(self.path) as file:
                _row_groups[key] = file.read_row_group(group, columns=[self.column]).column(0)
        _row_groups.move_to_end(key)
        return _image_bytes(_row_groups[key][row - self.group_starts[group]].as_py())

    def name(self, row: int) -> str:
        return self.paths[row] if self.paths else f"{self.prefix}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.path}" + (f" ({self.paths[row]})" if self.paths else "")

    def tasks(self) -> Iterator[list[bytes]]:
        row = 0
        with _opened(self.path) as file:
            for batch in file.iter_batches(batch_size=FILES_PER_TASK, columns=[self.column]):
                files = list(map(_image_bytes, batch.column(0).to_pylist()))
                if b"" in files:
                    raise InputError(
                        f"Row {row + files.index(b'')} of {self.path} holds no image bytes. Embed them all."
                    )
                row += len(files)
                yield files


def claim(tree: Tree) -> Claim | None:
    """Not of a file that has only the images' paths, which is a label table."""
    # The others are what `datasets` keeps of its `map` and `filter`.
    names = [
        name
        for name in tree.top_files
        if name.lower().endswith((".parquet", ".arrow")) and not base_name(name).startswith("cache-")
    ]
    held = {
        name: cached_json("parquet", digest("holds", file_stamp(tree.root / name)), partial(_holds, tree.root / name))
        for name in names
    }
    for kind in ("images", "features"):
        if shards := [name for name in names if held[name] == kind]:
            return Claim(f"shards ({shards[0]})", partial(_read_shards, tree, shards, kind), kind == "images")
    return None


def whole_splits(names: Sequence[str], where: object) -> tuple[list[str], list[str]]:
    """Those of a repository's files that are not of a further split, such as a corrupted test set; and a warning."""
    splits = {name: match[1] or match[2] for name in names if (match := _SPLIT_OF_SHARD.fullmatch(name))}
    if cut := [folder_of(name) for name, split in splits.items() if split.startswith("partial-")]:
        raise InputError(
            f"{where} has only the first 5 GB of a split, in {cut[0]}, so whole classes may be missing. Get the "
            f"original files. To use this part as it is, add /{cut[0]} to the dataset's path."
        )
    has_usual = any(map(split_named, splits.values()))
    further = {name: split for name, split in splits.items() if has_usual and not split_within(split)}
    warnings = left_out(sorted(set(further.values())), "that are not train, val or test", "splits")
    return [name for name in names if name not in further], warnings


def read_columns(path: Path, without: str | None = None, in_wordnet: bool = False) -> dict[str, list[str]]:
    with _opened(path) as file:
        schema = file.schema_arrow
        return text_columns(schema, lambda name: file.read(columns=[name]).column(0), path, without, in_wordnet)


def joined_columns(parts: Sequence[dict[str, list[str]]], counts: Sequence[int]) -> dict[str, list[str]]:
    """A part that lacks a column has empty cells there."""
    headings = dict.fromkeys(name for part in parts for name in part)
    return {
        name: [cell for part, count in zip(parts, counts, strict=True) for cell in part.get(name, [""] * count)]
        for name in headings
    }


def holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def image_heading(candidates: Sequence[str], headings: Sequence[str], wanted: str | None, where: object) -> str:
    if wanted:
        return find_heading(candidates or headings, wanted, "image_column", where)
    found = [name for name in candidates if name.lower() in ("image", "img")] or candidates
    if len(found) != 1:
        raise InputError(
            f"{where} needs one column of images, and has {some(headings, 12)}. Name it with --image-column."
        )
    return found[0]


def text_columns(
    schema: pa.Schema, read: Callable[[str], Any], where: object, without: str | None = None, in_wordnet: bool = False
) -> dict[str, list[str]]:
    """Those that could name an image, a class or a split. `without` is the column of the images themselves."""
    names, columns = class_names(schema, where), {}
    if in_wordnet:  # the hub's ImageNet has words, in the order of their ids
        ids = sorted(CATALOGUE["imagenet-1k"].split_of_class)
        names |= {key: ids for key, own in names.items() if len(own) == len(ids) and own[0].startswith("tench")}

    def named(value: Any, heading: str) -> Any:
        if isinstance(value, list):
            return [named(one, heading) for one in value]
        if isinstance(value, int) and not -1 <= value < len(names[heading]):
            raise InputError(f"'{heading}' in {where} holds {value}, but names only {len(names[heading])} classes.")
        return value if not isinstance(value, int) else None if value < 0 else names[heading][value]

    for field in schema:
        if without is None and pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
            columns[field.name] = [as_text(cell and cell["path"]) for cell in read(field.name).to_pylist()]
        elif field.name != without and (
            not (pa.types.is_nested(field.type) or holds_files(field.type)) or is_label_heading(field.name)
        ):
            cells = read(field.name).to_pylist()
            columns[field.name] = [as_text(named(cell, field.name) if field.name in names else cell) for cell in cells]
    return columns


def class_names(schema: pa.Schema, where: object) -> dict[str, list[str]]:
    """Of each column that is a ClassLabel, or a list of them."""
    try:
        features = parse_json((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        inner = {name: one.get("feature", one) for name, one in features.items() if isinstance(one, dict)}
        return {
            name: one["names"] for name, one in inner.items() if isinstance(one.get("names"), list) and one["names"]
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"The Hugging Face metadata in {where} is damaged: {first_line(error)}.") from error


def _read_shards(tree: Tree, names: Sequence[str], kind: str) -> Listing:
    names, warnings = (list(names), []) if tree.file else whole_splits(names, tree.root)
    options, paths = tree.options, [tree.root / name for name in names]
    if kind == "images":
        stores = [_store(tree, name) for name in names]
        counts, headings = [store.group_starts[-1] for store in stores], [store.column for store in stores]
    else:
        parts = list(map(_features, paths))
        counts, headings = list(map(len, parts)), ["features"] * len(paths)
    read = partial(read_columns, in_wordnet=bool(tree.entry and tree.entry.vocabulary == WORDNET))
    columns = joined_columns(list(map(read, paths, headings)), counts)
    partitions = next((columns.pop(name) for name in list(columns) if squeezed(name) == "sourcesplit"), [])
    stated = take_splits(columns, paths[0])
    if kind == "features":
        stated = [SPLIT_NUMBERS.get(cell, cell) for cell in stated]
    labels = choose_labels(columns, options.label_column, paths[0], is_published=bool(tree.entry))
    starts = [0, *accumulate(counts)]
    _refuse_configurations(
        tree, {name: set(labels.values[starts[at] : starts[at + 1]]) for at, name in enumerate(names)}
    )
    if kind == "images":
        keys = [digest(store.stamp, info_key()) for store in stores]
        work = {key: (count, store.tasks()) for key, count, store in zip(keys, counts, stores, strict=True)}
        info = cached_info("parquet", "Indexing", info_of_bytes, work)
        parts = [indexed(store, info[key]) for store, key in zip(stores, keys, strict=True)]
    with _opened(paths[0]) as file:
        declared = {name for listed in class_names(file.schema_arrow, paths[0]).values() for name in listed}
    named = [split_within(base_name(name)) or split_within(base_name(folder_of(name))) for name in names]
    return Listing(
        f"{f'Hugging Face {paths[0].suffix[1:]}' if kind == 'images' else 'precomputed features'} ({labels.source})",
        Images.join(parts),
        labels.values,
        stated or np.repeat(named, counts).tolist(),
        states_split=bool(stated),
        partitions=partitions,
        classes=declared,
        words=labels.words,
        gaps=[] if tree.file else _missing_shards(tree, names),
        warnings=warnings,
        hints_used=options.given("image_column", "label_column"),
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        if path.suffix.lower() == ".arrow":
            yield _ArrowFile(pa.ipc.open_stream(pa.memory_map(str(path))).read_all())
        else:
            with pq.ParquetFile(path) as file:
                yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as {path.suffix[1:]}: {first_line(error)}") from error


def _holds(path: Path) -> str:
    with _opened(path) as file:
        columns = [field.name for field in file.schema_arrow if holds_files(field.type)]
        first = next(file.iter_batches(batch_size=1, columns=columns), None) if columns else None
        if columns and (first is None or any(_image_bytes(cell[0].as_py()) for cell in first.columns)):
            return "images"
        return "features" if "features" in map(squeezed, file.schema_arrow.names) else "text"


def _features(path: Path) -> Images:
    with _opened(path) as file:
        heading = find_heading(file.schema_arrow.names, "features", "image_column", path)
        rows = file.read(columns=[heading]).column(0).to_numpy()
    if len(set(map(np.shape, rows))) != 1:
        raise InputError(f"The rows of {path} differ in their number of features, or there are none.")
    return features_in(np.stack(list(rows)), path, path.name)


def _refuse_configurations(tree: Tree, classes: dict[str, set[str]]) -> None:
    """Shards' paths may differ in their splits and their numbers, or each hold one class."""

    def configuration(name: str) -> tuple[str, ...]:
        *folders, stem = re.sub(r"-\d{5}.*|\.\w+$", "", name).split("/")
        folders = [one for one in folders if not (split_named(one) or "=" in one)]
        words = [word for word in re.split(r"[-_. ]", stem) if not re.fullmatch(r"(part|shard|data|of|.)?\d*", word)]
        return *folders, *(word for word in words if not split_named(word.rstrip("0123456789")))

    found = group_by(classes, configuration)
    if len(found) > 1 and any(len(classes[name]) > 1 for name in classes):
        titles = some(["/".join(key) or names[0] for key, names in found.items()], 12)
        raise InputError(
            f"{tree.root} holds {len(found)} configurations: {titles}. They may share photos, or class numbers. Give "
            "the path of one as the --dataset, or leave the others out with --exclude GLOB."
        )


def _missing_shards(tree: Tree, names: Sequence[str]) -> list[MissingFile]:
    """`train-00000-of-00003` says how many there are."""
    gaps = []
    for (start, end), found in group_by(
        filter(None, map(_COUNTED.match, names)), lambda match: (match[1], match[3])
    ).items():
        numbers, count = {int(match[2]) for match in found}, int(found[0][4])
        for number in sorted(set(range(1, count + 1) if count in numbers else range(count)) - numbers):
            if (name := f"{start}{number:0{len(found[0][2])}}{end}{Path(found[0].string).suffix}") not in tree.excluded:
                gaps.append(MissingFile(f"The shard {tree.root / name} is missing."))
    return gaps


def _store(tree: Tree, name: str) -> ShardStore:
    path, wanted = tree.root / name, tree.options.image_column

    def index() -> dict[str, Any]:
        with _opened(path) as file:
            schema, paths = file.schema_arrow, None
            column = image_heading(
                [field.name for field in schema if holds_files(field.type)], schema.names, wanted, path
            )
            if isinstance(file, _ArrowFile):
                counts = [file.read([column]).num_rows]
            else:
                counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            if pa.types.is_struct(kind := schema.field(column).type) and kind.get_field_index("path") >= 0:
                table = file.read(columns=[column if isinstance(file, _ArrowFile) else f"{column}.path"])
                paths = table.flatten().column(f"{column}.path").to_pylist()
        are_own = paths and all(paths) and len(set(paths)) == len(paths)
        return {"column": column, "group_starts": [0, *accumulate(counts)], "paths": paths if are_own else None}

    stamp = digest(_INDEX_VERSION, file_stamp(path), wanted)
    is_in_split_folder = split_within(path.parent.name) and "/" in name  # where every split has the same file names
    return ShardStore(path, name if is_in_split_folder else path.name, stamp, **cached_json("parquet", stamp, index))


def _image_bytes(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""
