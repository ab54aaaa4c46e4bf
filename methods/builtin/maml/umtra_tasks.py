"""UMTRA's pseudo-tasks: each random image is its own class, and an augmented copy of it is the query."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.pixels import distinct_rows
from fsbench.methods.toolkit.tasks.combining import grouped_labels
from fsbench.methods.toolkit.tasks.labelled import Fetch


@dataclass(frozen=True)
class AugmentedTasks:
    """One-shot tasks over `population` images. `augment` maps [B,C,H,W] to the same shape."""

    population: int
    fetch: Fetch
    augment: Callable[[Tensor], Tensor]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        assert shots == 1 and queries % ways == 0
        support = self.fetch(distinct_rows(count, ways, self.population).numpy())
        copies = support.repeat_interleave(queries // ways, dim=1)
        query = self.augment(copies.flatten(0, 1)).view_as(copies)
        return TaskBatch(support, grouped_labels(count, ways, 1), query, grouped_labels(count, ways, queries // ways))
