"""Image files whose classes or splits are in label tables."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fsbench.core.errors import InputError
from fsbench.core.names import group_by, some, squeezed
from fsbench.datasets.readers import tables
from fsbench.datasets.readers.columns import (
    IMAGE_HEADINGS,
    Labels,
    NoLabelsError,
    are_alike,
    choose_labels,
    find_heading,
    is_label_heading,
    is_measure,
    take_splits,
)
from fsbench.datasets.readers.files import File, Tree, base_name, composed, folder_of, is_image, list_files, printable
from fsbench.datasets.readers.listing import (
    LayoutOptions,
    Listing,
    MissingFile,
    UnfitOptionError,
    left_out,
    split_named,
    split_within,
    words_of,
)
from fsbench.datasets.readers.tables import Table

_ROWS_TRIED = 60
# A column of plain numbers names files only under a heading with one of these words. It could be anything.
_NAMING_WORDS = frozenset({"id", "image", "img", "file", "filename", "name", "photo", "picture"})
_LABEL_WORDS = frozenset({"label", "labels", "metadata", "annotations", "trainval"})
# Folders with such names say only that they hold images.
_CONTAINER = re.compile(r"(jpeg)?images?|imgs?|jpe?g|png|data|part|photos|pictures|batch")
_Row = TypeVar("_Row")
_LABEL, _SPLIT = "\0label", "\0split"  # in a place, for the folders that a row's label and split name
_Place = tuple[tuple[str, ...], int]  # the folders before a cell, and how many of its own are another machine's


class _Index:
    """Paths by their names, forgiving a missing suffix, the case, the spelling of accents, and lost leading zeros."""

    def __init__(self, paths: Callable[[], Iterable[str]]) -> None:
        self._paths = paths

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._paths():
            for key in (f"/{_key(path)}", base_name(_key(path))):
                stem = key.rpartition(".")[0]
                number = re.sub(r"(?<![^/])0+(?=\d+$)", "", stem)
                for spelling in dict.fromkeys((key, stem, number)) if is_image(key) else (key,):
                    found.setdefault(spelling, []).append(path)
        return found

    def named(self, cell: str) -> list[str]:
        return self._by_key.get(base_name(_key(cell)), [])

    def locate(self, rows: Sequence[File], table: Path, folder: str) -> list[str]:
        """Each row's path, which need not exist. If a name fits several files, one place must serve every row."""
        fits = [self.named(row.name) for row in rows]
        if all(len(paths) < 2 for paths in fits):
            return [
                paths[0] if paths else posixpath.join(folder, row.name) for row, paths in zip(rows, fits, strict=True)
            ]
        sample = _sample([row for row, paths in zip(rows, fits, strict=True) if paths])
        proposed = sorted({_place_of(row, path) for row in sample for path in self.named(row.name)[:2000]})
        places = [place for place in proposed if sum(bool(self._at(place, row)[0]) for row in sample) > len(sample) / 2]
        tells: tuple[Callable[[_Place], bool], ...] = (
            lambda place: place[1] == min(dropped for _, dropped in places),
            lambda place: "/".join(place[0]) in (folder, ""),
            lambda place: _LABEL in place[0],
            lambda place: _SPLIT in place[0] or split_within(table.stem) in filter(None, map(split_within, place[0])),
            lambda place: bool(folder) and f"{'/'.join(place[0])}/".startswith(f"{folder}/"),
            lambda place: all(name in (_LABEL, _SPLIT) or _is_container(name) for name in place[0]),
        )
        for says_so in tells:
            places = list(filter(says_so, places)) or places
        found = [sorted({path for place in places for path in self._at(place, row)[0]}) for row in rows]
        for row, paths in zip(rows, found if places else fits, strict=True):
            if len(paths) > 1:
                raise InputError(
                    printable(f"'{row.name}' in {table} fits several files: {some(paths)}. ")
                    + "Leave the wrong ones out with --exclude GLOB, or give the images' own folder as the --dataset "
                    "and the table with --labels."
                )
        return [paths[0] if paths else self._at(places[0], row)[1] for row, paths in zip(rows, found, strict=True)]

    def _at(self, place: _Place, row: File) -> tuple[list[str], str]:
        folders = [{_LABEL: row.label, _SPLIT: row.split}.get(name, name) for name in place[0]]
        path = "/".join([*folders, row.name.split("/", place[1])[-1]])
        found = self._by_key.get(f"/{_key(path)}", [])
        return [path] if path in found else found, path


@dataclass(frozen=True, eq=False)
class _ImageList:
    table: Table
    name: str  # its path from the root
    cells: Sequence[str]  # that name the images
    columns: dict[str, list[str]]  # the others, less that of the splits
    splits: Sequence[str]  # from a column
    named_split: str  # from its name, or its folder's
    gaps: Sequence[MissingFile] = ()

    def locate(self, labels: Sequence[str], tree: Tree, index: _Index) -> list[File]:
        """A path that leads to a file means that file. Any other is looked for, but only within the dataset."""
        folder, splits = folder_of(self.name), self.splits or [self.named_split] * len(self.cells)
        rows = list(map(File, self.cells, labels or [""] * len(self.cells), splits))
        paths = [_as_written(tree, folder, cell) for cell in self.cells]
        if not all(paths):
            found = index.locate(rows, self.table.path, "" if folder.startswith("..") else folder)
            paths = [path or other for path, other in zip(paths, found, strict=True)]
        tops = {top: split_within(top) for top in {folder_of(path).partition("/")[0] for path in paths}}
        if not any(splits) and all(tops.values()) and all(map(_is_container, tops)):  # train/..., test/...
            splits = [tops[folder_of(path).partition("/")[0]] for path in paths]
        return [File(path, composed(row.label), split) for path, row, split in zip(paths, rows, splits, strict=True)]


def read_lists(tree: Tree) -> Listing | None:
    """None if no table gives the images classes or splits."""
    index, options = _Index(lambda: filter(is_image, tree.below())), tree.options
    if named := [tree.file] if tree.file else tables.named_tables(tree) or tree.coop_lists:
        lists = [_image_list(path, tree, index, is_named=True) for path in named]
        return _listing([one for one in lists if one], tree, index, is_named=True)
    try:
        lists, failures = [], list[InputError]()
        for path in _tables_in(tree):
            try:
                lists.append(_image_list(path, tree, index, is_named=False))
            except UnfitOptionError as error:
                failures.append(error)
        if failures and not any(lists):
            raise failures[0]
        return _listing([one for one in lists if one], tree, index, is_named=bool(options.label_column))
    except UnfitOptionError:
        raise
    except InputError as error:
        raise InputError(f"{error} --labels FILE names the tables to read, and --labels none ignores them.") from error


def _tables_in(tree: Tree) -> list[Path]:
    """Not the notes on single images, nor a competition's sample with its made-up labels, nor a table's workbook."""
    names = [name for name in tree.top_files if name.lower().endswith((*tables.SUFFIXES, *tables.WORKBOOKS))]
    images = {name for folder in set(map(folder_of, names)) for name in tree.inside(folder)[1] if is_image(name)}
    images |= {name.rpartition(".")[0] for name in images}
    paths = [Path(name) for name in names if name.rpartition(".")[0] not in images and "submission" not in name.lower()]
    saved = {path.with_suffix("") for path in paths if path.suffix.lower() in tables.SUFFIXES}
    return [
        tree.root / path
        for path in paths
        if path.suffix.lower() in tables.SUFFIXES or path.with_suffix("") not in saved
    ]


def _image_list(path: Path, tree: Tree, index: _Index, *, is_named: bool) -> _ImageList | None:
    """None for a table of something else."""
    options, name = tree.options, Path(os.path.relpath(path, tree.root)).as_posix()
    is_of_labels = bool(split_within(path.stem)) or not _LABEL_WORDS.isdisjoint(words_of(path.stem))
    try:
        table = tables.read_table(path, (options.image_column, options.label_column))
    except InputError:
        # Most files with these suffixes are no tables.
        if is_named or is_of_labels or path.suffix.lower() not in (".txt", ".mat"):
            raise
        return None
    if is_named and not len(table):
        raise InputError(f"{path} has no rows.")

    def exists(cell: str) -> bool:
        return bool(cell and (_as_written(tree, folder_of(name), _plain(cell)) or index.named(_plain(cell))))

    image = _image_heading(table, options, exists) if len(table) else None
    if image and table.header and squeezed(image) not in IMAGE_HEADINGS and _is_a_row(table, image, exists):
        image, table = str(table.header[1].index(image) + 1), table.without_header()
    folders = [] if name.startswith("..") else folder_of(name).split("/")
    split = next(filter(None, map(split_within, (path.stem, *reversed(folders)))), "")
    if image:
        columns = {heading: cells for heading, cells in table.columns.items() if heading != image}
        splits, last = take_splits(columns, path), list(table.columns)[-1]
        table.require_whole_rows(
            last not in columns or len(columns) == 1 or is_label_heading(last) or last == options.label_column
        )
        for row in (row for row, cell in enumerate(table.columns[image]) if not cell):
            raise InputError(f"{table.place(row)} has no file name. Fill it in, or remove the row.")
        return _ImageList(table, name, list(map(_plain, table.columns[image])), columns, splits, split)
    if len(table) and (listed := _of_class_folders(table, name, split, tree)):
        return listed
    absent = [
        cells[0]
        for key, cells in table.columns.items()
        if cells and (is_image(cells[0]) or key == options.image_column)
    ]
    is_labelled, is_csv = any(map(is_label_heading, table.columns)), path.suffix.lower() in (".csv", ".tsv")
    seems_meant = is_of_labels and is_csv and (is_labelled or not split) and not _names_folders(table, tree)
    if not (is_named or seems_meant or (is_labelled and absent)):
        return None
    cause = f"No column of {path} names images in {tree.root}: it has {some(list(table.columns), 12) or 'none'}"
    if absent:
        cause = f"The images that {path} lists are missing: '{absent[0]}' is not in {tree.root}"
    message = f"{cause}. Give the images' folder as the --dataset, or name their column with --image-column."
    raise UnfitOptionError("labels", message) if is_named else InputError(message)


def _image_heading(table: Table, options: LayoutOptions, exists: Callable[[str], bool]) -> str | None:
    columns = {name: _sample(cells) for name, cells in table.columns.items()}
    if options.image_column:
        heading = find_heading(columns, options.image_column, "image_column", table.path)
        return heading if any(map(exists, columns[heading])) else None

    def could_name_files(name: str) -> bool:
        is_named_so = name == "1" or not _NAMING_WORDS.isdisjoint(words_of(name))
        is_plausible = is_named_so or not all(map(str.isdecimal, columns[name]))
        return is_plausible and len(set(filter(exists, columns[name]))) > len(columns[name]) / 2

    sure = [name for name, cells in columns.items() if squeezed(name) in IMAGE_HEADINGS or any(map(is_image, cells))]
    found = [name for name in sure if any(map(exists, columns[name]))] or list(filter(could_name_files, columns))
    found = [name for name in found if squeezed(name) in IMAGE_HEADINGS] or found
    # A file's name, and its path, are one answer. The longer says more.
    stems = {tuple(base_name(_key(_plain(cell))).partition(".")[0] for cell in columns[name]) for name in found}
    if len(stems) > 1 or sum("/" in _plain(columns[name][0]) for name in found) > 1:
        raise InputError(f"Several columns of {table.path} name images: {some(found)}. Choose one with --image-column.")
    return max(found, key=lambda name: len(columns[name][0]), default=None)


def _is_a_row(table: Table, image: str, exists: Callable[[str], bool]) -> bool:
    """Whether what was taken for the header names an image, or has a value that the rows repeat."""
    return exists(image) or any(name in cells for name, cells in table.columns.items())


def _names_folders(table: Table, tree: Tree) -> bool:
    names = {_key(base_name(folder)) for folder in tree.inside(tree.wrappers[-1])[0]}
    return any(len(names.intersection(map(_key, cells))) > 1 for cells in table.columns.values())


def _of_class_folders(table: Table, name: str, split: str, tree: Tree) -> _ImageList | None:
    """A table that puts class folders into splits, as easyfsl's specs do, becomes a list of their images."""
    index = _Index(lambda: {folder_of(path) for path in tree.below() if is_image(path)})
    if table.lines and table.path.suffix == ".txt" and not index.named(table.lines[0][1][0]):  # names with spaces
        table = Table.of_lines(table.path, [(number, [" ".join(cells)]) for number, cells in table.lines], None)
    if table.header and any(map(index.named, table.header[1])):
        table = table.without_header()
    columns = dict(table.columns)
    stated = [
        key for key, cells in columns.items() if sum(bool(index.named(_plain(one))) for one in cells) > len(cells) / 2
    ]
    splits = stated and (take_splits(columns, table.path) or [split] * len(table))
    stated = [key for key in stated if len(set(zip(columns.get(key, ()), splits, strict=False))) == len(table)]
    if not (stated and any(splits)):
        return None
    cells = columns[min(stated, key=lambda heading: ("/" not in columns[heading][0], columns[heading][0].isdecimal()))]
    folders = index.locate(
        [File(_plain(cell), "", one) for cell, one in zip(cells, splits, strict=True)], table.path, ""
    )
    names = next((columns[key] for key in columns if squeezed(key) == "classnames"), list(map(base_name, folders)))
    members = [list(filter(is_image, tree.below(folder))) if index.named(folder) else [] for folder in folders]
    gaps = [
        MissingFile(f"{table.place(row)} names the class folder '{cells[row]}', which has no images.")
        for row, images in enumerate(members)
        if not images and cells[row] not in tree.excluded
    ]
    rows = [(image, names[row], splits[row]) for row, images in enumerate(members) for image in images]
    images, labels, parts = map(list, zip(*rows, strict=True))
    return _ImageList(table, base_name(name), images, {"class": labels}, parts, "", gaps)


def _listing(lists: Sequence[_ImageList], tree: Tree, index: _Index, *, is_named: bool) -> Listing | None:
    """With `is_named`, the user has said that the tables are meant, so the folders have no say."""
    if not lists:
        return None
    chosen = _labels_of(lists, tree, index, is_named)
    has_labels = any(labels.values for labels in chosen.values())
    lists = [one for one in lists if chosen[one].values or one.splits or one.named_split]
    files = _merged({one: one.locate(chosen[one].values, tree, index) for one in lists})
    levels, titles = _class_folders([file.name for file in files]), printable(some([one.name for one in lists]))
    if not has_labels:
        if not levels and is_named:
            raise InputError(f"{titles} has no label column, and its images lie in no class folders. Add one.")
        if not levels:
            return None
        if not are_alike(levels[0], levels[-1]):
            raise InputError(f"{titles} lists images in nested folders, and has no column of their classes. Add one.")
        files = [file._replace(label=label) for file, label in zip(files, levels[0], strict=True)]
    elif levels and not is_named:
        rows = [row for row, file in enumerate(files) if file.label]
        if not any(are_alike([files[row].label for row in rows], [level[row] for row in rows]) for level in levels):
            raise InputError(
                f"The classes in {titles} are not those of the folders in {tree.root}. To take the table's, add "
                f"--labels {lists[0].name}."
            )
    listed = {file.name for file in files}
    unlisted = [] if tree.file else [name for name in tree.below() if is_image(name) and name not in listed]
    # A list of splits is the dataset's own. Any other that thins out the class folders may be someone's excerpt.
    if levels and not is_named and not any(one.splits or one.named_split for one in lists):
        for name in {*map(folder_of, unlisted)}.intersection(map(folder_of, listed)):
            raise InputError(
                f"{titles} lists only some of the images in the class folder {printable(name)}. To take only those, "
                f"add --labels {lists[0].name}."
            )
    stems = {base_name(name).rpartition(".")[0] for name in listed} if unlisted and not levels else ()
    unlisted = [name for name in unlisted if base_name(name).rpartition(".")[0] not in stems]  # masks are not missed
    if tree.excluded:  # the index lacks these files, but they are not missing
        hidden = _Index(lambda: (name for name in Tree(tree.root, LayoutOptions()).below() if name in tree.excluded))
        files = [file for file in files if os.path.lexists(tree.root / file.name) or not hidden.named(file.name)]
    sources = some(list(dict.fromkeys(labels.source for labels in chosen.values() if labels.values))) or "class folders"
    return list_files(
        f"the labels in {titles} ({sources})",
        tree.root,
        files,
        [gap for one in lists for gap in one.gaps],
        states_split=any(one.splits for one in lists),
        classes={label for level in levels for label in level},
        words={composed(label): name for labels in chosen.values() for label, name in labels.words.items()},
        warnings=left_out(list(map(printable, unlisted)), "that no table lists"),
        hints_used=tree.options.given("image_column", "label_column", *(() if tree.file else ["labels"])),
    )


def _labels_of(lists: Sequence[_ImageList], tree: Tree, index: _Index, is_named: bool) -> dict[_ImageList, Labels]:
    """Tables with the same headings get the same label column, even if one of them has a single class."""
    chosen, lacking = dict.fromkeys(lists, Labels("", ())), list[InputError]()
    groups = group_by(lists, lambda one: tuple(one.columns))
    for headings, group in groups.items():
        path, wanted = group[0].table.path, tree.options.label_column
        title = [word for word in words_of(path.stem) if word not in ("image", "img", "file")]
        # A competition's list of test images has the columns of its training list, less the label.
        lacks_only_label = any(set(headings) < set(other) for other in groups) and wanted not in headings
        is_of_measures = not is_named and title and all(map(is_measure, title))
        if (lacks_only_label or is_of_measures) and not any(map(is_label_heading, headings)):
            continue
        columns = {name: [cell for one in group for cell in one.columns[name]] for name in headings}
        folders = [base_name(folder_of(cell)) for one in group for cell in one.cells]
        if is_named and not wanted and len(headings) == 1:
            wanted = headings[0]
        try:
            labels = choose_labels(columns, wanted, path, folders=folders, is_published=bool(tree.entry))
        except (NoLabelsError, UnfitOptionError) as error:
            lacking.append(error)
            continue
        values = iter(labels.values)
        chosen |= {one: labels._replace(values=[next(values) for _ in one.cells]) for one in group}
    is_only_for_labels = is_named and not any(one.splits or one.named_split for one in lists)
    needs_labels = tree.file or tree.options.label_column or is_only_for_labels
    if lacking and needs_labels and not any(labels.values for labels in chosen.values()):
        raise lacking[0]
    return chosen


def _merged(parts: dict[_ImageList, list[File]]) -> list[File]:
    """Tables may repeat one another, as a list of all the images repeats those of the splits, but not disagree."""
    files, places = list[File](), dict[str, tuple[int, _ImageList]]()
    for listed, rows in parts.items():
        for file in rows:
            place, first = places.setdefault(file.name, (len(files), listed))
            if first is listed:
                files.append(file)
                continue
            labels = {files[place].label, file.label} - {""}
            splits = {split_named(files[place].split), split_named(file.split)} - {""}
            if len(labels) > 1 or len(splits) > 1:
                raise InputError(
                    f"{first.table.path} and {listed.table.path} give {printable(file.name)} different "
                    f"{'classes' if len(labels) > 1 else 'splits'}. Name the tables to read with --labels A,B."
                )
            files[place] = File(file.name, files[place].label or file.label, files[place].split or file.split)
    return files


def _class_folders(paths: Sequence[str]) -> list[list[str]]:
    """The ways in which the files' folders could be their classes, from the top folders down."""
    chains = {
        folder: [composed(name) for name in folder.split("/") if name and not _is_container(name)]
        for folder in set(map(folder_of, paths))
    }
    names = {re.sub(r"\d+", "", "/".join(chain)) for chain in chains.values()}
    if len(names) == 1 and any(map(_CONTAINER.fullmatch, words_of(names.pop()))):  # HAM_images_1 and HAM_images_2
        return []
    depths = range(1, max(map(len, chains.values()), default=0) + 1)
    shared = sum(len({tuple(chain[:depth]) for chain in chains.values()}) == 1 for depth in depths)
    levels = [["/".join(chains[folder_of(path)][shared:depth]) for path in paths] for depth in depths[shared:]]
    return [level for level in levels if len(set(level) - {""}) > 1]


def _place_of(row: File, path: str) -> _Place:
    folders, listed, kept = path.split("/")[:-1], _key(row.name).split("/")[:-1], 0
    while kept < min(len(folders), len(listed)) and _key(folders[-1 - kept]) == listed[-1 - kept]:
        kept += 1
    roles = {_key(row.split): _SPLIT, _key(row.label): _LABEL}
    return tuple(roles.get(_key(name), name) for name in folders[: len(folders) - kept]), len(listed) - kept


def _as_written(tree: Tree, folder: str, cell: str) -> str:
    """The file that the cell names from its table's folder, or from the root. Empty if there is none."""
    for path in (posixpath.join(folder, cell), cell)[folder.startswith("..") and not cell.startswith("..") :]:
        if os.path.isfile(full := os.path.join(tree.root, path)):  # noqa: PTH113, PTH118 (Path raises on a long name)
            return Path(os.path.relpath(full, tree.root)).as_posix() if path[0] == "/" or "./" in path else path
    return ""


def _is_container(name: str) -> bool:
    words = words_of(name)
    return bool(split_named(name) or (words and all(_CONTAINER.fullmatch(one) or split_named(one) for one in words)))


def _plain(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./").rstrip("/")


def _key(name: str) -> str:
    return composed(name).lower()


def _sample(rows: Sequence[_Row]) -> Sequence[_Row]:
    return rows[:: len(rows) // _ROWS_TRIED + 1]
