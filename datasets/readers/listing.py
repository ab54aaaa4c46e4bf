"""What every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from fsbench.datasets.images import Images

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
class Listing:
    """Each image's class name and, where the layout has them, its split and its partition.

    A partition is the train or test part of an ordinary dataset, which divides images, not classes.
    """

    images: Images
    labels: Sequence[str]
    splits: Sequence[str] | None = None
    partitions: Sequence[str] | None = None
