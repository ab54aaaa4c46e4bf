"""Meta-Album's episodes (Ullah et al., 2022): the ways and the shots vary, and an episode's classes are balanced."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsbench.core.seeds import counter_hash
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import Classes, EpisodeBatch, Sampler, Shape, Stream
from fsbench.datasets.samplers.fixed import FixedSampler

_FEWEST_WAYS, _MOST_WAYS, _MOST_SHOTS = 2, 20, 20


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
