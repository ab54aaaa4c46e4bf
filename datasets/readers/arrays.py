"""Images in arrays, with their labels in the same file or in one beside it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.deep_images import choose_scaling
from fsbench.datasets.images import Images
from fsbench.datasets.readers import tables
from fsbench.datasets.readers.array_files import SUFFIXES, ImageArray, Unpacked, images_of, unpack
from fsbench.datasets.readers.columns import LABEL_HEADINGS, Labels, choose_labels, find_heading, split_heading
from fsbench.datasets.readers.listing import LayoutOptions, Listing, split_named, split_within, splits_in, words_of
from fsbench.datasets.readers.walking import list_folder

LEARN2LEARN_CACHES = "*-cache-*.pkl"

_LABEL_WORDS = frozenset({"label", "labels", "lbls", "y", "target", "targets", "classes"})
_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "data", "x"})
_RANKS = (LABEL_HEADINGS[0], (*LABEL_HEADINGS[1], "y"))
_NAME_KEYS = ("catnamelabel", "labelcatname", "labelspecificstr", "labelnames", "classnames", "classes", "classtoidx")
# Splits number their own classes if one lacks this many images that a random split of images would have given it.
_LEAST_EXPECTED = 8


@dataclass(frozen=True)
class _Part:
    array: ImageArray
    labels: Labels
    splits: Sequence[str | None]
    origin: tuple[Path, str]  # of its labels


def is_label_file(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, *tables.SUFFIXES)) and not _LABEL_WORDS.isdisjoint(words_of(name))


def read_array_file(path: Path, hints: LayoutOptions, label_files: Sequence[Path] = ()) -> Listing:
    unpacked = unpack(path)
    has_labels = any(len(cells) == array.count for cells in unpacked.lists.values() for array in unpacked.images)
    if not (label_files or has_labels):
        siblings = [path.with_name(name) for name in list_folder(path.parent)[1] if is_label_file(name)]
        label_files = [file for file in siblings if file != path and split_within(file.stem) == split_within(path.stem)]
    return read_arrays([path], hints, label_files, only=unpacked)


def read_arrays(
    paths: Sequence[Path], hints: LayoutOptions, label_files: Sequence[Path] = (), only: Unpacked | None = None
) -> Listing:
    """With `only`, the images in other files are not wanted."""
    where = only.path if only else min((path.parent for path in paths), key=lambda folder: len(folder.parts))
    files = [only if only and path == only.path else _read(path) for path in dict.fromkeys([*paths, *label_files])]
    arrays = only.images if only else [array for file in files for array in file.images]
    if not arrays:
        held = some([key or file.path.name for file in files for key in (*file.lists, *file.names)], 12)
        raise InputError(
            f"{where} holds no array of images [N,H,W] or [N,H,W,3]{held and f', only {held}'}. Give the "
            "images' file as the --dataset, and any file of labels with --labels."
        )
    if hints.image_column:
        arrays = _named_arrays(arrays, hints.image_column, where)
    sources = [file for file in files if file.path in label_files] if hints.tables else files
    parts = _one_for_each_origin([_part(array, arrays, sources, hints) for array in arrays])
    parts, warnings = _with_own_numbers(parts)

    deep = [part.array for part in parts if part.array.levels]
    levels = [image for array in deep for image in array.levels]
    scaling = choose_scaling(levels, all(array.is_float for array in deep), hints.pixel_range) if deep else None
    shared = {source for source, count in Counter(part.array.source for part in parts).items() if count > 1}
    images = Images.join(
        [
            images_of(part.array, scaling.pixel_range if scaling else None, shows_key=part.array.source in shared)
            for part in parts
        ]
    )
    labels = [label for part in parts for label in part.labels.values]
    splits = [split for part in parts for split in part.splits]
    kept = [row for row, label in enumerate(labels) if label]
    if not kept or "" in labels:
        raise InputError(f"Some images of {where} have no usable class. Name other labels with --label-column.")
    named = {splits[row] for row in kept}
    if None in named and len(named) > 1:
        raise InputError(
            f"Only some arrays of {where} name a split. Give one file as the --dataset, or choose with --image-column."
        )
    # The split in a lone file's name is ignored, except in learn2learn's caches, as in "...-train.pkl".
    has_splits = len(named) > 1 or (None not in named and bool(re.search(r"-[a-z]+\.p\w+$", paths[0].name)))
    return Listing(
        f"arrays ({some(list(dict.fromkeys(part.labels.source for part in parts)))})",
        images.select(kept),
        [labels[row] or "" for row in kept],
        [splits[row] or "" for row in kept] if has_splits else None,
        warnings=list(dict.fromkeys([*warnings, *(warning for part in parts for warning in part.labels.warnings)])),
        hints_used=hints.given("image_column", "label_column", *(["labels"] if hints.tables else [])),
        scaling=scaling,
    )


def _named_arrays(arrays: Sequence[ImageArray], name: str, where: Path) -> list[ImageArray]:
    headings = [_heading(array.source, array.key) for array in arrays]
    wanted = find_heading(list(dict.fromkeys(headings)), _heading(arrays[0].source, name), "image_column", where)
    return [array for array, heading in zip(arrays, headings, strict=True) if heading == wanted]


def _read(path: Path) -> Unpacked:
    if path.suffix.lower() in SUFFIXES:
        return unpack(path)
    table = tables.read_table(path)
    if table.lines and all(name in cells for name, cells in table.columns.items()):
        table = table.with_headings_as_row()
    for name, cells in table.columns.items():
        numbers = [int(cell) for cell in cells if cell.isdecimal()]
        ordered = sorted(numbers)
        if len(numbers) > 2 and numbers != ordered and ordered == list(range(ordered[0], ordered[0] + len(cells))):
            raise InputError(
                f"Labels go with an array's images by their order, but {path} numbers its rows in another, in "
                f"'{name}'. Sort it by that column, or else remove the column, and give it with --labels."
            )
    return Unpacked(path, [], table.columns, {})


def _split_of(path: Path, key: str) -> str | None:
    return split_within(key) or split_within(path.stem) or split_named(path.parent.name)


def _heading(path: Path, key: str) -> str:
    """What an array is, less its split. One that has no name of its own goes by its file's."""
    if words_of(key) in ([], ["arr"]):
        known = [word for word in words_of(path.stem) if word in _LABEL_WORDS | _IMAGE_WORDS]
        return known[-1] if known else key or "_".join(words_of(path.stem))
    return "_".join(word for word in re.split(r"[\W_]+", key) if not split_named(word)) or key


def _heading_among(path: Path, key: str, keys: Sequence[str]) -> str:
    """Lists that would share a heading, as arr_1 and arr_2 do, keep their keys."""
    heading = _heading(path, key)
    return key if sum(_heading(path, other) == heading for other in keys) > 1 else heading


def _part(array: ImageArray, arrays: Sequence[ImageArray], files: Sequence[Unpacked], hints: LayoutOptions) -> _Part:
    split, where = _split_of(array.source, array.key), array.source
    lists = [
        (file, key, cells)
        for file in files
        for key, cells in file.lists.items()
        if _split_of(file.path, key) == split or (hints.tables and len(files) == 1 and not split_within(key))
    ]
    fitting = [entry for entry in lists if len(entry[2]) == array.count]
    numbers = re.findall(r"\d+", where.stem)
    for is_near in (
        where.__eq__,
        lambda path: path.parent == where.parent,
        lambda path: re.findall(r"\d+", path.stem) == numbers,
    ):
        fitting = [entry for entry in fitting if is_near(entry[0].path)] or fitting
    if not fitting:
        return _Part(array, _labels_by_shape(array, arrays, lists), [split] * array.count, (where, array.key))
    if len(rivals := list(dict.fromkeys(file.path.name for file, _, _ in fitting))) > 1:
        raise InputError(f"The labels of {where} could be in {some(rivals)}. Choose with --labels FILE.")

    file, keys = fitting[0][0], [key for _, key, _ in fitting]
    columns = {_heading_among(file.path, key, keys): cells for _, key, cells in fitting}
    splits = (
        splits_in(columns.pop(heading), file.path) if (heading := split_heading(columns)) else [split] * array.count
    )
    wanted = hints.label_column and _heading_among(file.path, hints.label_column, keys)
    labels = choose_labels(columns, wanted or (next(iter(columns)) if len(columns) == 1 else None), file.path, _RANKS)
    if not hints.label_column:
        labels = _named(
            labels, [file, *(other for other in files if not other.images and _split_of(other.path, "") is None)], split
        )
    source = labels.source.replace("column", "labels") if file.path == where else f"labels in {file.path.name}"
    return _Part(array, replace(labels, source=source), splits, (file.path, f"{split} {labels.headings}"))


def _labels_by_shape(
    array: ImageArray, arrays: Sequence[ImageArray], lists: Sequence[tuple[Unpacked, str, list[str]]]
) -> Labels:
    if array.classes:
        numbers = [str(row * array.classes // array.count) for row in range(array.count)]
        return Labels("a class for each row", list(numbers), True)
    name = array.key.rpartition("/")[2] or array.source.stem
    is_named_for_images = len(name) > 1 and not _IMAGE_WORDS.isdisjoint(words_of(name)[:2])  # "x" may be a class
    if not lists and len(arrays) > 1 and not is_named_for_images:
        return Labels("a class for each array", [name] * array.count, True)
    counted = next(
        (f"{len(cells)} labels" for file, key, cells in lists if is_label_file(f"{_heading(file.path, key)}.npy")),
        "no labels",
    )
    raise InputError(f"{array.source} has {array.count} images and {counted}. Name their file with --labels FILE.")


def _named(labels: Labels, files: Sequence[Unpacked], split: str | None) -> Labels:
    """Names are used only where they keep every class apart."""
    numbers = set(filter(None, labels.values))
    for file in files:
        listed = {
            key: dict(zip(map(str, range(len(cells))), cells, strict=True))
            for key, cells in file.lists.items()
            if len(cells) != len(labels.values)
        }
        for key, names in (listed | file.names).items():
            is_for_them = "".join(words_of(_heading(file.path, key))) in _NAME_KEYS and split_within(key) in (
                None,
                split,
            )
            if is_for_them and numbers <= names.keys() and len({names[number] for number in numbers}) == len(numbers):
                return replace(labels, values=[value and names[value] for value in labels.values])
    return labels


def _one_for_each_origin(parts: Sequence[_Part]) -> list[_Part]:
    """Images and their masks, say, fit the same labels."""
    chosen: list[_Part] = []
    for origin in dict.fromkeys(part.origin for part in parts):
        rivals = [part for part in parts if part.origin == origin]
        usual = [part for part in rivals if set(words_of(_heading(part.array.source, part.array.key))) <= _IMAGE_WORDS]
        if len(rivals) > 1 and len(usual) != 1:
            names = [part.array.key for part in rivals]
            if not all(names) or len(set(names)) < len(names):
                names = [part.array.source.name for part in rivals]
            raise InputError(
                f"The labels in {origin[0]} fit {some(names)}. Choose one with --image-column, or give its file as "
                "the --dataset."
            )
        chosen += usual or rivals
    return chosen


def _with_own_numbers(parts: list[_Part]) -> tuple[list[_Part], list[str]]:
    """tieredImageNet numbers each split's classes from 0. That shows where a split lacks classes that are not rare."""
    counts: dict[str | None, Counter[str]] = {}
    for part in parts:
        for split, label in zip(part.splits, part.labels.values, strict=True):
            counts.setdefault(split, Counter()).update([label] if label else [])
    counts = {split: found for split, found in counts.items() if found}
    if len(counts) < 2 or any(found.keys() != set(map(str, range(len(found)))) for found in counts.values()):
        return parts, []
    fewest, *_, most = sorted(counts.values(), key=len)
    lacked = sum(count for label, count in most.items() if label not in fewest)
    if lacked / most.total() * fewest.total() < _LEAST_EXPECTED:
        return parts, []
    renamed = []
    for part in parts:
        values = [label and f"{split}/{label}" for split, label in zip(part.splits, part.labels.values, strict=True)]
        renamed.append(replace(part, labels=replace(part.labels, values=values)))
    return renamed, [
        "Each split numbers its classes from 0, and they differ in count, so they are read as different classes."
    ]
