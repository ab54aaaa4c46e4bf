"""Images or features in arrays, with their labels in the same file or in one beside it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from fsbench.core.errors import InputError
from fsbench.core.names import group_by, some
from fsbench.datasets.deep_images import choose_scaling
from fsbench.datasets.images import Images
from fsbench.datasets.readers import array_files, tables
from fsbench.datasets.readers.array_files import SUFFIXES, Array, Unpacked, images_of, unpack
from fsbench.datasets.readers.columns import Labels, choose_labels, find_heading, take_splits
from fsbench.datasets.readers.files import Tree, base_name, folder_of
from fsbench.datasets.readers.listing import SPLIT_NUMBERS, Claim, Listing, split_named, split_within, words_of

LEARN2LEARN_CACHES = "*-cache-*.pkl"

_LABEL_WORDS = frozenset({"label", "labels", "lbls", "y", "target", "targets", "classes"})
_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "data", "x", *array_files.FEATURE_WORDS})
_NAME_KEYS = ("catnamelabel", "labelcatname", "labelspecificstr", "labelnames", "classnames", "classes", "classtoidx")
_LEAST_ROWS = 10  # an array of fewer, beside other data, is a mean image or the like


class _Part(NamedTuple):
    array: Array
    labels: Labels
    splits: Sequence[str]
    origin: tuple[Path, str]  # of its labels
    states_split: bool = False


def claim(tree: Tree) -> Claim | None:
    names = [name for name in tree.top_files if name.lower().endswith(SUFFIXES)]
    if not names:
        return None
    paths = [tree.root / name for name in names if folder_of(name) in tree.wrappers]
    shapes = (shape for path in paths for shape, _ in array_files.array_shapes(path))
    is_sure = any(len(shape) > 2 and shape[0] >= _LEAST_ROWS and shape[1] > 1 for shape in shapes)
    return Claim(f"arrays ({names[0]})", lambda: read_arrays(tree, names), is_sure)


def read_arrays(tree: Tree, names: Sequence[str]) -> Listing:
    where, options = tree.file or tree.root, tree.options
    if len(sets := [found[0] for found in group_by(names, _dataset_of).values()]) > 1:
        raise InputError(
            f"{where} holds the arrays of several datasets: {some(sets)}. Give the path of one as the --dataset, or "
            "leave the others out with --exclude GLOB."
        )
    files = [unpack(tree.root / name) for name in names]
    arrays = [array for file in files for array in file.arrays]
    if not arrays:
        held = some([key or file.path.name for file in files for key in (*file.lists, *file.names)], 12)
        raise InputError(
            f"{where} holds no array of images [N,H,W] or [N,H,W,3], nor of features [N,D]{held and f', only {held}'}. "
            "Give their file as the --dataset, and any file of labels with --labels."
        )
    if options.image_column:
        headings = [_heading(array.source, array.key) for array in arrays]
        wanted = find_heading(
            dict.fromkeys(headings), _heading(arrays[0].source, options.image_column), "image_column", where
        )
        arrays = [array for array, heading in zip(arrays, headings, strict=True) if heading == wanted]
    else:  # a matrix beside images holds boxes or the like, unless its name says otherwise
        is_meant = [
            bool(one.mapped or _IMAGE_WORDS.intersection(words_of(one.key or one.source.stem))) for one in arrays
        ]
        arrays = list(compress(arrays, is_meant)) or arrays
    sources = _label_files(tree, files, arrays)
    parts = _one_for_each_origin([_part(array, len(arrays), sources, tree) for array in arrays])
    for array in (part.array for part in parts if part.array.may_be_features and not options.pixel_range):
        raise InputError(
            f"The floats in {array.source} could be images or features. For images, give black and white with "
            "--pixel-range LOW,HIGH. For features, pool them to [N,D]."
        )
    if len({part.array.mapped is None for part in parts}) > 1:
        raise InputError(f"{where} holds both images and features. Choose with --image-column.")

    levels = [image for part in parts for image in part.array.levels]
    are_floats = all(part.array.is_float for part in parts if part.array.levels)
    scaling = choose_scaling(levels, are_floats, options.pixel_range) if levels else None
    counts, pixel_range = Counter(part.array.source for part in parts), scaling.pixel_range if scaling else None
    kinds = some(list(dict.fromkeys(part.labels.source for part in parts)))
    return Listing(
        f"{'arrays' if parts[0].array.mapped else 'precomputed features'} ({kinds})",
        Images.join([images_of(part.array, pixel_range, shows_key=counts[part.array.source] > 1) for part in parts]),
        [label for part in parts for label in part.labels.values],
        [split for part in parts for split in part.splits],
        states_split=any(part.states_split for part in parts),
        classes={part.labels.values[0] for part in parts if part.origin == (part.array.source, part.array.key)},
        words={label: name for part in parts for label, name in part.labels.words.items()},
        hints_used=options.given("image_column", "label_column", *(["labels"] if options.tables else [])),
        scaling=scaling,
    )


def _dataset_of(name: str) -> str:
    """What its path says beyond its split. learn2learn names a cache after its dataset."""
    return (
        "/".join(one for one in name.split("/")[:-1] if not split_within(one))
        + base_name(name).rpartition("-cache-")[0]
    )


def _is_of_labels(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words_of(name))


def _label_files(tree: Tree, files: list[Unpacked], arrays: Sequence[Array]) -> list[Unpacked]:
    """Those that the user names. Or else the arrays' own, and any beside them whose names say that they hold labels."""
    paths = tables.named_tables(tree)
    has_own = any(len(cells) == array.count for file in files for cells in file.lists.values() for array in arrays)
    if not (paths or has_own):
        beside = [tree.root / name for name in (tree.inside()[1] if tree.file else tree.top_files)]
        paths = [path for path in beside if path.suffix.lower() in (*SUFFIXES, *tables.SUFFIXES)]
        paths = [path for path in paths if _is_of_labels(path.stem) and all(path != file.path for file in files)]
        paths = [path for path in paths if not tree.file or split_within(path.stem) == split_within(tree.file.stem)]
    others = [unpack(path) if path.suffix.lower() in SUFFIXES else _from_table(path) for path in paths]
    return others if tree.options.tables else files + others


def _from_table(path: Path) -> Unpacked:
    table = tables.read_table(path)
    if all(name in cells for name, cells in table.columns.items()):
        table = table.without_header()
    table.require_whole_rows()
    for name, cells in table.columns.items():
        numbers = [int(cell) for cell in cells if cell.isdecimal()]
        ordered = sorted(numbers)
        if len(numbers) > 2 and numbers != ordered and ordered == list(range(ordered[0], ordered[0] + len(cells))):
            raise InputError(
                f"Labels go with an array's images by their order, but {path} numbers its rows in another, in "
                f"'{name}'. Sort it by that column, or else remove the column, and give it with --labels."
            )
    return Unpacked(path, [], table.columns, {})


def _split_of(path: Path, key: str, tree: Tree) -> str:
    folder = path.parent.name if tree.root in path.parent.parents else ""
    return split_within(key) or split_within(path.stem) or split_within(folder)


def _heading(path: Path, key: str) -> str:
    """What an array is, less its split. One that has no name of its own goes by its file's."""
    if words_of(key) in ([], ["arr"]):
        known = [word for word in words_of(path.stem) if word in _LABEL_WORDS | _IMAGE_WORDS]
        is_first = not key or (key == "arr_0" and known[-1:] != ["data"])
        return known[-1] if known and is_first else key or "_".join(words_of(path.stem))
    return "_".join(word for word in re.split(r"[\W_]+", key) if not split_named(word)) or key


def _part(array: Array, arrays: int, files: Sequence[Unpacked], tree: Tree) -> _Part:
    """Its labels are the nearest lists that have its split and its length."""
    split, where, options = _split_of(array.source, array.key, tree), array.source, tree.options
    lists = [
        (file, key, cells)
        for file in files
        for key, cells in file.lists.items()
        if _split_of(file.path, key, tree) == split or (options.tables and len(files) == 1 and not split_within(key))
    ]
    fitting = [entry for entry in lists if len(entry[2]) == array.count]
    for is_near in (
        where.__eq__,
        lambda path: path.parent == where.parent,
        lambda path: re.findall(r"\d+", path.stem) == re.findall(r"\d+", where.stem),
    ):
        fitting = [entry for entry in fitting if is_near(entry[0].path)] or fitting
    counts = [len(cells) for file, key, cells in lists if _is_of_labels(_heading(file.path, key))]
    if not fitting or (counts and array.count not in counts and not options.label_column):
        array = replace(array, count=min(array.count, (tree.entry and tree.entry.most_per_class) or array.count))
        if not array.classes:  # its own name is a class, as Quick Draw's "train" is
            split = _split_of(where.with_name("_"), folder_of(array.key), tree)
        return _Part(array, _labels_by_shape(array, arrays, counts), [split] * array.count, (where, array.key))
    if len(rivals := list(dict.fromkeys(file.path.name for file, _, _ in fitting))) > 1:
        raise InputError(f"The labels of {where} could be in {some(rivals)}. Choose with --labels FILE.")

    file = fitting[0][0]
    columns = {_heading(file.path, key): cells for _, key, cells in fitting}
    stated = [SPLIT_NUMBERS.get(cell, cell) for cell in take_splits(columns, file.path)]
    wanted = options.label_column and _heading(file.path, options.label_column)
    is_lone = len(columns) == 1 and (options.tables or (file.path != where and _is_of_labels(file.path.stem)))
    labels = choose_labels(
        columns, wanted or (next(iter(columns)) if is_lone else None), file.path, is_published=bool(tree.entry)
    )
    origin = file.path, f"{split} {labels.source}"
    if not wanted:
        labels = _named(
            labels, [file, *(one for one in files if not (one.arrays or _split_of(one.path, "", tree)))], split
        )
    source = labels.source.replace("column", "labels") if file.path == where else f"labels in {file.path.name}"
    return _Part(array, labels._replace(source=source), stated or [split] * array.count, origin, bool(stated))


def _labels_by_shape(array: Array, arrays: int, counts: Sequence[int]) -> Labels:
    """`counts` are the lengths of the lists of labels that do not fit it."""
    if array.classes and not counts:
        return Labels("a class for each row", [str(row * array.classes // array.count) for row in range(array.count)])
    name = base_name(array.key) or array.source.stem.removeprefix("full_numpy_bitmap_")
    is_named_for_images = len(name) > 1 and not _IMAGE_WORDS.isdisjoint(words_of(name)[:2])  # "x" may be a class
    if arrays > 1 and not (counts or is_named_for_images):
        return Labels("a class for each array", [name] * array.count)
    rows = "images" if array.mapped else "rows of features"
    raise InputError(
        f"{array.source} has {array.count} {rows} and {counts[0] if counts else 'no'} labels. "
        "Name their file with --labels FILE."
    )


def _named(labels: Labels, files: Sequence[Unpacked], split: str) -> Labels:
    """Names are used only where they keep every class apart."""
    numbers = set(labels.values) - {"", "-1"}
    for file in files:
        listed = {
            key: {str(at): cell for at, cell in enumerate(cells)}
            for key, cells in file.lists.items()
            if len(cells) != len(labels.values)
        }
        for key, names in (listed | file.names).items():
            is_for_them = "".join(words_of(_heading(file.path, key))) in _NAME_KEYS and split_within(key) in ("", split)
            if is_for_them and numbers <= names.keys() and len({names[number] for number in numbers}) == len(numbers):
                return labels._replace(values=[names.get(value, value) for value in labels.values])
    return labels


def _one_for_each_origin(parts: Sequence[_Part]) -> list[_Part]:
    """Images and their masks, say, fit the same labels."""
    chosen: list[_Part] = []
    for origin, rivals in group_by(parts, lambda part: part.origin).items():
        usual = [part for part in rivals if set(words_of(_heading(part.array.source, part.array.key))) <= _IMAGE_WORDS]
        if len(rivals) > 1 and len(usual) != 1:
            names = some([_heading(part.array.source, part.array.key) for part in rivals])
            raise InputError(f"The labels in {origin[0]} fit {names}. Choose one with --image-column.")
        chosen += usual or rivals
    return chosen
