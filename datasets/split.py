"""One split of a dataset, with the facts that results record about it."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from statistics import median_low

import numpy as np

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import UnreadableImageError
from fsbench.core.lineage import Lineage, Source, pack, pack_image_ids
from fsbench.core.log import logger
from fsbench.datasets.catalogue import CATALOGUE, Kind
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.prompts import benchmark_of
from fsbench.datasets.scan import scan

OWN_VOCABULARY = "own"

_SIZES_SAMPLED = 25
# A checkpoint's description has to fit safetensors' header.
_MOST_THUMBNAILS_STORED = 20_000


@dataclass(frozen=True, eq=False)
class Split:
    dataset: str
    name: str
    data: LabelledImages
    kind: Kind
    vocabulary: str
    variant: str
    subset: bool
    duplicates_left_out: int
    skipped: tuple[str, ...]  # what --skip-unreadable left out, a sentence each
    original_sides: tuple[int, int] | None  # the range of the official images' median longer side
    whole: Images  # the dataset's images, in all its splits
    reading: str  # the dataset's layout and counts
    warnings: tuple[str, ...]  # of what was left out
    tested: "Split | None" = None  # its queries' own split, where `data` also has the images that supports come from

    def __str__(self) -> str:
        return self.dataset if self.tested else f"{self.dataset}'s {self.name} split"

    @cached_property
    def benchmark(self) -> str:
        return benchmark_of(words_of_classes(self.data), self.vocabulary)

    @property
    def digest(self) -> str:
        """Covers the class names too, because leakage and some methods depend on them."""
        return digest(self.data.digest, self.data.class_names, self.vocabulary)

    @cached_property
    def resized(self) -> int | None:
        """The median longer side of a sample of the images, if the official ones have another."""
        if self.original_sides is None:
            return None
        side = cached_json("sides", self.data.images.digest, self._median_side)
        return None if side is None or self.original_sides[0] <= side <= self.original_sides[1] else int(side)

    def is_domain_of(self, source: Source) -> bool:
        """Whether `source` is a part of this split's dataset. Only catalogue names prove that; others need content."""
        if not source.packed_images or (source.dataset in CATALOGUE and self.dataset in CATALOGUE):
            return source.dataset == self.dataset
        return bool(np.isin(source.image_ids, self.whole.ids).mean() > 0.5)

    def warn_of_omissions(self) -> None:
        if self.duplicates_left_out:
            logger.warning(f"Leaving out {self.duplicates_left_out} files of {self}: they are copies of others.")
        if self.skipped:
            logger.warning(
                f"Leaving out {len(self.skipped)} unreadable or missing items of {self}. The first: {self.skipped[0]}"
            )

    def as_source(self, role: str) -> "SplitSource":
        classes = tuple(sorted(set(self.data.class_names)))
        return SplitSource(
            role, self.dataset, self.vocabulary, classes, pack_image_ids(self.data.images.ids), split=self
        )

    def _median_side(self) -> int | None:
        images, sides = self.data.images.in_content_order(), []
        for position in range(min(len(images), _SIZES_SAMPLED)):
            with suppress(UnreadableImageError):
                sides.append(max(images.open(position).size))
        return median_low(sides) if sides else None


@dataclass(frozen=True, kw_only=True)
class SplitSource(Source):
    """A source whose images are at hand, so that all of them can be compared and named."""

    split: Split = field(compare=False, repr=False)


def for_storing(lineage: Lineage) -> Lineage:
    """Images at hand are replaced by their thumbnails, or by a random sample of those."""
    return tuple(_with_thumbnails(source) if isinstance(source, SplitSource) else source for source in lineage)


def _with_thumbnails(source: SplitSource) -> Source:
    scanned = scan(source.split.data.images)
    sample = np.argsort(scanned.files.ids)[:_MOST_THUMBNAILS_STORED]
    plain = Source(**{entry.name: getattr(source, entry.name) for entry in fields(Source)})
    return replace(plain, packed_thumbnails=pack(scanned.thumbnails[sample]), files=len(scanned.files))
