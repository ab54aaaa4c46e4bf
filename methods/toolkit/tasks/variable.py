"""Meta-Dataset's training tasks: a dataset at random, then one of its variable-way episodes."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers import MetaDatasetSampler
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.parallel import own_share
from fsbench.methods.toolkit.task_settings import VariableTaskShape
from fsbench.methods.toolkit.tasks.labelled import Fetch


@dataclass(frozen=True)
class VariableTasks:
    data: LabelledImages
    sampler: MetaDatasetSampler
    fetch: Fetch

    @classmethod
    def of(cls, data: LabelledImages, shape: VariableTaskShape, fetch: Fetch) -> Self:
        return cls(data, MetaDatasetSampler(*shape.train_limits), fetch)

    def draw(self) -> TaskBatch:
        """One task."""
        return self.make(*self.choose())

    def draw_share(self, count: int) -> list[TaskBatch]:
        """Of `count` tasks, those that fall to this process."""
        choices = [self.choose() for _ in range(count)]
        return [self.make(*choices[number]) for number in own_share(count)]

    def choose(self) -> tuple[int, int]:
        """All that is random in a task: its dataset's number, and a seed."""
        return int(torch.randint(len(self.data.parts), ())), int(torch.randint(2**62, ()))

    def make(self, dataset: int, seed: int) -> TaskBatch:
        parts = self.data.parts
        start = sum(map(len, parts[:dataset]))
        episode = replace(self.sampler, seed=seed).draw(parts[dataset], 0)
        return TaskBatch(
            self.fetch(start + episode.support),
            torch.from_numpy(episode.support_labels),
            self.fetch(start + episode.query),
            torch.from_numpy(episode.query_labels),
        )
