"""Images grouped into classes, in an order that only their content decides."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import digest
from fsbench.datasets.images import Images, resized_by
from fsbench.datasets.resizing import Resizing


@dataclass(frozen=True)
class ClassGroups:
    """Related classes, by name. A Meta-Dataset episode stays within one group, and takes all of it if `whole`."""

    members: tuple[frozenset[str], ...]
    whole: bool


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """`images` holds class 0's members, then class 1's, and so on; `sizes` [C] counts them."""

    images: Images
    class_names: tuple[str, ...]
    sizes: NDArray[np.int64]
    _groups: ClassGroups | None = None
    _parts: tuple["LabelledImages", ...] = ()
    given_words: Mapping[str, str] = field(default_factory=dict)  # classes' names, from a list of them
    pools: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))  # [C,P], if `pooled`

    @classmethod
    def group(cls, images: Images, labels: Sequence[str], groups: ClassGroups | None = None) -> Self:
        """Order images by content id, and classes by a hash of their members' ids.

        A file stored twice in a class is kept once, and one stored under two classes is left
        out. Either could otherwise be both the support and the query of an episode.
        """
        numbers: dict[str, int] = {}
        classes = np.array([numbers.setdefault(name, len(numbers)) for name in labels], dtype=np.int64)
        _, first, copy_of = np.unique(images.ids, return_index=True, return_inverse=True)
        kept = np.delete(first, copy_of[classes != classes[first][copy_of]])
        kept = kept[np.argsort(classes[kept], kind="stable")]
        sizes = np.bincount(classes[kept], minlength=len(numbers))
        members = dict(zip(numbers, np.split(kept, np.cumsum(sizes)[:-1]), strict=True))

        names = sorted(members, key=lambda name: hashlib.sha256(images.ids[members[name]].tobytes()).digest())
        order = np.concatenate([members[name] for name in names])
        return cls(images.select(order), tuple(names), sizes[[numbers[name] for name in names]], groups)

    @classmethod
    def pooled(cls, parts: Sequence["LabelledImages"], order: Sequence[str]) -> Self:
        """Classes that share a name become one, with each part's images in turn. `pools` counts those.

        The classes in `order` come first.
        """
        names = list(dict.fromkeys([*order, *(name for part in parts for name in part.class_names)]))
        numbers = {name: number for number, name in enumerate(names)}
        labels = [np.array([numbers[name] for name in part.class_names])[part.labels] for part in parts]
        pools = np.stack([np.bincount(own, minlength=len(names)) for own in labels], axis=1)
        images = Images.join([part.images for part in parts]).select(np.argsort(np.concatenate(labels), kind="stable"))
        words = {name: text for part in parts for name, text in part.given_words.items()}
        return cls(images, tuple(names), pools.sum(axis=1), given_words=words, pools=pools)

    @classmethod
    def join(cls, parts: Sequence["LabelledImages"]) -> Self:
        """All the classes of `parts`; classes that share a name stay apart."""
        names = tuple(name for part in parts for name in part.class_names)
        sizes = np.concatenate([part.sizes for part in parts])
        words = {name: text for part in parts for name, text in part.given_words.items()}
        return cls(Images.join([part.images for part in parts]), names, sizes, None, tuple(parts), words)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def parts(self) -> tuple["LabelledImages", ...]:
        """The datasets that were joined, in the order in which their images lie."""
        return self._parts or (self,)

    @property
    def takes_whole_groups(self) -> bool:
        return bool(self._groups and self._groups.whole)

    @cached_property
    def class_groups(self) -> list[list[int]]:
        """The class numbers in each group, in an order that no name decides. Without groups, all form one."""
        if self._groups is None:
            return [list(range(len(self.sizes)))]
        numbers = {name: number for number, name in enumerate(self.class_names)}
        return sorted(sorted(numbers[name] for name in group if name in numbers) for group in self._groups.members)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """[C]: the position of each class's first image."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """[len]: each image's class number."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def digest(self) -> str:
        return digest(self.images.digest, (self.pools if self.pools.size else self.sizes).tolist())

    def without(self, unwanted: NDArray[np.bool_]) -> Self:
        """`unwanted` [len] marks images. Their classes stay."""
        sizes = np.bincount(self.labels[~unwanted], minlength=len(self.sizes))
        return replace(self, images=self.images.select(np.flatnonzero(~unwanted)), sizes=sizes)

    def with_at_least(self, count: int) -> Self:
        """The classes that have `count` images or more."""
        kept = self.sizes >= count
        names = tuple(name for name, keep in zip(self.class_names, kept, strict=True) if keep)
        parts = tuple(part.with_at_least(count) for part in self._parts)
        images = self.images.select(np.flatnonzero(kept[self.labels]))
        return type(self)(images, names, self.sizes[kept], self._groups, parts, self.given_words)


def labelled_resized_by(data: LabelledImages, resizing: Resizing) -> LabelledImages:
    parts = tuple(labelled_resized_by(part, resizing) for part in data._parts)
    return replace(data, images=resized_by(data.images, resizing), _parts=parts)
