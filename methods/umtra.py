"""UMTRA: augmented tasks with the MAML learner."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.trainable import Fraction, require_enough
from fsbench.methods.maml import CHARACTER_MAML, CPU_MAML, SMOKE_MAML, MAMLMethod, MAMLSettings

if TYPE_CHECKING:
    from fsbench.datasets.images import Images
    from fsbench.methods.tasks.batch import Tasks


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


class UMTRA(MAMLMethod):
    """MAML on tasks in which each random image is a class and its augmented copy is the query."""

    title = "UMTRA"
    citation = "Khodadadeh et al., Unsupervised Meta-Learning for Few-Shot Image Classification (2019)"
    departures = (
        "The original image is the support, as published; the authors' miniImageNet code has it the other way round.",
        "On photos, the strengths of the crop, turn and colour change after AutoAugment are this project's.",
    )
    Settings = UMTRASettings
    presets = {
        "characters": CHARACTER_MAML
        | {"filters": 64, "hidden_width": 0, "steps": 1500, "tasks_per_step": 32}
        | {"inner_steps": 5, "inner_rate": 0.01, "shift": 0.21},
        "cpu": CPU_MAML | {"test_steps": 10},
        "photos/cpu": {"image_size": 32, "tasks_per_step": 4},
        "characters/cpu": {"tasks_per_step": 8, "filters": 32, "inner_steps": 1, "inner_rate": 0.2, "drop_chance": 0.2},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 1000},
        "small": {"steps": 3000},
    }
    _most_pseudo_shots = 1
    settings: UMTRASettings

    def fit(self, data: Images, context: FitContext) -> None:
        self._fit_on(self._pseudo_tasks(data), context)

    def _pseudo_tasks(self, data: Images) -> Tasks:
        from fsbench.methods.tasks.augmented import AugmentedTasks, auto_augment_and_shift, drop_and_shift

        augment = partial(auto_augment_and_shift, shift_share=self.settings.shift)
        if self.settings.ink:
            augment = partial(drop_and_shift, drop_chance=self.settings.drop_chance, shift_share=self.settings.shift)
        return AugmentedTasks(len(data), self._inputs(data), augment)

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        require_enough(images, settings.ways_in_training(ways), "images", "a task")
