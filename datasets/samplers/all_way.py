"""All of a dataset's classes at once, as CoOp evaluates: an episode is a draw of the support from the train images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape, Stream

POOLS = TESTED, TRAIN, VAL = range(3)  # within each class, in this order
MOST_VALIDATION_SHOTS = 4
_USUAL_SHOTS = (1, 2, 4, 8, 16)
_MOST_WAYS = 2**16 - 1  # a result's labels have 16 bits
Positions = NDArray[np.int64]


@dataclass(frozen=True)
class AllWaySampler(Sampler):
    """Each draw ranks a class's train images. The support is the first ones, so it lies within any larger support."""

    shots: int = 1
    seed: int = 0
    ways: int = 0  # `fitted` to the data, like the next
    tested_images: int = 0

    name = "all-way"
    title = "the all-way sampler"
    usual_episodes = 10
    takes_all_classes = True

    @classmethod
    def from_options(cls, **given: Any) -> list[Self]:
        return [cls(**given | {"shots": shots}) for shots in given.get("shots", _USUAL_SHOTS)]

    def fitted(self, data: LabelledImages) -> Self:
        return replace(self, ways=len(data.sizes), tested_images=int(data.pools[:, TESTED].sum()))

    @property
    def shape(self) -> Shape:
        most_images = self.ways * (self.shots + min(self.shots, MOST_VALIDATION_SHOTS)) + self.tested_images
        return Shape(self.ways, self.ways, self.shots, self.shots, most_images, self.shots)

    def describe(self) -> dict[str, Any]:
        return {"ways": self.ways, "shots": self.shots, "episode_seed": self.seed}

    def check(self, data: LabelledImages, where: str) -> None:
        if self.ways not in (0, len(data.sizes)):
            raise InputError(f"{self.name} takes all {len(data.sizes)} classes of {where}. Leave out --ways.")
        if not 2 <= len(data.sizes) <= _MOST_WAYS:
            raise InputError(f"{self.name} takes from 2 to {_MOST_WAYS:,} classes, and {where} has {len(data.sizes)}.")
        size, name = min(zip(data.pools[:, TRAIN].tolist(), data.class_names, strict=True))
        if size < self.shots:
            raise InputError(
                f"Class '{name}' of {where} has {size} train images, which are too few for {self.shots} shots. "
                "Copies of tested images do not count. Lower --shots, add images, or leave it out with --exclude."
            )

    def support_share(self, data: Classes) -> float | None:
        return float(np.mean(self.shots / data.pools[:, TRAIN]))

    def validation_sizes(self, data: Classes) -> Positions:
        """[C]. A class that has fewer to spare gives what it has."""
        spare = data.pools[:, VAL] if data.pools[:, VAL].any() else data.pools[:, TRAIN] - self.shots
        return np.minimum(spare, min(self.shots, MOST_VALIDATION_SHOTS))

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        """An episode may be as large as the dataset, so each is a batch of its own."""
        labels = np.repeat(np.arange(len(data.sizes)), data.sizes)
        tested = np.flatnonzero(np.arange(len(labels)) < (data.starts + data.pools[:, TESTED])[labels])
        for episode in range(count):
            support, validation = self._draw(data, episode)
            support = self._shuffled(support, Stream.SUPPORT_ORDER, episode)
            validation = self._shuffled(validation, Stream.VALIDATION_ORDER, episode)
            query, validation = self._roles(tested, validation)
            query = self._shuffled(query, Stream.QUERY_ORDER, episode)
            parts = support, labels[support], query, labels[query], validation
            yield EpisodeBatch(len(data.sizes), *(part[None] for part in parts))

    def _roles(self, tested: Positions, validation: Positions) -> tuple[Positions, Positions]:
        """The queries, and the validation images that a method may see."""
        return tested, validation

    def _draw(self, data: Classes, episode: int) -> tuple[Positions, Positions]:
        """The support and the validation images. Without val images, those are the last of the ranked train images."""
        train, classes, ranks = self._ranked(data, TRAIN, episode)
        support, counts = train[ranks < self.shots], self.validation_sizes(data)
        if not data.pools[:, VAL].any():
            return support, train[ranks >= (data.pools[:, TRAIN] - counts)[classes]]
        val, classes, ranks = self._ranked(data, VAL, episode)
        return support, val[ranks < counts[classes]]

    def _ranked(self, data: Classes, pool: int, episode: int) -> tuple[Positions, Positions, Positions]:
        """A pool's images, by class and then at random; their classes; and their ranks within those."""
        sizes = data.pools[:, pool]
        classes = np.repeat(np.arange(len(sizes)), sizes)
        ranks = np.arange(len(classes)) - (np.cumsum(sizes) - sizes)[classes]
        bits = counter_hash(self.seed, Stream.MEMBERS, episode, pool, classes, ranks)
        order = np.argsort(classes.astype(np.uint64) << np.uint64(48) | bits >> np.uint64(16), kind="stable")
        return (data.starts + data.pools[:, :pool].sum(axis=1))[classes] + ranks[order], classes, ranks

    def _shuffled(self, images: Positions, stream: Stream, episode: int) -> Positions:
        return images[counter_hash(self.seed, stream, episode, np.arange(len(images))).argsort(kind="stable")]


@dataclass(frozen=True)
class AllWayValidation(AllWaySampler):
    """For `tune`: the same draws, scored on their validation images, whose labels a method then does not get."""

    name = "all-way-val"

    def check(self, data: LabelledImages, where: str) -> None:
        super().check(data, where)
        if not self.validation_sizes(data).any():
            raise InputError(f"{where} has no val images, and {self.shots} shots leave no train image to validate on.")

    def support_share(self, data: Classes) -> float | None:
        return None

    def _roles(self, tested: Positions, validation: Positions) -> tuple[Positions, Positions]:
        return validation, validation[:0]
