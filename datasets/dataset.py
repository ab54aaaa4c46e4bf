"""A dataset: a listing of images, divided by class into splits."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import folded, some, some_quoted
from fsbench.core.seeds import derive_seed
from fsbench.datasets.catalogue import WORDNET, Entry, Kind
from fsbench.datasets.images import Images, feature_width, rotated_name
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.readers.listing import SPLITS, UNLABELLED, LayoutOptions, Listing, are_like_splits
from fsbench.datasets.scan import scan, why_unreadable
from fsbench.datasets.split import OWN_VOCABULARY, Split

PYTHON_OBJECT = "a Python object"  # what a file says in place of one
Location = Annotated[
    Any,
    PlainSerializer(
        lambda given: (
            os.fspath(given) if isinstance(given, str | os.PathLike) else None if given is None else PYTHON_OBJECT
        )
    ),
]


@dataclass(frozen=True)
class ClassSplit:
    shares: tuple[float, ...]  # of train, val and test, in any unit
    seed: int

    def __str__(self) -> str:
        return f"classes split {'/'.join(f'{share:g}' for share in self.shares)} with seed {self.seed}"

    def assign(self, class_names: Iterable[str], dataset: str) -> dict[str, str]:
        """By name, so that adding images moves no class."""
        names = sorted(set(class_names), key=lambda name: derive_seed("class split", self.seed, name))
        exact = [len(names) * share / sum(self.shares) for share in self.shares]
        counts = [int(count) for count in exact]
        by_remainder = sorted(range(len(exact)), key=lambda place: counts[place] - exact[place])
        for place in by_remainder[: len(names) - sum(counts)]:
            counts[place] += 1
        for split, share, count in zip(SPLITS, self.shares, counts, strict=True):
            if share and not count:
                raise InputError(f"--class-split leaves no {split} class among the {len(names)} of {dataset}.")
        splits = [split for split, count in zip(SPLITS, counts, strict=True) for _ in range(count)]
        return dict(zip(names, splits, strict=True))


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """What opens a dataset again."""

    name: str
    location: Location  # as the user gave it
    reading: dict[str, Any] = field(default_factory=dict)  # the options that bore on it


class Dataset:
    def __init__(
        self,
        name: str,
        listing: Listing,
        entry: Entry | None = None,
        *,
        spec: Any = None,
        hints: LayoutOptions | None = None,
        class_split: ClassSplit | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        if listing.gaps and not skip_unreadable:
            others = (
                f" {len(listing.gaps) - 1} more are missing; `fsbench data inspect` lists them."
                if len(listing.gaps) > 1
                else ""
            )
            raise InputError(f"{listing.gaps[0].message} Fix that, or go on without it with --skip-unreadable.{others}")
        if not listing.labels:
            raise InputError(f"{name} has no images.")
        is_stated = listing.splits or not {"class_depth", "label_column"}.isdisjoint(listing.hints_used)
        if not is_stated and are_like_splits(set(listing.labels)):
            raise InputError(
                f"All the classes found in {name} are named like splits: {some(sorted(set(listing.labels)))}. "
                "If a table gives the real ones, name it with --labels FILE, or its column with --label-column. "
                "--class-depth 0 reads folders as unlabelled images, and --class-depth 1 takes them for classes."
            )
        self.name, self.entry, self._skip_unreadable = name, entry, skip_unreadable
        self.hints = {key: getattr(hints, key) for key in listing.hints_used}
        self.kind: Kind = entry.kind if entry else "photos"
        self.feature_width = feature_width(listing.images)  # 0 for images
        self.is_labelled = listing.labels[0] != UNLABELLED
        self.listing = _with_official_names(listing, entry) if entry and entry.official else listing
        self._splits: dict[str, Split] = {}
        self.warnings = [*listing.warnings, *_alike_names(self.listing.labels)]

        own_splits = entry.split_of_class if entry and entry.official else self._own_splits(bool(class_split))
        self.class_split = class_split if own_splits is None and not entry and self.is_labelled else None
        if self.class_split:
            own_splits = self.class_split.assign(listing.labels, name)
        reading = self.hints | ({"skip_unreadable": True} if skip_unreadable else {})
        if self.class_split:
            reading |= {"class_split": self.class_split.shares, "class_split_seed": self.class_split.seed}
        self.source = DatasetSource(name, spec, reading)
        self.has_own_split = own_splits is not None
        self._split_of_class = own_splits or dict.fromkeys(listing.labels, "test")

    @cached_property
    def split_names(self) -> list[str]:
        present = {self._split_of_class[self.listing.labels[row]] for row in self._usable_rows}
        return [name for name in SPLITS if name in present]

    @cached_property
    def reading(self) -> str:
        """Its layout, splits, classes and images, in a line."""
        labels, scaling = self.listing.labels, self.listing.scaling
        sizes = Counter(labels[row] for row in self._usable_rows)
        layout = self.listing.layout + (f", with pixels of {scaling.pixel_range}" if scaling else "")
        if not self.is_labelled:
            return f"{layout}: {len(labels):,} images with no classes"
        counts = {
            split: [size for name, size in sizes.items() if self._split_of_class[name] == split] for split in SPLITS
        }
        splits = ", ".join(
            f"{len(found):,} {split} {'class' if len(found) == 1 else 'classes'} ({sum(found):,} images)"
            for split, found in counts.items()
            if found
        )
        return f"{layout}: {splits}; {some_quoted(sizes)}"

    def split(self, name: str) -> Split:
        if name not in self.split_names:
            raise InputError(
                f"{self.name} has no {name} classes, only {' and '.join(self.split_names)} classes. "
                "Choose those with --split."
            )
        if name not in self._splits:
            self._splits[name] = self._build_split(name)
        return self._splits[name]

    def require_labels(self, purpose: str) -> None:
        if not self.is_labelled:
            raise InputError(
                f"{self.name} has no class folders, and {purpose} needs classes. Lay the images out as "
                "<class>/<image>, or name a table of their classes with --labels FILE. A flat folder "
                "serves only to train unsupervised methods and as a fixed set."
            )

    def rows_of(self, split: str) -> list[int]:
        """The split's rows in `listing`, copies and unreadable files included."""
        labels, split_of_class = self.listing.labels, self._split_of_class
        return [row for row in self._usable_rows if split_of_class[labels[row]] == split]

    def _build_split(self, name: str) -> Split:
        entry, rows = self.entry, self.rows_of(name)
        skipped = [gap.message for gap in self.listing.gaps if self._split_of_class.get(gap.label, name) == name]
        if self._skip_unreadable:
            readable = scan(self.listing.images.select(rows)).readable
            skipped += [why_unreadable(self.listing.images, rows[place]) for place in np.flatnonzero(~readable)]
            rows = np.array(rows)[readable].tolist()
            if not rows:
                raise InputError(f"No image in {self.name}'s {name} split can be read. {skipped[-1]}")
        images, labels = self.listing.images.select(rows), [self.listing.labels[row] for row in rows]
        copies = 4 if entry and entry.rotations else 1
        if copies > 1:
            images = Images.join([images.altered(turns=turns) for turns in range(copies)])
            labels = [rotated_name(label, turns) for turns in range(copies) for label in labels]
        elif entry:
            images = images.altered(inverted=entry.inverted)
        data = LabelledImages.group(images, labels, entry.groups(name) if entry else None)
        return Split(
            dataset=self.name,
            name=name,
            data=data,
            kind=self.kind,
            vocabulary=entry.vocabulary if entry else _vocabulary_of(data.class_names),
            variant=self._variant,
            subset=self._is_subset(name, len(rows)),
            duplicates_left_out=(len(images) - len(data)) // copies,
            skipped=tuple(skipped),
            original_sides=entry.original_sides if entry else None,
            whole=self.listing.images,
            reading=self.reading,
            warnings=tuple(self.warnings),
        )

    @property
    def _variant(self) -> str:
        variant, scaling = self.entry.variant if self.entry else str(self.class_split or ""), self.listing.scaling
        if self.entry and self.entry.partition == "test" and self._partitions is None:
            variant = variant.replace("test images", "train and test images pooled")
        scaled = f"pixels scaled from {scaling.pixel_range}" if scaling and not scaling.is_usual else ""
        return ", ".join(filter(None, [variant, scaled]))

    def _is_subset(self, split: str, count: int) -> bool:
        if not (self.entry and self.entry.official):
            return False
        official = self.entry.official["images"]
        return bool(count < official[split] if split in official else len(self._usable_rows) < official["all"])

    @cached_property
    def _partitions(self) -> Sequence[str] | None:
        """The layout's splits stand for partitions unless they divide the classes."""
        listing = self.listing
        if listing.partitions or listing.splits is None:
            return listing.partitions
        divides_classes = len(set(listing.splits)) > 1 and not _classes_in_several_splits(listing)
        return None if divides_classes else listing.splits

    @cached_property
    def _usable_rows(self) -> Sequence[int]:
        rows: Sequence[int] = range(len(self.listing.labels))
        if self.entry and self.entry.excluded_files:
            names = self.listing.images.names(rows)
            rows = [
                row for row in rows if names[row].rpartition("/")[2].partition(".")[0] not in self.entry.excluded_files
            ]
        wanted = self.entry and self.entry.partition
        if not wanted:
            return rows
        partitions = self._partitions
        if partitions is None or wanted not in partitions:
            if wanted == "test" and partitions:
                raise InputError(f"{self.name} is its source's test images, and this copy has none.")
            if wanted == "test":
                logger.warning(
                    f"The copy of {self.name} does not say which images are its test images; using them all."
                )
            return rows
        return [row for row in rows if partitions[row] == wanted]

    def _own_splits(self, is_split_anew: bool) -> dict[str, str] | None:
        listing = self.listing
        if listing.splits is None:
            return None
        shared = _classes_in_several_splits(listing)
        if len(shared) == len(set(listing.labels)) or (shared and is_split_anew):
            doubt = " If each numbers its own classes, give each as a dataset." if min(shared).isdecimal() else ""
            self.warnings.append(f"Its splits divide images, not classes, so they are pooled.{doubt}")
            return None
        if shared:
            name = min(shared)
            raise InputError(
                f"Class '{name}' of {self.name} is in both {' and '.join(shared[name])}. "
                "A few-shot split must keep each class in one place. If these splits divide images, --class-split "
                "0,0,100 pools them as test classes, and 60,20,20 divides the classes anew."
                + (
                    " If each numbers its own classes, do not pool them: give each as a dataset."
                    if name.isdecimal()
                    else ""
                )
            )
        return dict(zip(listing.labels, listing.splits, strict=True))


def _alike_names(labels: Sequence[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for name in sorted(set(labels)):
        spellings.setdefault(folded(name), []).append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    warning = (
        f"These classes differ only in case or spaces, and are kept apart: {some(alike)}. If they are one, rename them."
    )
    return [warning] if alike else []


def _classes_in_several_splits(listing: Listing) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for label, split in sorted(set(zip(listing.labels, listing.splits or (), strict=False))):
        found.setdefault(label, []).append(split)
    return {label: splits for label, splits in found.items() if len(splits) > 1}


def _with_official_names(listing: Listing, entry: Entry) -> Listing:
    names = {label: entry.official_name(label) for label in set(listing.labels)}
    foreign = sorted(label for label, name in names.items() if name is None)
    if foreign:
        found = (
            "no class folders" if foreign == [UNLABELLED] else f"classes that {entry.name} does not: {some(foreign)}"
        )
        raise InputError(
            f"The data found for {entry.name} has {found}. Its classes have names like "
            f"'{next(iter(entry.split_of_class))}'. To use the data as it is, pass its path as the dataset."
        )
    gaps = [replace(gap, label=entry.official_name(gap.label) or gap.label) for gap in listing.gaps]
    return replace(listing, labels=[names[label] or label for label in listing.labels], gaps=gaps)


def _vocabulary_of(class_names: Sequence[str]) -> str:
    return WORDNET if all(re.fullmatch(r"n\d{8}", name) for name in class_names) else OWN_VOCABULARY
