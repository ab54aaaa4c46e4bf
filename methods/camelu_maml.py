"""CAMeLU's pseudo-tasks with the MAML learner: the paper's Table 8."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext
from fsbench.methods.families.mixing import MixSettings
from fsbench.methods.families.trainable import require_enough
from fsbench.methods.maml import CPU_MAML, SMOKE_MAML, MAMLMethod, MAMLSettings

if TYPE_CHECKING:
    from fsbench.datasets.images import Images
    from fsbench.methods.tasks.batch import Tasks


@dataclass(frozen=True)
class CAMeLUMAMLSettings(MixSettings, MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_queries: PositiveInt = 5
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50


class CAMeLUMAML(MAMLMethod):
    """MAML on CAMeLU's pseudo-tasks, which shows what the tasks give without the transformer."""

    title = "CAMeLU tasks + MAML"
    citation = "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025), Table 8"
    departures = ("The paper gives no MAML settings for this row, so they are CACTUs-MAML's for photos.",)
    Settings = CAMeLUMAMLSettings
    presets = {
        "cpu": CPU_MAML
        | {"image_size": 32, "tasks_per_step": 4, "train_queries": 2, "inner_steps": 1, "test_steps": 5},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 500},
        "small": {"steps": 3000},
    }
    settings: CAMeLUMAMLSettings

    def fit(self, data: Images, context: FitContext) -> None:
        self._fit_on(self._pseudo_tasks(data), context)

    def _pseudo_tasks(self, data: Images) -> Tasks:
        return self.settings.mixed_tasks(data, self.image_size)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.ink:
            raise InputError("Its tasks are in colour, so ink must stay false.")

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        require_enough(
            images, settings.ways_in_training(ways) + 1, "images", "a task's anchors and one image to mix in"
        )
