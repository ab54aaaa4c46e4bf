"""What every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Gap:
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
    gaps: Sequence[Gap] = ()
    is_cropped: bool = False  # to the boxes that came with the images
