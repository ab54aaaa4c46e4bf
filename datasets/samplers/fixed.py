"""Episodes of fixed ways and shots, and the samplers that vary them: any-way and dirichlet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, draw_distinct, uniform
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape, Stream, require_classes, shuffled

DEFAULT_SHOTS = (1, 5)
_FEWEST_WAYS, _MOST_WAYS, _MOST_SHOTS = 2, 20, 20
_TRIAL_DRAWS, _FEWEST_THAT_FIT = 10_000, 10
_MOST_DRAWS = 100_000  # for one episode; out of reach of any data that `check` accepts
_VALUES_AT_ONCE = 2**16
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class FixedSampler(Sampler):
    """Episodes of `ways` classes, with `shots` support images and `queries` queries in each."""

    ways: int = 5
    shots: int = 1
    queries: int = 5
    seed: int = 0

    name = "fixed"
    title = "the fixed sampler"

    @classmethod
    def from_options(cls, **given: Any) -> list[Self]:
        return [cls(**given | {"shots": shots}) for shots in given.get("shots", DEFAULT_SHOTS)]

    @property
    def shape(self) -> Shape:
        per_class = self.shots + self.queries
        return Shape(self.ways, self.ways, self.shots, self.shots, self.ways * per_class, per_class)

    def describe(self) -> dict[str, Any]:
        return {"ways": self.ways, "shots": self.shots, "queries": self.queries, "episode_seed": self.seed}

    def check(self, data: LabelledImages, where: str) -> None:
        require_classes(data, self.ways, where)
        needed = self.shots + self.queries
        too_small = int((data.sizes < needed).sum())
        if too_small:
            size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
            others = f" {too_small} classes are too small in all." if too_small > 1 else ""
            raise InputError(
                f"Class '{name}' of {where} has {size} images, but {needed} are needed ({self.shots} shots "
                f"+ {self.queries} queries).{others} Lower --shots or --queries, or add images."
            )

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        return (self.draw(data.sizes, first, min(size, count - first)) for first in range(0, count, size))

    def draw(self, sizes: NDArray[np.int64], first: int, count: int) -> EpisodeBatch:
        """Episodes first..first+count-1, over classes of `sizes` [C] that lie one after another."""
        episodes = np.arange(first, first + count)
        members = self.members(sizes, episodes, self.classes(len(sizes), episodes), self.queries + self.shots)
        # Queries are drawn first, so episodes that differ only in shots share them.
        support = self._shuffle(members[..., self.queries :], Stream.SUPPORT_ORDER, episodes[:, None])
        query = self._shuffle(members[..., : self.queries], Stream.QUERY_ORDER, episodes[:, None])
        return EpisodeBatch(self.ways, *support, *query)

    def classes(self, available: int, episodes: NDArray[np.int64]) -> NDArray[np.int64]:
        """episodes [E] -> [E,N]."""
        bits = counter_hash(self.seed, Stream.CLASSES, episodes[:, None], np.arange(self.ways))
        return draw_distinct(bits, available)

    def members(
        self, sizes: NDArray[np.int64], episodes: NDArray[np.int64], classes: NDArray[np.int64], count: int
    ) -> NDArray[np.int64]:
        """episodes [E] and their classes [E,N] -> `count` distinct images of each class [E,N,count]."""
        counters = episodes[:, None, None], np.arange(self.ways)[:, None], np.arange(count)
        bits = counter_hash(self.seed, Stream.MEMBERS, *counters)
        return draw_distinct(bits, sizes[classes]) + (np.cumsum(sizes) - sizes)[classes][..., None]

    def _shuffle(
        self, members: NDArray[np.int64], stream: int, episodes: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """members [E,N,K] -> images [E,N*K] and their labels, in random order."""
        count, ways, per_class = members.shape
        order = counter_hash(self.seed, stream, episodes, np.arange(ways * per_class)).argsort(kind="stable")
        return np.take_along_axis(members.reshape(count, ways * per_class), order, axis=1), order // per_class


@dataclass(frozen=True)
class AnyWaySampler(Sampler):
    queries: int = FixedSampler.queries
    seed: int = 0

    name = "any-way"
    title = "the any-way sampler"

    @property
    def shape(self) -> Shape:
        return Shape(None, _MOST_WAYS, 1, _MOST_SHOTS, _MOST_WAYS * (_MOST_SHOTS + self.queries), 1 + self.queries)

    def describe(self) -> dict[str, Any]:
        return {"queries": self.queries, "episode_seed": self.seed}

    def describe_on(self, data: Classes, count: int) -> dict[str, Any]:
        return {"limits": self._limits(data)}

    def check(self, data: LabelledImages, where: str) -> None:
        FixedSampler(_FEWEST_WAYS, 1, self.queries).check(data, where)

    def batches(self, data: Classes, count: int, size: int) -> Iterator[EpisodeBatch]:
        """Episodes differ in shape, so each is a batch of its own."""
        most_ways, most_shots = self._limits(data)
        for episode in range(count):
            ways_bits, shots_bits = counter_hash(self.seed, Stream.SHOTS, episode, [0, 1]).tolist()
            ways, shots = _FEWEST_WAYS + ways_bits % (most_ways - _FEWEST_WAYS + 1), 1 + shots_bits % most_shots
            yield FixedSampler(ways, shots, self.queries, self.seed).draw(data.sizes, episode, 1)

    def _limits(self, data: Classes) -> tuple[int, int]:
        """The most ways and shots that the split allows."""
        return min(_MOST_WAYS, len(data.sizes)), min(_MOST_SHOTS, int(data.sizes.min()) - self.queries)


@dataclass(frozen=True)
class DirichletSampler(FixedSampler):
    """The fixed sampler's classes, which share `ways` × `queries` queries by a Dirichlet of concentration 2."""

    name = "dirichlet"
    title = "the dirichlet sampler"

    @property
    def shape(self) -> Shape:
        return replace(super().shape, smallest_class=self.shots + 1)

    def describe_on(self, data: Classes, count: int) -> dict[str, Any]:
        firsts = range(0, count, 1024)
        drawn = (self.composition(data.sizes, np.arange(first, min(first + 1024, count))) for first in firsts)
        return {"redraws": sum(int(redraws.sum()) for _, _, redraws in drawn)}

    def check(self, data: LabelledImages, where: str) -> None:
        require_classes(data, self.ways, where)
        room = np.sort(data.sizes)[: self.ways] - self.shots
        size, name = min(zip(data.sizes.tolist(), data.class_names, strict=True))
        episode_sets = replace(self, seed=0)._counts(np.arange(_TRIAL_DRAWS), np.arange(1))
        if room[0] < 1 or (episode_sets <= room).all(axis=-1).sum() < _FEWEST_THAT_FIT:
            raise InputError(
                f"The smallest classes of {where} cannot fill unequal shares of {self.ways * self.queries} queries "
                f"beside {self.shots} shots: '{name}' has {size} images. Lower --shots or --queries, or add images."
            )

    def draw(self, sizes: NDArray[np.int64], first: int, count: int) -> EpisodeBatch:
        episodes = np.arange(first, first + count)
        classes, counts, _ = self.composition(sizes, episodes)
        picks = np.arange(self.shots + counts.max())
        members = self.members(sizes, episodes, classes, len(picks))
        in_support = np.broadcast_to(picks < self.shots, members.shape)
        in_query = ~in_support & (picks < self.shots + counts[..., None])
        return EpisodeBatch(
            self.ways,
            *shuffled(members, in_support, self.seed, Stream.SUPPORT_ORDER, episodes),
            *shuffled(members, in_query, self.seed, Stream.QUERY_ORDER, episodes),
        )

    def composition(self, sizes: NDArray[np.int64], episodes: NDArray[np.int64]) -> tuple[Counts, Counts, Counts]:
        """The episodes' classes [E,N], their queries [E,N], and the draws [E] that the classes could not fill."""
        classes = self.classes(len(sizes), episodes)
        counts, redraws = np.zeros_like(classes), np.zeros_like(episodes)
        waiting, made = np.arange(len(episodes)), 0
        while len(waiting):
            if made > _MOST_DRAWS:
                raise InputError("The classes are too small for their shares of the queries.")
            more = max(1, min(made, _VALUES_AT_ONCE // (len(waiting) * self.ways)))
            drawn = self._counts(episodes[waiting], np.arange(made, made + more))
            fits = np.asarray((drawn <= sizes[classes[waiting]][:, None] - self.shots).all(axis=-1))
            done, earliest = fits.any(axis=1), fits.argmax(axis=1)
            counts[waiting[done]], redraws[waiting[done]] = drawn[done, earliest[done]], made + earliest[done]
            waiting, made = waiting[~done], made + more
        return classes, counts, redraws

    def _counts(self, episodes: NDArray[np.int64], draws: NDArray[np.int64]) -> Counts:
        """-> [E,draws,N], rounded by the largest remainders.

        Every second one of 2N - 1 uniform cuts gives that Dirichlet, with no logarithm that machines round apart.
        """
        counters = episodes[:, None, None], draws[:, None], np.arange(2 * self.ways - 1)
        cuts = np.sort(uniform(counter_hash(self.seed, Stream.SHARES, *counters)))[..., 1::2]
        total = self.ways * self.queries
        remainders, whole = np.modf(total * np.diff(cuts, prepend=0, append=1))
        places = (-remainders).argsort(kind="stable").argsort()
        return whole.astype(np.int64) + (places < total - whole.sum(axis=-1, keepdims=True))
