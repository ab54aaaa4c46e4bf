"""The settings of CAMeLU's pseudo-tasks, which two learners take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat

if TYPE_CHECKING:
    from fsbench.datasets.images import Images
    from fsbench.methods.tasks.mixed import MixedTasks


@dataclass(frozen=True)
class MixSettings:
    augmentations_per_view: Annotated[int, Field(ge=0, le=7)] = 3
    mix: Literal["pixel", "patch", "none"] = "pixel"  # how another image enters a query; none leaves a plain view
    mix_alpha: PositiveFloat = 1.0  # its share follows Beta(mix_alpha, mix_beta), cut off at one half
    mix_beta: PositiveFloat = 1.0

    def mixed_tasks(self, images: Images, size: int) -> MixedTasks:
        from fsbench.methods.tasks.mixed import MixedTasks, Mixer, paper_augmentations

        mixer = Mixer(self.mix, self.mix_alpha, self.mix_beta)
        return MixedTasks(images, size, paper_augmentations(size), self.augmentations_per_view, mixer)
