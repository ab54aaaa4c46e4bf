"""What every reader gives, and what the user may tell it of the layout."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsbench.core.errors import InputError
from fsbench.core.names import some, squeezed
from fsbench.datasets.catalogue import SPLITS
from fsbench.datasets.deep_images import PixelRange, Scaling
from fsbench.datasets.images import Images

UNLABELLED = ""  # the class of every image in a flat folder
SPLIT_NUMBERS = dict(zip("012", SPLITS, strict=True))  # in arrays, which may hold no text
NO_LABELS = "none"
SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
SPLIT_SPELLINGS |= {split: split for split in SPLITS}
_FEW_SHOT_SPELLINGS = {"base": "train", "novel": "test"}
_FEW_SHOT_SPELLINGS |= {f"meta{key}": value for key, value in SPLIT_SPELLINGS.items()}


class MissingFile(NamedTuple):
    """A class, an image or a shard that the layout promises and the disk lacks."""

    message: str
    label: str | None = None


@dataclass(frozen=True)
class Listing:
    """A row for each image, with its label and its split as the files spell them. `validate` settles both."""

    layout: str
    images: Images
    labels: Sequence[str]
    splits: Sequence[str] = ()
    states_split: bool = False  # in a column or by split folders, and not only in a file's name
    partitions: Sequence[str] = ()  # the source's own train and test images, where `splits` divide the classes
    classes: Collection[str] = ()  # labels that are known to be classes, whatever they look like
    words: Mapping[str, str] = field(default_factory=dict)  # the classes' names, from the dataset's own list
    gaps: Sequence[MissingFile] = ()
    warnings: Sequence[str] = ()  # of what is left out; results record them
    is_cropped: bool = False  # to the boxes that came with the images
    hints_used: Collection[str] = ()  # the fields of `LayoutOptions` that bore on it
    scaling: Scaling | None = None  # of images that have more than 8 bits


class Claim(NamedTuple):
    """A reader's word that a path is its own."""

    what: str  # that it found, with a file or folder as an example
    read: Callable[[], Listing]
    is_sure: bool = True  # or else what it found may just lie beside another reader's data


@dataclass(frozen=True)
class LayoutOptions:
    """Each field is the option of its name."""

    labels: tuple[str, ...] | None = None
    image_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    pixel_range: PixelRange | None = None
    exclude: tuple[str, ...] | None = None
    class_names: str | None = None
    image_kind: str | None = None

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
    """An option does not suit this dataset. It may be meant for another of the run's."""

    def __init__(self, keyword: str, message: str) -> None:
        super().__init__(message)
        self.keyword = keyword


def left_out(names: Sequence[str], why: str, what: str = "images") -> list[str]:
    """The warning for them, if there are any."""
    return [f"Left out {len(names):,} {what} {why}: {some(names, 2)}."] if len(names) else []


def split_named(name: str) -> str:
    """The split that all of `name` spells, as `Meta_Train` does. Empty if there is none."""
    return SPLIT_SPELLINGS.get(squeezed(name)) or _FEW_SHOT_SPELLINGS.get(squeezed(name), "")


def split_within(name: str) -> str:
    """The split that a word of `name` spells, as in `train2017` and `x_test`. Of several, the first counts."""
    words = words_of(name)
    return next(
        (known[word] for known in (SPLIT_SPELLINGS, _FEW_SHOT_SPELLINGS) for word in words if word in known), ""
    )


def are_like_splits(names: Collection[str]) -> bool:
    """`train2017` and `val2017` are. `train1`, `train2` and `test1` may well be classes."""
    splits = set(map(split_within, names))
    return len(splits) > 1 and all(splits) and (len(splits) == len(names) or all(map(split_named, names)))


def words_of(name: str) -> list[str]:
    """Its runs of letters, in lower case. A capital starts a word."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
