"""Images whose classes are in label tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.readers.columns import Labels, NoLabelsError, are_alike, choose_labels
from fsbench.datasets.readers.files import File, list_files
from fsbench.datasets.readers.image_lists import ImageList
from fsbench.datasets.readers.listing import (
    UNLABELLED,
    LayoutOptions,
    Listing,
    MissingFile,
    UnfitOptionError,
    split_named,
)
from fsbench.datasets.readers.locating import Locator, Named
from fsbench.datasets.readers.walking import composed, printable


@dataclass
class Rows:
    """What some tables say. The label of a table that has none is UNLABELLED."""

    files: list[File] = field(default_factory=list)
    lists: list[ImageList] = field(default_factory=list)  # where each file is listed
    sources: list[str] = field(default_factory=list)  # of the labels
    gaps: list[MissingFile] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def tables(self) -> str:
        return printable(some([listed.name for listed in dict.fromkeys(self.lists)]))


def read_lists(
    lists: Sequence[ImageList], locator: Locator, hints: LayoutOptions, *, keeps_lone_split: bool
) -> Listing:
    """Beside a table of labels, one that has none is passed over. So is one of other facts about the same images."""
    chosen: list[tuple[list[ImageList], Labels | InputError]] = []
    for group in grouped(lists):
        try:
            chosen.append((group, labels_of(group, hints)))
        except InputError as error:
            chosen.append((group, error))
    sure = [group for group, labels in chosen if isinstance(labels, Labels) and labels.is_usual]
    labelled = {name for group in sure for name in _names_in(group)}
    parts, passed = [], []
    for group, labels in chosen:
        is_about_them = group not in sure and len(_names_in(group) & labelled) > len(_names_in(group)) / 2
        has_none = isinstance(labels, NoLabelsError | UnfitOptionError) and any(
            isinstance(found, Labels) for _, found in chosen
        )
        if is_about_them or has_none:
            passed += [listed.name for listed in group]
        elif isinstance(labels, InputError):
            raise labels
        else:
            parts.append(rows_of(group, labels, locator))
    rows = merged(parts)
    if passed:
        rows.warnings.append(
            f"Ignoring {some(passed)}, with no column that is clearly the class. --labels names the tables."
        )
    return listing_of(rows, locator.root, hints, keeps_lone_split=keeps_lone_split)


def _names_in(group: Sequence[ImageList]) -> set[str]:
    return {name for listed in group for name in listed.table.columns[listed.image]}


def grouped(lists: Sequence[ImageList]) -> list[list[ImageList]]:
    """Tables with the same headings get the same label column, even if one of them has a single class."""
    groups: dict[tuple[str, ...], list[ImageList]] = {}
    for listed in lists:
        groups.setdefault((listed.image, *listed.others), []).append(listed)
    return list(groups.values())


def columns_of(group: Sequence[ImageList]) -> dict[str, list[str]]:
    return {name: [cell for listed in group for cell in listed.table.columns[name]] for name in group[0].others}


def labels_of(group: Sequence[ImageList], hints: LayoutOptions) -> Labels:
    wanted = None if group[0].is_of_folders else hints.label_column
    return choose_labels(columns_of(group), wanted, group[0].table.path)


def rows_of(group: Sequence[ImageList], labels: Labels | None, locator: Locator) -> Rows:
    rows, start = Rows(sources=[labels.source] if labels else [], warnings=list(labels.warnings if labels else ())), 0
    for listed in group:
        table = listed.table
        values = labels.values[start : start + len(table)] if labels else [UNLABELLED] * len(table)
        start += len(table)
        if labels and not any(values):
            rows.warnings.append(f"Ignoring {listed.name}, whose labels are withheld.")
            continue
        listed.require_whole_rows(labels.headings if labels else ())
        named, splits = [], []
        for row, (name, label, split) in enumerate(
            zip(table.columns[listed.image], values, listed.splits, strict=True)
        ):
            if label is not None and name and (label or not labels):
                named.append(Named(name, label, split or table.path.stem))
                splits.append(split_named(split) if split else listed.named_split)
            elif label is not None:
                rows.gaps.append(
                    MissingFile(UNLABELLED, f"{table.place(row)} has no {'label' if name else 'file name'}.")
                )
        names = locator.files(named, listed.folder, table.path) if named else []
        rows.files += [
            File(*parts) for parts in zip(names, (composed(row.label) for row in named), splits, strict=True)
        ]
        rows.lists += [listed] * len(names)
        rows.gaps += listed.gaps
    return rows


def merged(parts: Sequence[Rows]) -> Rows:
    """Tables may repeat one another, as a list of all the images repeats those of the splits, but not disagree."""
    whole, places = Rows(), dict[str, int]()
    for part in parts:
        whole.sources += part.sources
        whole.gaps += part.gaps
        whole.warnings += part.warnings
        for file, listed in zip(part.files, part.lists, strict=True):
            place = places.setdefault(file.name, len(whole.files))
            if place == len(whole.files) or whole.lists[place].is_with(listed):
                whole.files.append(file)
                whole.lists.append(listed)
                continue
            earlier = whole.files[place]
            if earlier.label != file.label or len({earlier.split, file.split} - {None}) > 1:
                raise InputError(
                    f"{whole.lists[place].table.path} and {listed.table.path} give {printable(file.name)} different "
                    f"{'classes' if earlier.label != file.label else 'splits'}. Name the tables to read "
                    "with --labels A,B."
                )
            if file.split:
                whole.files[place], whole.lists[place] = file, listed
    return whole


def listing_of(rows: Rows, root: Path, hints: LayoutOptions, *, keeps_lone_split: bool = False) -> Listing:
    """Exports call their only part "train", so the tables' names mean splits only where they differ."""
    files = rows.files
    if not files:
        raise InputError(f"No row of the tables in {root} has a usable class. Name another column with --label-column.")
    has_split = [listed for file, listed in zip(files, rows.lists, strict=True) if file.split]
    is_stated = keeps_lone_split or any(listed.split_column for listed in has_split)
    if not is_stated and len({file.split for file in files} - {None}) < 2:
        files = [file._replace(split=None) for file in files]
    elif 0 < len(has_split) < len(files):
        lacking = next(listed for file, listed in zip(files, rows.lists, strict=True) if not file.split)
        raise InputError(
            f"{has_split[0].table.path} gives its images a split, and {lacking.table.path} does not. Name the tables "
            "to read with --labels A,B."
        )
    layout = f"the labels in {rows.tables} ({some(list(dict.fromkeys(rows.sources)))})"
    listing = list_files(layout, root, files, rows.gaps, list(dict.fromkeys(rows.warnings)))
    if not listing.labels:
        raise InputError(f"The images that {rows.tables} lists are missing. {listing.gaps[-1].message}")
    return replace(listing, hints_used=hints.given("labels", "image_column", "label_column"))


def any_column_is(group: Sequence[ImageList], labels: Sequence[str]) -> bool:
    return any(are_alike(cells, labels) for cells in columns_of(group).values() if len(cells) == len(labels))
