"""Task makers made from others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import TaskBatch, TaskMaker
from fsbench.methods.toolkit.features import from_shares
from fsbench.methods.toolkit.parallel import divided
from fsbench.methods.toolkit.workers import prefetch


@dataclass(frozen=True)
class OneOf:
    """Each task comes from one of the `makers`, chosen uniformly."""

    makers: Sequence[TaskMaker]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        chosen = torch.randint(len(self.makers), (count,)).tolist()
        return TaskBatch.join([self.makers[number].draw(1, ways, shots, queries) for number in chosen])


@dataclass(frozen=True)
class MadeAhead:
    """Tasks that workers make, and that are then put on the device. Bytes become floats in 0..1 there.

    `tasks.draw` must stay on the CPU, and read nothing that changes, other than the global random generators.
    """

    tasks: TaskMaker
    device: torch.device

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        return prefetch(self.tasks.draw, count, ways, shots, queries).changed(partial(from_shares, device=self.device))


@dataclass(frozen=True)
class Embedded:
    tasks: TaskMaker
    embed: Callable[[Tensor], Tensor]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        return self.tasks.draw(count, ways, shots, queries).embedded(self.embed)


@dataclass(frozen=True)
class Shuffled:
    """The support in random order, as in testing, so that a learner cannot read a label from its place."""

    tasks: TaskMaker

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        batch = self.tasks.draw(count, ways, shots, queries)
        places = torch.arange(count)[:, None], torch.rand(count, ways * shots).argsort(dim=1)
        return replace(batch, support=batch.support[places], support_labels=batch.support_labels[places])


def by_dataset(makers: Sequence[TaskMaker]) -> TaskMaker:
    """A maker for each training dataset. A single one draws all its tasks at once."""
    return OneOf(makers) if len(makers) > 1 else makers[0]


def grouped_labels(count: int, ways: int, per_class: int) -> Tensor:
    """[count,ways*per_class]: 0, 0, ..., 1, 1, ..."""
    return torch.arange(ways).repeat_interleave(per_class).expand(count, -1)


def embedded_afresh(tasks: TaskMaker, backbone: Backbone) -> TaskMaker:
    """Tasks whose images the backbone embeds at each step, with no cache."""
    return Embedded(MadeAhead(tasks, torch.device(backbone.device)), partial(divided, backbone.embed))
