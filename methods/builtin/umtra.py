"""UMTRA (Khodadadeh et al., 2019): each random image is its own class, and an augmented copy of it is the query."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torchvision.transforms import v2

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker
from fsbench.methods.api.settings import Fraction, Traits
from fsbench.methods.builtin.maml import MAML, MAMLSettings
from fsbench.methods.toolkit.image_ops import on_device_of, on_some, resized_crop, warp
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.policies import affine_maps, auto_augment, colour_jitter, with_chance
from fsbench.methods.toolkit.settings import Each, scaled_down
from fsbench.methods.toolkit.tasks.combining import grouped_labels
from fsbench.methods.toolkit.views import shift

_MIN_AREA, _MAX_ASPECT, _CROP_TRIES = 0.64, 4 / 3, 10
_MAX_DEGREES = 15
_JITTER = (0.2, 0.2, 0.2, 0.05)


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


def drop_and_shift(images: Tensor, drop_chance: float, shift_share: float) -> Tensor:
    """For ink on a background of zeros."""
    kept = torch.rand(images.shape) >= drop_chance
    return shift(images * on_device_of(images, kept), round(shift_share * images.shape[-1]))


def auto_augment_and_shift(images: Tensor, shift_share: float) -> Tensor:
    """CIFAR's AutoAugment policy, then a flip, a crop, a turn and colour changes, then a shift."""
    count, side = len(images), images.shape[-1]
    everyone = torch.ones(count, dtype=torch.bool)
    views = auto_augment(v2.functional.to_dtype(images, torch.uint8, scale=True))
    views = on_some(views, with_chance(count, 0.5), lambda group: group.flip(3))
    views = on_some(views, everyone, resized_crop, *_crop_boxes(count, side))
    degrees = torch.empty(count).uniform_(-_MAX_DEGREES, _MAX_DEGREES)
    views = on_some(views, everyone, warp, affine_maps(np.full(count, "Rotate"), degrees, side, side))
    views = shift(colour_jitter(views, _JITTER, 1.0), round(shift_share * side))
    return v2.functional.to_dtype(views, images.dtype, scale=True)


def _crop_boxes(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Corners and sides [count,2] as RandomResizedCrop draws them: the first try that fits, or the whole image."""
    areas = side**2 * torch.empty(count, _CROP_TRIES).uniform_(_MIN_AREA, 1)
    aspects = torch.empty(count, _CROP_TRIES).uniform_(-math.log(_MAX_ASPECT), math.log(_MAX_ASPECT)).exp()
    tries = torch.stack([areas * aspects, areas / aspects], dim=2).sqrt().round()
    tries = torch.cat([tries, torch.full((count, 1, 2), side)], dim=1)
    sides = tries[torch.arange(count), (tries <= side).all(dim=2).byte().argmax(dim=1)]
    return (torch.rand(count, 2) * (side - sides + 1)).floor(), sides


@dataclass(frozen=True)
class UMTRASettings(MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_shots: Literal[1] = 1
    train_queries: PositiveInt = 1
    hidden_width: NonNegativeInt = 32
    inner_steps: PositiveInt = 1
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50
    shift: Fraction = 0.24  # of the image's side: 20 of 84 pixels
    drop_chance: Fraction = 0.5  # of each pixel, where `ink` is on; photos get AutoAugment instead

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), least_images=self.ways_in_training(ways), needed_for="a task")


class UMTRA(MAML):
    """MAML on tasks in which each random image is a class and its augmented copy is the query."""

    title = "UMTRA"
    citation = (
        "Khodadadeh et al., Unsupervised Meta-Learning for Few-Shot Image Classification (2019), "
        "https://arxiv.org/abs/1811.11819"
    )
    departures = (
        "The original image is the support, as published; the authors' miniImageNet code has it the other way round.",
        "On photos, the strengths of the crop, turn and colour change after AutoAugment are this project's.",
    )
    Settings = UMTRASettings
    supervised = False

    def task_maker(self, data: Images, context: FitContext | None = None) -> TaskMaker:
        augment = partial(auto_augment_and_shift, shift_share=self.settings.shift)
        if self.settings.ink:
            augment = partial(drop_and_shift, drop_chance=self.settings.drop_chance, shift_share=self.settings.shift)
        pixels = PixelSource.for_training(data, self.image_size, self.device)
        return AugmentedTasks(lambda count, ways: self.prepare(pixels.random_rows(count, ways)[1]), augment)

    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        return self.task_maker(data).draw(1, self.ways, 1, queries)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 1000, 3000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        tasks_per_step=Each(2, 4, 4),
        test_steps=Each(2, 10, 10),
    )
    character_presets = scaled_down(
        image_size=28,
        tasks_per_step=Each(2, 8, 8),
        clip_value=0.0,
        network="conv4-strided",
        hidden_width=0,
        ink=True,
        inner_rate=0.2,
        shift=0.21,
        drop_chance=0.2,
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 1500,
            "tasks_per_step": 32,
            "clip_value": 0.0,
            "network": "conv4-strided",
            "filters": 64,
            "hidden_width": 0,
            "ink": True,
            "inner_steps": 5,
            "inner_rate": 0.01,
            "adapt_norms": True,
            "shift": 0.21,
        }
    }
