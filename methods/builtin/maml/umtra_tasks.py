"""UMTRA's pseudo-tasks: each random image is its own class, and an augmented copy of it is the query."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms import v2

from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.pixels import distinct_rows
from fsbench.methods.toolkit.tasks.combining import grouped_labels
from fsbench.methods.toolkit.tasks.labelled import Fetch
from fsbench.methods.toolkit.views import shift, sometimes


def drop_and_shift(images: Tensor, drop_chance: float, shift_share: float) -> Tensor:
    """For ink on a background of zeros."""
    kept = torch.rand(images.shape) >= drop_chance
    return shift(images * kept.to(images.device), round(shift_share * images.shape[-1]))


def auto_augment_and_shift(images: Tensor, shift_share: float) -> Tensor:
    """CIFAR's AutoAugment policy, then a flip, a crop, a turn and colour changes, then a shift."""
    side = images.shape[-1]
    transform = v2.Compose(
        [
            v2.ToDtype(torch.uint8, scale=True),
            v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
            v2.RandomHorizontalFlip(),
            v2.RandomResizedCrop(side, scale=(0.64, 1.0)),
            v2.RandomRotation(15),
            v2.ColorJitter(0.2, 0.2, 0.2, 0.05),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    return shift(sometimes(images.clone(), transform, 1.0), round(shift_share * side))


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
