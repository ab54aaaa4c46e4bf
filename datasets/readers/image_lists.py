"""Telling whether a table lists a dataset's images, and in which column."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import some, squeezed
from fsbench.datasets.readers.columns import IMAGE_HEADINGS, find_heading, split_heading
from fsbench.datasets.readers.listing import (
    SPLIT_REMEDY,
    UNLABELLED,
    LayoutOptions,
    MissingFile,
    UnfitOptionError,
    split_named,
    split_within,
    words_of,
)
from fsbench.datasets.readers.locating import Locator, sample_of
from fsbench.datasets.readers.tables import Table, read_table
from fsbench.datasets.readers.walking import files_below, is_image

# A column of plain numbers names files only under a heading with one of these words. It could be anything.
_NAMING_WORDS = frozenset({"id", "image", "img", "file", "filename", "name", "photo", "picture"})


class SeveralImageColumnsError(InputError):
    """A table lists the images, but in more than one column."""


@dataclass(frozen=True, eq=False)
class ImageList:
    table: Table
    image: str  # the heading of the images' column
    name: str  # the table's path from the root
    infers_split: bool = True  # from its name and its folders, where it has no column for that
    is_of_folders: bool = False  # whether its rows were class folders
    gaps: Sequence[MissingFile] = ()

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @cached_property
    def split_column(self) -> str | None:
        return split_heading({name: cells for name, cells in self.table.columns.items() if name != self.image})

    @cached_property
    def others(self) -> list[str]:
        return [name for name in self.table.columns if name not in (self.image, self.split_column)]

    @cached_property
    def named_split(self) -> str | None:
        folders = map(split_within, reversed(self.folder.split("/")))
        return next(filter(None, (split_within(self.table.path.stem), *folders)), None) if self.infers_split else None

    @cached_property
    def splits(self) -> Sequence[str]:
        """Each row's as it is spelled: in a column, or else as the image's first folder. Empty if there is none."""
        if self.split_column:
            cells = self.table.columns[self.split_column]
            for cell in (cell for cell in dict.fromkeys(cells) if not split_named(cell)):
                problem = f"the split '{cell}'" if cell else "no split"
                raise InputError(f"{self.table.place(cells.index(cell))} has {problem}. {SPLIT_REMEDY}")
            return cells
        names = self.table.columns[self.image] if self.infers_split and not self.named_split else []
        tops = [name.replace("\\", "/").removeprefix("./").rpartition("/")[0].partition("/")[0] for name in names]
        return tops if tops and all(map(split_named, set(tops))) else [""] * len(self.table)

    def is_with(self, other: "ImageList") -> bool:
        """Whether they are one table, or one folder's lists of the splits."""
        are_splits = self.table.path.stem != other.table.path.stem and self.folder == other.folder
        return self is other or (are_splits and all(split_named(part.table.path.stem) for part in (self, other)))

    def require_whole_rows(self, labels: Sequence[str]) -> None:
        """A last heading may cover many values, if it does so in every row and is not needed."""
        table = self.table
        is_spare = list(table.columns)[-1] not in (self.image, self.split_column, *labels)
        for row, cell in enumerate(table.columns[self.image] if table.lines else ()):
            if any("\n" in cells[row] and _holds_rows(cells[row], cell) for cells in table.columns.values()):
                raise InputError(
                    f"{table.place(row)} ends a quoted value that holds other rows. Remove the stray quotes."
                )
        if table.long_rows and not (is_spare and len(table.long_rows) == len(table)):
            raise InputError(
                f"{table.place(table.long_rows[0])} has more values than the header. Quote any that hold the separator."
            )


def require_image_list(path: Path, locator: Locator, hints: LayoutOptions, *, infers_split: bool = True) -> ImageList:
    table = read_table(path, _named_columns(hints))
    if not len(table):
        raise InputError(f"{path} has no rows.")
    if listed := _as_list(table, locator, hints, infers_split):
        return listed
    named = [name for name, cells in table.columns.items() if squeezed(name) in IMAGE_HEADINGS or is_image(cells[0])]
    if hints.image_column or named:
        heading = find_heading(list(table.columns), hints.image_column or named[0], "image_column", path)
        cause = f"The images that {path} lists are missing: '{table.columns[heading][0]}' is not in {locator.root}."
    else:
        cause = f"No column of {path} names images in {locator.root}: it has {some(list(table.columns), 12)}."
    raise UnfitOptionError(
        "labels",
        f"{cause} Give the images' folder as the --dataset and the table with --labels, or name the column with "
        "--image-column.",
    )


def find_image_list(path: Path, locator: Locator, hints: LayoutOptions) -> ImageList | None:
    """None for a table of something else."""
    table = read_table(path, _named_columns(hints))
    return _as_list(table, locator, hints, True) if len(table) else None


def _holds_rows(cell: str, image: str) -> bool:
    return is_image(image) and Path(image).suffix in cell.partition("\n")[2]


def _named_columns(hints: LayoutOptions) -> list[str]:
    return [name for name in (hints.image_column, hints.label_column) if name]


def _as_list(table: Table, locator: Locator, hints: LayoutOptions, infers_split: bool) -> ImageList | None:
    name = Path(os.path.relpath(table.path, locator.root)).as_posix()
    folder = name.rpartition("/")[0]
    if hints.image_column:
        named = find_heading(list(table.columns), hints.image_column, "image_column", table.path)
        is_found = locator.share_found(table.columns[named], folder)
        return ImageList(table, named, name, infers_split) if is_found else None
    heading = _image_heading(table, locator, folder)
    if heading is None:
        return _of_folders(table, locator, name)
    if (
        table.lines
        and not table.is_numbered
        and squeezed(heading) not in IMAGE_HEADINGS
        and locator.share_found([heading], folder)
    ):
        table, heading = table.with_headings_as_row(), str(list(table.columns).index(heading) + 1)
    return ImageList(table, heading, name, infers_split)


def _image_heading(table: Table, locator: Locator, folder: str) -> str | None:
    columns = table.columns
    for heading in sorted(
        (name for name in columns if squeezed(name) in IMAGE_HEADINGS),
        key=lambda name: IMAGE_HEADINGS.index(squeezed(name)),
    ):
        if locator.share_found(columns[heading], folder):
            return heading
    with_suffix = [
        name for name, cells in columns.items() if any(is_image(cells[row]) for row in sample_of(len(cells)))
    ]
    found = [name for name in with_suffix if locator.share_found(columns[name], folder)] or [
        name
        for name, cells in columns.items()
        if _could_name_files(name, cells, table) and locator.share_found(cells, folder) > 0.5
    ]
    if len(found) > 1:
        raise SeveralImageColumnsError(
            f"Several columns of {table.path} name images: {some(found)}. Choose one with --image-column."
        )
    return found[0] if found else None


def _could_name_files(heading: str, cells: Sequence[str], table: Table) -> bool:
    distinct = set(cells)
    are_numbers = all(cell.isdecimal() for cell in distinct)
    is_bare = heading == next(iter(table.columns)) and heading.isdecimal() and "labels" in words_of(table.path.stem)
    is_named_so = is_bare or not _NAMING_WORDS.isdisjoint(words_of(heading))
    return len(distinct) > len(cells) / 2 and (is_named_so or not are_numbers)


def _of_folders(table: Table, locator: Locator, name: str) -> ImageList | None:
    """A table that puts class folders into splits, as easyfsl's specs do, becomes a list of their images."""
    split_column = split_heading(table.columns)
    if not (split_column or split_named(table.path.stem)) or any(
        is_image(cells[0]) for cells in table.columns.values()
    ):
        return None
    splits = table.columns[split_column] if split_column else [table.path.stem] * len(table)
    columns = {key: cells for key, cells in table.columns.items() if key != split_column}
    for heading in sorted(columns, key=lambda key: ("/" not in columns[key][0], columns[key][0].isdecimal())):
        cells = columns[heading]
        if len(set(zip(cells, splits, strict=True))) < len(cells):
            continue
        if sum(bool(locator.folder(cells[row])) for row in sample_of(len(cells))) > len(sample_of(len(cells))) / 2:
            if table.lines and not table.is_numbered and locator.folder(heading) and len(table.columns) == 1:
                return _of_folders(table.with_headings_as_row(), locator, name)
            names = next((columns[key] for key in columns if squeezed(key) == "classnames"), None)
            return _expanded(table, cells, names, splits, locator, name)
    return None


def _expanded(
    table: Table, cells: Sequence[str], names: Sequence[str] | None, splits: Sequence[str], locator: Locator, name: str
) -> ImageList | None:
    rows, gaps = [], []
    for row, cell in enumerate(cells):
        folder = locator.folder(cell)
        images = list(filter(is_image, files_below(locator.root, folder))) if folder else []
        rows += [(image, names[row] if names else Path(folder or "").name, splits[row]) for image in images]
        if not images:
            gaps.append(
                MissingFile(UNLABELLED, f"{table.place(row)} names the class folder '{cell}', which has no images.")
            )
    columns = dict(zip(("image", "label", "split"), map(list, zip(*rows, strict=True)), strict=False))
    return ImageList(Table(table.path, columns), "image", name, is_of_folders=True, gaps=gaps) if rows else None
