"""UMTRA's pseudo-tasks: each random image is its own class, and an augmented copy of it is the query."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.tasks.combining import grouped_labels


@dataclass(frozen=True)
class AugmentedTasks:
    """One-shot tasks. `random_rows(count, ways)` gives images [count,ways,C,H,W]; `augment` takes [B,C,H,W]."""

    random_rows: Callable[[int, int], Tensor]
    augment: Callable[[Tensor], Tensor]

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        assert shots == 1 and queries % ways == 0
        support = self.random_rows(count, ways)
        copies = support.repeat_interleave(queries // ways, dim=1)
        query = self.augment(copies.flatten(0, 1)).view_as(copies)
        return TaskBatch(support, grouped_labels(count, ways, 1), query, grouped_labels(count, ways, queries // ways))
