"""Tasks from groups of images, drawn by the one sampler. The groups may be true classes or clusters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.datasets.samplers import FixedSampler
from fsbench.methods.api.context import TaskBatch

Fetch = Callable[[NDArray[np.int64]], Tensor]


@dataclass(frozen=True)
class LabelledTasks:
    """Groups of `sizes` [C] lie one after another; `fetch` turns positions into images or features."""

    sizes: NDArray[np.int64]
    fetch: Fetch

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        sampler = FixedSampler(ways, shots, math.ceil(queries / ways), seed=int(torch.randint(2**62, ())))
        episodes = sampler.draw(self.sizes, 0, count)
        return TaskBatch(
            self.fetch(episodes.support),
            torch.from_numpy(episodes.support_labels),
            self.fetch(episodes.query[:, :queries]),
            torch.from_numpy(episodes.query_labels[:, :queries]),
        )
