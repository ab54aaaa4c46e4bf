"""What every task maker gives to every learner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class TaskBatch:
    """E training tasks, as images or as features."""

    support: Tensor  # [E,S,...]
    support_labels: Tensor  # [E,S]
    query: Tensor  # [E,Q,...]
    query_labels: Tensor  # [E,Q]

    @classmethod
    def join(cls, batches: Sequence["TaskBatch"]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(batch).values() for batch in batches), strict=True)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(part.to(device) for part in vars(self).values()))

    def embedded(self, embed: Callable[[Tensor], Tensor]) -> Self:
        """The same tasks after `embed`, which sees all their images as one batch."""
        images = torch.cat([self.support, self.query], dim=1)
        features = embed(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        support, query = features.split([self.support.shape[1], self.query.shape[1]], dim=1)
        return replace(self, support=support, query=query)


class Tasks(Protocol):
    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        """`count` tasks, each with `shots` support images a class and `queries` queries in all."""


@dataclass(frozen=True)
class OneOf:
    """Each task comes from one of the `makers`, chosen uniformly."""

    makers: Sequence[Tasks]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        chosen = torch.randint(len(self.makers), (count,)).tolist()
        return TaskBatch.join([self.makers[number].draw(1, ways, shots, queries) for number in chosen])


@dataclass(frozen=True)
class Embedded:
    tasks: Tasks
    embed: Callable[[Tensor], Tensor]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        return self.tasks.draw(count, ways, shots, queries).embedded(self.embed)


def by_dataset(makers: Sequence[Tasks]) -> Tasks:
    """A maker for each training dataset. A single one draws all its tasks at once."""
    return OneOf(makers) if len(makers) > 1 else makers[0]


def grouped_labels(count: int, ways: int, per_class: int) -> Tensor:
    """[count,ways*per_class]: 0, 0, ..., 1, 1, ..."""
    return torch.arange(ways).repeat_interleave(per_class).expand(count, -1)
