"""Episodes whose classes have unequal numbers of queries (Veilleux et al., 2021)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.seeds import counter_hash, uniform
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Shape, Stream, require_classes, shuffled
from fsbench.datasets.samplers.fixed import FixedSampler

_TRIAL_DRAWS, _FEWEST_THAT_FIT = 10_000, 10
_MOST_DRAWS = 100_000  # for one episode; out of reach of any data that `check` accepts
_VALUES_AT_ONCE = 2**16

Counts = NDArray[np.int64]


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
        trials = replace(self, seed=0)._counts(np.arange(_TRIAL_DRAWS), np.arange(1))
        if room[0] < 1 or (trials <= room).all(axis=-1).sum() < _FEWEST_THAT_FIT:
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
