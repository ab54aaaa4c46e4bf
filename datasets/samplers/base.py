"""What a sampler is.

Episode i is a function of the classes' sizes and groups, the sampler's settings, the seed and i. Released
fingerprints depend on every draw that a sampler makes: changing one breaks the pairing with stored results.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.names import some_quoted
from fsbench.core.seeds import counter_hash
from fsbench.datasets.labelled import LabelledImages


def classes_found(data: LabelledImages) -> str:
    """For a refusal of too few classes, which a misread layout causes as often as the data."""
    return (
        f"{len(data.sizes)}: {some_quoted(data.class_names, 10)}. If the layout was "
        "misread, see --labels, --label-column and --class-depth."
    )


def require_classes(data: LabelledImages, ways: int, where: str) -> None:
    if len(data.sizes) < ways:
        raise InputError(
            f"{ways}-way episodes need {ways} classes, but {where} has {classes_found(data)} "
            "Lower --ways only if they are right."
        )


class Stream(IntEnum):
    """Each kind of draw hashes its own number."""

    CLASSES, MEMBERS, SUPPORT_ORDER, QUERY_ORDER, GROUP, SUPPORT_SIZE, SHOTS, REDRAW, SHARES = range(9)
    VALIDATION_ORDER = 9


def shuffled(
    members: NDArray[np.int64], taken: NDArray[np.bool_], seed: int, stream: Stream, episodes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """members [E,N,K] -> the T images that are `taken` in each episode [E,T] and their labels, in random order."""
    images, labels = (part.reshape(len(episodes), -1) for part in (members[taken], taken.nonzero()[1]))
    order = counter_hash(seed, stream, episodes[:, None], np.arange(images.shape[1])).argsort(kind="stable")
    return np.take_along_axis(images, order, axis=1), np.take_along_axis(labels, order, axis=1)


@dataclass(frozen=True)
class EpisodeBatch:
    """E episodes of one shape. Images are positions in the split; labels lie in 0..ways-1."""

    ways: int
    support: NDArray[np.int64]  # [E,S]
    support_labels: NDArray[np.int64]  # [E,S]
    query: NDArray[np.int64]  # [E,Q]
    query_labels: NDArray[np.int64]  # [E,Q]
    validation: NDArray[np.int64] | None = None  # [E,V], which have the labels of their classes' support

    def __len__(self) -> int:
        return len(self.support)

    def select(self, episodes: Any) -> Self:
        parts = (self.support, self.support_labels, self.query, self.query_labels)
        validation = None if self.validation is None else self.validation[list(episodes)]
        return replace(type(self)(self.ways, *(part[list(episodes)] for part in parts)), validation=validation)

    def classes(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """[E,N]: the class behind each label, given every image's class number."""
        classes = np.zeros((len(self), self.ways), dtype=np.int64)
        np.put_along_axis(classes, self.support_labels, labels[self.support], axis=1)
        return classes

    @property
    def validation_size(self) -> int:
        return 0 if self.validation is None else self.validation.shape[1]

    def with_queries(self, order: NDArray[np.int64] | None) -> Self:
        """`order` [E,Q] gives the place that each query comes from."""
        if order is None:
            return self
        query, labels = (np.take_along_axis(part, order, axis=1) for part in (self.query, self.query_labels))
        return replace(self, query=query, query_labels=labels)


class Classes(Protocol):
    """All that a sampler reads of a split. A result stores it, so that its episodes can be drawn again."""

    @property
    def sizes(self) -> NDArray[np.int64]: ...

    @property
    def starts(self) -> NDArray[np.int64]: ...

    @property
    def pools(self) -> NDArray[np.int64]: ...

    @property
    def class_groups(self) -> list[list[int]]: ...

    @property
    def takes_whole_groups(self) -> bool: ...


@dataclass(frozen=True)
class Shape:
    """What a sampler's episodes ask of a method and of the data."""

    ways: int | None  # None if they vary
    most_ways: int
    fewest_shots: int
    most_shots: int
    most_images: int
    smallest_class: int = 2


@dataclass(frozen=True)
class Sampler(ABC):
    """Its fields are `seed` and the options that it takes, under their names in `fsbench.run`."""

    name: ClassVar[str]
    title: ClassVar[str]  # for messages
    keeps_within_groups: ClassVar[bool] = False
    shuffles_queries: ClassVar[bool] = True
    takes_all_classes: ClassVar[bool] = False  # with the support from the train images, and the queries from others
    usual_episodes: ClassVar[int] = 500

    @classmethod
    def from_options(cls, **given: Any) -> list[Self]:
        """One for each column of the table."""
        return [cls(**given)]

    def fitted(self, data: LabelledImages) -> Self:
        """With whatever of its shape the data decides."""
        return self

    def support_share(self, data: Classes) -> float | None:
        """Where all episodes have the same queries: the mean share of a class's train images that a support holds."""
        return None

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a result's `test` records of it. Ways, shots and queries are left out if they vary."""

    def describe_on(self, data: Classes, count: int) -> dict[str, Any]:
        """Likewise, of what depends on the split."""
        return {}

    def check(self, data: LabelledImages, where: str) -> None:  # noqa: B027
        """Raise InputError if `data` cannot fill its episodes."""

    @abstractmethod
    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        """The first `count` episodes, at most `size` in a batch."""
