"""A dataset: a listing of images, divided by class into splits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.lineage import Source, pack_image_ids
from fsbench.core.names import some
from fsbench.core.progress import warn
from fsbench.datasets.catalogue import WORDNET, Entry, Kind
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.readers.listing import SPLITS, Listing

OWN_VOCABULARY = "own"


@dataclass(frozen=True, eq=False)
class Split:
    """One split of a dataset, with the facts that results record about it."""

    dataset: str
    name: str
    data: LabelledImages
    vocabulary: str
    variant: str
    subset: bool
    duplicates_left_out: int

    def __str__(self) -> str:
        return f"{self.dataset}'s {self.name} split"

    @property
    def digest(self) -> str:
        """Covers the class names too, because leakage depends on them."""
        return digest(self.data.digest, self.data.class_names, self.vocabulary)

    def as_source(self, role: str) -> Source:
        classes = tuple(sorted(set(self.data.class_names)))
        return Source(role, self.dataset, self.vocabulary, classes, pack_image_ids(self.data.images.ids))


class Dataset:
    def __init__(self, name: str, listing: Listing, entry: Entry | None = None) -> None:
        self.name = name
        self.kind: Kind = entry.kind if entry else "photos"
        self._listing = listing
        self._entry = entry
        self._splits: dict[str, Split] = {}
        own_splits = self._official_splits(entry) if entry and entry.official else self._own_splits()
        self.has_own_split = own_splits is not None
        self._split_of_class = own_splits or dict.fromkeys(listing.labels, "test")

    @property
    def split_names(self) -> list[str]:
        present = set(self._split_of_class.values())
        return [name for name in SPLITS if name in present]

    def split(self, name: str) -> Split:
        if name not in self.split_names:
            raise InputError(
                f"{self.name} has no {name} classes, only {' and '.join(self.split_names)} classes. "
                "Choose those with --split."
            )
        if name not in self._splits:
            self._splits[name] = self._build_split(name)
        return self._splits[name]

    def _build_split(self, name: str) -> Split:
        entry = self._entry
        rows = [row for row in self._usable_rows() if self._split_of_class[self._listing.labels[row]] == name]
        images = self._listing.images.select(rows)
        labels = [self._listing.labels[row] for row in rows]
        copies = 1
        if entry and entry.rotations:
            copies = 4
            images = Images.join([images.altered(turns=turns) for turns in range(copies)])
            labels = [rotated_name(label, turns) for turns in range(copies) for label in labels]
        elif entry:
            images = images.altered(inverted=entry.inverted)
        data = LabelledImages.group(images, labels, entry.groups(name) if entry else None)
        return Split(
            dataset=self.name,
            name=name,
            data=data,
            vocabulary=entry.vocabulary if entry else _vocabulary_of(data.class_names),
            variant=entry.variant if entry else "",
            subset=bool(entry and entry.official and len(rows) < entry.official["images"][name]),
            duplicates_left_out=(len(images) - len(data)) // copies,
        )

    def _usable_rows(self) -> Sequence[int]:
        rows = range(len(self._listing.labels))
        partitions = self._listing.partitions or self._listing.splits
        if self._entry is None or self._entry.partition is None:
            return rows
        if partitions is None:
            warn(f"The copy of {self.name} does not say which images are its test images; using them all.")
            return rows
        return [row for row in rows if partitions[row] == self._entry.partition]

    def _official_splits(self, entry: Entry) -> dict[str, str]:
        present = set(self._listing.labels)
        foreign = sorted(present - entry.split_of_class.keys())
        if foreign:
            raise InputError(
                f"The data found for {entry.name} has classes that {entry.name} does not: {some(foreign)}. "
                f"Its classes have names like '{next(iter(entry.split_of_class))}'. "
                "To use the data as it is, pass its path as the dataset."
            )
        return {name: entry.split_of_class[name] for name in present}

    def _own_splits(self) -> dict[str, str] | None:
        if self._listing.splits is None:
            return None
        found: dict[str, set[str]] = {}
        for label, split in zip(self._listing.labels, self._listing.splits, strict=True):
            found.setdefault(label, set()).add(split)
        shared = sorted(label for label, splits in found.items() if len(splits) > 1)
        if len(shared) == len(found):
            warn(f"The splits of {self.name} divide images, not classes; pooling them as test classes.")
            return None
        if shared:
            raise InputError(
                f"Class '{shared[0]}' of {self.name} is in both {' and '.join(sorted(found[shared[0]]))}. "
                "A few-shot split must keep each class in one place."
            )
        return {label: splits.pop() for label, splits in found.items()}


def rotated_name(name: str, turns: int) -> str:
    return f"{name}@{90 * turns}" if turns else name


def _vocabulary_of(class_names: Sequence[str]) -> str:
    return WORDNET if all(re.fullmatch(r"n\d{8}", name) for name in class_names) else OWN_VOCABULARY
