"""What every reader gives, and what the user may tell it of the layout."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import squeezed
from fsbench.datasets.deep_images import PixelRange, Scaling
from fsbench.datasets.images import Images

UNLABELLED = ""  # the class of every image in a flat folder
SPLITS = ("train", "val", "test")
SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_FEW_SHOT_SPELLINGS = {"base": "train", "novel": "test"} | {
    f"meta{key}": value for key, value in SPLIT_SPELLINGS.items()
}
SPLIT_REMEDY = "Use train, val or test; base, novel and meta-train and so on are read too."
NO_LABELS = "none"


@dataclass(frozen=True)
class MissingFile:
    """A class or an image that the layout promises and the disk lacks."""

    label: str
    message: str


@dataclass(frozen=True)
class Listing:
    """Each image's class name and, where the layout has them, its split and its partition.

    A partition is the train or test part of an ordinary dataset, which divides images, not classes.
    """

    layout: str
    images: Images
    labels: Sequence[str]
    splits: Sequence[str] | None = None
    partitions: Sequence[str] | None = None
    gaps: Sequence[MissingFile] = ()
    is_cropped: bool = False  # to the boxes that came with the images
    warnings: Sequence[str] = ()  # where it could be read in another way; results record them
    hints_used: Collection[str] = ()  # the fields of `LayoutOptions` that bore on it
    scaling: Scaling | None = None  # of images that have more than 8 bits


def split_named(name: str) -> str | None:
    """The split that all of `name` spells, as `Meta_Train` does."""
    return SPLIT_SPELLINGS.get(squeezed(name)) or _FEW_SHOT_SPELLINGS.get(squeezed(name))


def split_within(name: str) -> str | None:
    """The split that a word of `name` spells, as in `train2017` and `x_test`. Of several, the first counts."""
    words = words_of(name)
    spelled = (known[word] for known in (SPLIT_SPELLINGS, _FEW_SHOT_SPELLINGS) for word in words if word in known)
    return next(spelled, None)


def are_like_splits(names: Collection[str]) -> bool:
    """`train2017` and `val2017` are. `train1`, `train2` and `test1` may well be classes."""
    splits = set(map(split_within, names))
    return len(splits) > 1 and None not in splits and (len(splits) == len(names) or all(map(split_named, names)))


def words_of(name: str) -> list[str]:
    """Its runs of letters, in lower case. A capital starts a word."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def splits_in(texts: list[str], path: Path) -> list[str]:
    known = {text: split_named(text) or dict(zip("012", SPLITS, strict=True)).get(text, "") for text in set(texts)}
    if unknown := [text for text, split in known.items() if not split]:
        raise InputError(f"{path} has the split '{min(unknown)}'. Use train, val and test, or 0, 1 and 2 for them.")
    return [known[text] for text in texts]


@dataclass(frozen=True)
class LayoutOptions:
    """Each field is the option of its name."""

    labels: tuple[str, ...] | None = None
    image_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    pixel_range: PixelRange | None = None

    @property
    def ignores_tables(self) -> bool:
        return self.labels == (NO_LABELS,)

    @property
    def tables(self) -> tuple[str, ...]:
        return () if self.ignores_tables else self.labels or ()

    def given(self, *keywords: str) -> frozenset[str]:
        """The options that the user set: among `keywords`, or with none among all."""
        return frozenset(key for key in keywords or vars(self) if getattr(self, key) is not None)


class UnfitOptionError(InputError):
    """A hint does not suit this dataset. It may be meant for another of the run's."""

    def __init__(self, keyword: str, message: str) -> None:
        super().__init__(message)
        self.keyword = keyword
