"""What the harness gives to `fit`: tasks, the training loop and validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from fsbench.methods.api.settings import TrainingSettings

LAST_STAGE = "Training"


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

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With `change` applied to the support and to the queries."""
        return replace(self, support=change(self.support), query=change(self.query))

    def embedded(self, embed: Callable[[Tensor], Tensor]) -> Self:
        """The same tasks after `embed`, which sees all their images as one batch."""
        images = torch.cat([self.support, self.query], dim=1)
        features = embed(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        support, query = features.split([self.support.shape[1], self.query.shape[1]], dim=1)
        return replace(self, support=support, query=query)


class TaskMaker(Protocol):
    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        """`count` tasks, each with `shots` support images a class and `queries` queries in all."""


@dataclass(frozen=True)
class Tasks:
    """Training tasks of one shape."""

    maker: TaskMaker
    ways: int
    shots: int
    total_queries: int
    device: torch.device

    def draw(self, count: int = 1) -> TaskBatch:
        """New tasks, on the device. Inside `FitContext.train` they depend only on the seed and the step."""
        return self.maker.draw(count, self.ways, self.shots, self.total_queries).to(self.device)


@dataclass(frozen=True)
class FitContext(ABC):
    """`folder` outlives an interrupted run, and is removed once training ends."""

    seed: int
    device: torch.device
    folder: Path

    @abstractmethod
    def validate(self) -> float:
        """The method's accuracy (%) on labelled validation classes. Calling it is recorded as selection on them."""

    @abstractmethod
    def tasks(
        self,
        ways: int | None = None,
        shots: int = 1,
        queries: int = 5,
        *,
        total_queries: int | None = None,
        maker: TaskMaker | None = None,
    ) -> Tasks:
        """Tasks of the training data: its true classes if the method is `supervised`, or else CAMeLU's pseudo-tasks.

        They hold cached features on a frozen backbone, and otherwise pixels. `ways` is the run's by default.
        `queries` are for each class, unless `total_queries` is given. A `maker` replaces the source of the tasks.
        Tasks of images are made ahead by `--workers`, as long as each step repeats the first step's calls of `draw`.
        """

    @abstractmethod
    def train(
        self,
        network: nn.Module,
        loss: Callable[[int], Tensor],
        *,
        optimiser: torch.optim.Optimizer | None = None,
        clip: Callable[[list[nn.Parameter]], Any] | None = None,
        settings: TrainingSettings | None = None,
        stage: str = LAST_STAGE,
    ) -> None:
        """Minimise `loss(step)` on the schedule of `settings`, by default the method's own.

        The optimiser is Adam at `settings.learning_rate`; one that is given peaks at the rates that it was made with.
        `clip` gets the trained parameters before each update. An interrupted run resumes exactly, as long as all
        that changes from step to step lives in `network` and the optimiser.
        """
