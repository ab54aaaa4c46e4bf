"""Choosing between a folder's own layout and the tables that lie in it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import squeezed
from fsbench.datasets.readers import tables
from fsbench.datasets.readers.columns import NoLabelsError, are_alike, has_label_heading, is_measure
from fsbench.datasets.readers.files import File
from fsbench.datasets.readers.folder import Tree
from fsbench.datasets.readers.image_lists import ImageList, SeveralImageColumnsError, find_image_list
from fsbench.datasets.readers.listed import (
    Rows,
    any_column_is,
    grouped,
    labels_of,
    listing_of,
    merged,
    read_lists,
    rows_of,
)
from fsbench.datasets.readers.listing import (
    LayoutOptions,
    Listing,
    UnfitOptionError,
    are_like_splits,
    split_within,
    words_of,
)
from fsbench.datasets.readers.locating import Locator, is_container
from fsbench.datasets.readers.walking import is_image, list_folder

_DEEPEST_TABLE = 2
_MOST_FOLDERS = 12  # more than this are classes, and listing their files again would be slow
_MOST_TABLES = 24  # more in a folder are one for each image, or for each run of some program
_TABLE_FOLDERS = frozenset({"split", "splits", "label", "labels", "annotations", "meta", "metadata", "lists", "csv"})


def read_with_tables(roots: Sequence[Path], tree: Tree, hints: LayoutOptions) -> Listing:
    """`roots` lead from the folder that was named, through any wrappers, to that of the `tree`."""
    found = {root: tables_in(root) for root in roots[:-1]} | {roots[-1]: list(_tables_below(roots[-1]))}
    root = next((root for root, paths in found.items() if paths), roots[-1])
    locator, classes = Locator(root), {file.label for file in tree.files}
    has_classes = len(classes) > 1 and not are_like_splits(classes) and not _are_containers(classes)
    paths = [path for listed in found.values() for path in listed]
    try:
        lists = _image_lists(paths, locator, hints, tree, has_classes)
        if lists and has_classes and not hints.given("image_column", "label_column"):
            listing = _against_folders(lists, locator, tree)
        else:
            listing = read_lists(lists, locator, hints, keeps_lone_split=False) if lists else None
    except UnfitOptionError:
        raise
    except InputError as error:
        raise InputError(f"{error} To ignore the tables, add --labels none.") from error
    sheets = [name for root in roots for name in list_folder(root)[1] if name.lower().endswith(tables.WORKBOOKS)]
    tree.ignore([name for name in sheets if _is_likely_of_labels(name, has_classes)], tables.WORKBOOK_REMEDY)
    holders = {
        listed.table.path.relative_to(tree.root).parts[0] for listed in lists if tree.root in listed.table.path.parents
    }
    return listing or tree.listing(not_classes=holders)


def tables_in(folder: Path) -> list[Path]:
    names = list_folder(folder)[1]
    found = [Path(name) for name in names if name.lower().endswith(tables.SUFFIXES)]
    images = {name.rpartition(".")[0] for name in names if is_image(name)} if found else set()
    found = [name for name in found if name.stem not in images and name.stem.rpartition(".")[0] not in images]
    found = [name for name in found if _could_hold_labels(name)]
    if len(found) > _MOST_TABLES:
        found = [name for name in found if name.suffix.lower() != ".json" or name.stem.isalpha()][:_MOST_TABLES]
    return [folder / name for name in found]


def _are_containers(folders: Collection[str]) -> bool:
    """As `images` is, and as `HAM_images_1` and `HAM_images_2` are."""
    names = {tuple(words_of(name)) for name in folders}
    return any(map(is_container, folders)) or (len(names) == 1 and any(map(is_container, names.pop())))


def _is_likely_of_labels(name: str, has_classes: bool) -> bool:
    is_named_so = not {"labels", "metadata", "annotations"}.isdisjoint(words_of(name))
    return is_named_so or (not has_classes and not name.lower().endswith((".json", ".txt")))


def _could_hold_labels(name: Path) -> bool:
    words = words_of(name.stem)
    if name.suffix.lower() == ".txt":
        return bool(split_within(name.stem)) or "labels" in words or "trainval" in words
    return "submission" not in words  # a competition's sample has made-up labels


def _tables_below(root: Path) -> Iterator[Path]:
    level = [root]
    for depth in range(_DEEPEST_TABLE + 1):
        for folder in level:
            yield from tables_in(folder)
        level = [folder / name for folder in level for name in list_folder(folder)[0]] if depth < _DEEPEST_TABLE else []
        if len(level) > _MOST_FOLDERS:
            level = [folder for folder in level if folder.name.lower() in _TABLE_FOLDERS]


def _image_lists(
    paths: Sequence[Path], locator: Locator, hints: LayoutOptions, tree: Tree, has_classes: bool
) -> list[ImageList]:
    lists, others, failures, unfit = [], [], {}, None
    for path in paths:
        try:
            listed = find_image_list(path, locator, hints)
        except UnfitOptionError as error:
            unfit = unfit or error
        except InputError as error:
            failures[path] = error
        else:
            if not listed:
                others.append(path.name)
            elif not _only_measures(listed):
                lists.append(listed)
    for path, failure in failures.items():
        if lists or not has_classes or split_within(path.stem) or isinstance(failure, SeveralImageColumnsError):
            raise failure
        tree.warnings.append(f"Ignoring a table: {str(failure).replace(str(path), path.name)}")
    if unfit and not lists:
        raise unfit
    if not lists:
        tree.ignore(
            [name for name in others if _is_likely_of_labels(name, has_classes)],
            "no column names the images; --labels FILE says why",
        )
    splits = {split for listed in lists if listed.is_of_folders for split in listed.splits}
    return [listed for listed in lists if len(splits) > 1 or not listed.is_of_folders]


def _only_measures(listed: ImageList) -> bool:
    if listed.split_column or has_label_heading(listed.others):
        return False
    named = [name for name in listed.others if words_of(name) not in ([], ["id"], ["index"], ["unnamed"])]
    title = [word for word in words_of(listed.table.path.stem) if word not in ("image", "img", "file")]
    return (bool(title) and all(map(is_measure, title))) or (bool(named) and all(map(is_measure, named)))


def _against_folders(lists: Sequence[ImageList], locator: Locator, tree: Tree) -> Listing | None:
    """None where the class folders are the dataset, because the tables add nothing to them."""
    prefix = "".join(f"{part}/" for part in tree.root.relative_to(locator.root).parts)
    by_name = {prefix + file.name: file for file in tree.files}
    parts = [rows for group in grouped(lists) if (rows := _rows_beside_folders(group, locator, by_name, tree))]
    rows = merged(parts)
    pairs = [(file, by_name[file.name]) for file in rows.files if file.name in by_name]
    if not pairs:
        return listing_of(rows, locator.root, LayoutOptions()) if rows.files else None
    listed, in_folders = ([file.label for file in side] for side in zip(*pairs, strict=True))
    if not are_alike(listed, in_folders):
        if set(map(squeezed, set(listed))) & set(map(squeezed, set(in_folders))):
            usual = {
                folder: label
                for (label, folder), _ in Counter(zip(listed, in_folders, strict=True)).most_common()[::-1]
            }
            odd = next((file for file, folder in pairs if file.label != usual[folder.label]), pairs[0][0])
            raise InputError(
                f"The classes in {rows.tables} are not those of the class folders in {tree.root}, as for {odd.name}. "
                f"To take the table's, add --labels {rows.lists[0].name}."
            )
        rows.warnings.append(f"The classes are those in {rows.tables}, and not the folders. --labels none takes those.")
    elif not _adds_splits(pairs):
        if len({file.name for file, _ in pairs}) < len(tree.files):
            tree.warnings.append(_part_warning(rows))
        return None
    return listing_of(rows, locator.root, LayoutOptions())


def _rows_beside_folders(
    group: Sequence[ImageList], locator: Locator, by_name: dict[str, File], tree: Tree
) -> Rows | None:
    """Beside class folders, a column is the class only if its heading says so or the folders bear it out."""
    try:
        labels, failure = labels_of(group, LayoutOptions()), None
    except InputError as error:
        labels, failure = None, error
    try:
        rows = rows_of(group, labels, locator)
    except InputError as error:
        raise failure or error from None
    in_folders = [by_name[file.name].label if file.name in by_name else "" for file in rows.files]
    sizes = Counter(file.label for file in tree.files)
    is_excerpt = len({file.name for file in rows.files}) < sum(sizes[label] for label in set(in_folders)) / 2
    if is_excerpt and len({file.split for file in rows.files}) < 2:
        if rows.files:
            tree.warnings.append(_part_warning(rows))
        return None
    if labels and labels.is_usual:
        return rows
    if not group[0].others or any_column_is(group, in_folders):
        files = [file._replace(label=label or file.label) for file, label in zip(rows.files, in_folders, strict=True)]
        if failure and not isinstance(failure, NoLabelsError):
            tree.warnings.append(
                f"The classes are the folders, as one column of {rows.tables} has them too. "
                "--label-column takes another."
            )
        return replace(rows, files=files, sources=["the class folders"], warnings=[])
    raise failure or NoLabelsError(
        f"{group[0].table.path} lists the images, and its {labels and labels.source} does not agree with their class "
        "folders. If that holds the classes, name it with --label-column."
    )


def _adds_splits(pairs: Sequence[tuple[File, File]]) -> bool:
    """Splits that divide each class's images would only be pooled again."""
    places = {(file.label, file.split) for file, _ in pairs}
    splits, labels = {split for _, split in places} - {None}, {label for label, _ in places}
    counts = Counter(label for label, _ in places)
    divide_classes = sum(counts[label] == 1 for label in labels) >= len(labels) / 2
    return len(splits) > 1 and divide_classes and any(file.split != folder.split for file, folder in pairs)


def _part_warning(rows: Rows) -> str:
    return (
        f"Only some of the images are listed in {rows.tables}, so the class folders are read. "
        f"--labels {rows.lists[0].name} reads the table."
    )
