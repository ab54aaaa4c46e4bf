"""A dataset: a listing of images, divided into splits."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer

from fsbench.core.errors import InputError
from fsbench.core.names import some, some_quoted
from fsbench.core.seeds import derive_seed
from fsbench.datasets.catalogue import ALL_SPLITS, IMAGE_KINDS, SPLITS, WORDNET, Entry, Kind
from fsbench.datasets.copies import originals
from fsbench.datasets.images import Images, feature_width, known_info, rotated_name
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.readers.listing import UNLABELLED, Listing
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
    """Each image is in one split. The splits divide the classes, or the images of each class, and are never merged
    unless `ALL_SPLITS` or a `class_split` asks for that.
    """

    def __init__(
        self,
        name: str,
        listing: Listing,
        entry: Entry | None = None,
        *,
        spec: Any = None,
        hints: dict[str, Any] | None = None,
        class_split: ClassSplit | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        """`listing` has been validated, and `hints` are the options that bore on it."""
        if listing.gaps and not skip_unreadable:
            more = len(listing.gaps) - 1
            others = f" {more} more are missing; `fsbench data inspect` lists them." if more else ""
            raise InputError(f"{listing.gaps[0].message} Fix that, or go on without it with --skip-unreadable.{others}")
        self.name, self.entry, self.hints, self._skip_unreadable = name, entry, hints or {}, skip_unreadable
        self.kind: Kind = IMAGE_KINDS.get(self.hints.get("image_kind", "")) or (entry.kind if entry else "photos")
        self.feature_width = feature_width(listing.images)  # 0 for images
        self.is_labelled = listing.labels[0] != UNLABELLED
        self.listing = listing = _with_official_names(listing, entry) if entry and entry.official else listing
        self.warnings = list(listing.warnings)
        self._splits: dict[str, Split] = {}

        # Exports call their only part "train", so files' names mean splits only where they differ.
        splits = listing.splits if listing.states_split or len(set(listing.splits)) > 1 else ()
        can_be_split = self.is_labelled and not entry and (not splits or _divide_images(listing.labels, splits))
        self.class_split = class_split if can_be_split else None
        self._split_of_class = entry.split_of_class if entry else {}
        if self.class_split:
            self._split_of_class = self.class_split.assign(listing.labels, name)
        if self._split_of_class:
            splits = [self._split_of_class[label] for label in listing.labels]
        self.has_own_split = bool(splits)
        self._split_of_row = splits or ["test"] * len(listing.labels)

        reading = self.hints | ({"skip_unreadable": True} if skip_unreadable else {})
        if self.class_split:
            reading |= {"class_split": self.class_split.shares, "class_split_seed": self.class_split.seed}
        self.source = DatasetSource(name, spec, reading)

    @cached_property
    def split_names(self) -> list[str]:
        present = {self._split_of_row[row] for row in self._usable_rows}
        return [name for name in SPLITS if name in present]

    @cached_property
    def divides_images(self) -> bool:
        """Whether a class has images in several splits, as in an ordinary classification dataset."""
        return _divide_images(self.listing.labels, self._split_of_row)

    @cached_property
    def reading(self) -> str:
        """Its layout, splits, classes and images, in a line."""
        labels, scaling = self.listing.labels, self.listing.scaling
        animations = int(known_info(self.listing.images)[0]["is_animated"].sum())
        facts = {
            f"with pixels of {scaling and scaling.pixel_range}": scaling,
            f"the first frames of {animations:,} animations": animations,
            f"of {self.hints.get('image_kind')}": "image_kind" in self.hints,
            f"without {', '.join(self.hints.get('exclude', ()))}": "exclude" in self.hints,
        }
        layout = ", ".join([self.listing.layout, *(fact for fact, holds in facts.items() if holds)])
        if not self.is_labelled:
            return f"{layout}: {len(labels):,} images with no classes"
        sizes = {split: Counter(labels[row] for row in self.rows_of(split)) for split in self.split_names}
        splits = ", ".join(
            f"{len(found):,} {split} {'class' if len(found) == 1 else 'classes'} ({found.total():,} images)"
            for split, found in sizes.items()
        )
        shared = ", which share classes" if self.divides_images else ""
        return f"{layout}: {splits}{shared}; {some_quoted(set().union(*sizes.values()))}"

    def split(self, name: str) -> Split:
        if name not in (*self.split_names, ALL_SPLITS):
            held = "images" if self.divides_images else "classes"
            raise InputError(
                f"{self.name} has no {name} {held}, only {' and '.join(self.split_names)} {held}. "
                f"Choose those with --split{f', or merge them with --split {ALL_SPLITS}' * self.divides_images}."
            )
        if name not in self._splits:
            self._splits[name] = self._build_split(name)
        return self._splits[name]

    def with_support_pools(self, name: str) -> Split:
        """For the all-way sampler: the split `name`, and in each class after it the train and the other val images.

        An image that is a copy of an earlier pool's is left out, or a query could be its own support.
        """
        if not self.divides_images or "train" not in self.split_names:
            raise InputError(
                f"The all-way sampler needs train and test images of the same classes, and {self.name} has none. "
                "Lay them out as train/<class>/ and test/<class>/, or list their splits in a table."
            )
        if name not in SPLITS[1:]:
            raise InputError("The all-way sampler draws the support from the train images. Use --split test or val.")
        if name not in self.split_names:
            other = self.split_names[-1]
            raise InputError(f"{self.name} has no {name} images. To score its {other} images, add --split {other}.")
        if (key := f"{name} with pools") not in self._splits:
            tested, has_val = self.split(name), name == "test" and "val" in self.split_names
            splits = [tested, self.split("train"), *([self.split("val")] if has_val else [])]
            photos = originals(Images.join([split.data.images for split in splits]))
            photos_of = np.split(photos, np.cumsum([len(split.data) for split in splits])[:-1])
            copies = [np.isin(photos_of[pool], np.concatenate([[], *photos_of[:pool]])) for pool in range(len(splits))]
            parts = [split.data.without(marks) for split, marks in zip(splits, copies, strict=True)]
            parts += [] if has_val else [tested.data.without(np.ones(len(tested.data), dtype=bool))]
            self._splits[key] = replace(
                tested,
                data=LabelledImages.pooled(parts, parts[1].class_names),  # so that no test image moves a draw
                duplicates_left_out=sum(split.duplicates_left_out for split in splits)
                + int(np.concatenate(copies).sum()),
                skipped=tuple(dict.fromkeys(item for split in splits for item in split.skipped)),
                tested=tested,
            )
        return self._splits[key]

    def require_labels(self, purpose: str) -> None:
        if not self.is_labelled:
            raise InputError(
                f"{self.name} has no class folders, and {purpose} needs classes. Lay the images out as "
                "<class>/<image>, or name a table of their classes with --labels FILE. A flat folder "
                "serves only to train unsupervised methods and as a fixed set."
            )

    def rows_of(self, split: str) -> list[int]:
        """The split's rows in `listing`, copies and unreadable files included."""
        return [row for row in self._usable_rows if split in (ALL_SPLITS, self._split_of_row[row])]

    def _build_split(self, name: str) -> Split:
        entry, rows, listing = self.entry, self.rows_of(name), self.listing
        elsewhere = {*listing.labels, *self._split_of_class} - {listing.labels[row] for row in rows}
        elsewhere -= {label for label, split in self._split_of_class.items() if name in (split, ALL_SPLITS)}
        skipped = [gap.message for gap in listing.gaps if gap.label not in elsewhere]
        if self._skip_unreadable:
            readable = scan(listing.images.select(rows)).readable
            skipped += [why_unreadable(listing.images, rows[place]) for place in np.flatnonzero(~readable)]
            rows = np.array(rows)[readable].tolist()
            if not rows:
                raise InputError(f"No image in {self.name}'s {name} split can be read. {skipped[-1]}")
        images, labels = listing.images.select(rows), [listing.labels[row] for row in rows]
        copies = 4 if entry and entry.rotations else 1
        if copies > 1:
            images = Images.join([images.altered(turns=turns) for turns in range(copies)])
            labels = [rotated_name(label, turns) for turns in range(copies) for label in labels]
        else:  # a catalogue dataset stays as it was published
            images = images.altered(inverted=entry.inverted) if entry else images.select(originals(images))
        data = LabelledImages.group(images, labels, entry.groups(name) if entry else None)
        # A copy's own names for the classes would make one catalogue dataset into two.
        words = listing.words if not entry or "class_names" in self.hints else {}
        if "class_names" in self.hints and (unnamed := set(data.class_names) - words.keys()):
            raise InputError(
                f"{self.hints['class_names']} has no name for {some_quoted(unnamed)} of {self.name}. Add them."
            )
        return Split(
            dataset=self.name,
            name=name,
            data=replace(data, given_words={label: words[label] for label in data.class_names if label in words}),
            kind=self.kind,
            vocabulary=entry.vocabulary if entry else _vocabulary_of(data.class_names),
            variant=self._variant,
            subset=self._is_subset(name, len(rows)),
            duplicates_left_out=(len(images) - len(data)) // copies,
            skipped=tuple(skipped),
            original_sides=entry.original_sides if entry else None,
            whole=listing.images,
            reading=self.reading,
            warnings=tuple(self.warnings),
        )

    @property
    def _variant(self) -> str:
        variant, scaling = self.entry.variant if self.entry else str(self.class_split or ""), self.listing.scaling
        scaled = f"pixels scaled from {scaling.pixel_range}" if scaling and not scaling.is_usual else ""
        named = f"class names from {Path(self.hints['class_names']).name}" if "class_names" in self.hints else ""
        return ", ".join(filter(None, [variant, scaled, named]))

    def _is_subset(self, split: str, count: int) -> bool:
        """Or a larger set, as the hub's miniImageNet is."""
        if not (self.entry and self.entry.official):
            return False
        official = self.entry.official["images"]
        if split in SPLITS and split in official:
            return bool(count != official[split])
        return bool(len(self._usable_rows) != (official.get("all") or sum(official.values())))

    @cached_property
    def _usable_rows(self) -> Sequence[int]:
        listing, entry = self.listing, self.entry
        rows: Sequence[int] = range(len(listing.labels))
        if entry and entry.excluded_files:
            names = listing.images.names(rows)
            # The hub's copy has the class's id after the file's own name.
            stems = ("_".join(re.split(r"[_.]", name.rpartition("/")[2])[:2]) for name in names)
            rows = [row for row, stem in enumerate(stems) if stem not in entry.excluded_files]
        if not (entry and entry.partition):
            return rows
        # The layout's splits stand for the source's own parts, unless they divide the classes.
        are_parts = len(set(listing.splits)) == 1 or _divide_images(listing.labels, listing.splits)
        partitions = listing.partitions or (listing.splits if are_parts else ())
        if entry.partition in partitions:
            return [row for row in rows if partitions[row] == entry.partition]
        if entry.partition == "test":
            raise InputError(
                f"{self.name} is its source's test images, and this copy marks none as such. Put them in a folder "
                "named test, or give the copy's path as the --dataset."
            )
        return rows


def _divide_images(labels: Sequence[str], splits: Sequence[str]) -> bool:
    return len(set(zip(labels, splits, strict=False))) > len(set(labels))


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
    gaps = [gap._replace(label=gap.label and entry.official_name(gap.label)) for gap in listing.gaps]
    words = {entry.official_name(label) or label: text for label, text in listing.words.items()}
    return replace(listing, labels=[names[label] or label for label in listing.labels], gaps=gaps, words=words)


def _vocabulary_of(class_names: Sequence[str]) -> str:
    return WORDNET if all(re.fullmatch(r"n\d{8}", name) for name in class_names) else OWN_VOCABULARY
