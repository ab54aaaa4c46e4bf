"""Meta-Dataset's training tasks: a dataset at random, then one of its variable-way episodes."""

from dataclasses import dataclass, replace

import torch

from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.sampler import MetaDatasetSampler
from fsbench.methods.tasks.batch import TaskBatch
from fsbench.methods.tasks.labelled import Fetch


@dataclass(frozen=True)
class VariableTasks:
    data: LabelledImages
    sampler: MetaDatasetSampler
    fetch: Fetch

    def draw(self) -> TaskBatch:
        """One task."""
        parts = self.data.parts
        chosen = int(torch.randint(len(parts), ()))
        start = sum(map(len, parts[:chosen]))
        episode = replace(self.sampler, seed=int(torch.randint(2**62, ()))).draw(parts[chosen], 0)
        return TaskBatch(
            self.fetch(start + episode.support),
            torch.from_numpy(episode.support_labels),
            self.fetch(start + episode.query),
            torch.from_numpy(episode.query_labels),
        )
