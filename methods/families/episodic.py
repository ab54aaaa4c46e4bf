"""The shapes of labelled training tasks: fixed ones, and Meta-Dataset's variable ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt, PositiveInt

from fsbench.datasets.samplers import MetaDatasetSampler
from fsbench.methods.families.trainable import NetworkMethod, require_enough

if TYPE_CHECKING:
    from fsbench.datasets.labelled import LabelledImages
    from fsbench.methods.tasks.variable import VariableTasks

Limits = tuple[PositiveInt, PositiveInt, PositiveInt]  # the most ways, support images, and queries a class


@dataclass(frozen=True)
class TaskShape:
    tasks_per_step: PositiveInt = 1
    train_ways: NonNegativeInt = 0  # train on this many ways if that is more than --ways
    train_shots: PositiveInt = 1
    train_queries: PositiveInt = 15  # for each class

    def ways_in_training(self, ways: int) -> int:
        return max(self.train_ways, ways)

    def draw_arguments(self, ways: int) -> tuple[int, int, int, int]:
        """For a task maker's `draw`."""
        ways = self.ways_in_training(ways)
        return self.tasks_per_step, ways, self.train_shots, ways * self.train_queries

    @property
    def images_per_class(self) -> int:
        return self.train_shots + self.train_queries


class LabelledEpisodes(NetworkMethod):
    """The declarations of a method that trains on true classes."""

    supervised = True

    @classmethod
    def _images_per_training_class(cls, settings: Any, ways: int) -> int:
        return int(settings.images_per_class)

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        what = f"classes of {settings.images_per_class} images or more"
        require_enough(classes, settings.ways_in_training(ways), what, "a task (see train_ways and train_queries)")


@dataclass(frozen=True)
class VariableTaskShape:
    train_limits: Limits = (40, 400, 10)
    validation_limits: Limits = (50, 500, 10)
    validation_episodes: PositiveInt = 200  # for each dataset


class VariableEpisodes(NetworkMethod):
    """The declarations of a method that trains on Meta-Dataset's tasks, and lets each dataset vote on its weights."""

    supervised = True

    def _variable_tasks(self, data: LabelledImages) -> VariableTasks:
        from fsbench.methods.runtime.pixels import PixelSource
        from fsbench.methods.tasks.variable import VariableTasks

        pixels = PixelSource.for_training(data.images, self.image_size, self.device)
        return VariableTasks(data, self._training_sampler(self.settings), pixels)

    @classmethod
    def _training_sampler(cls, settings: Any) -> MetaDatasetSampler:
        return MetaDatasetSampler(*settings.train_limits)

    @classmethod
    def _voting_episodes(cls, settings: Any) -> tuple[MetaDatasetSampler, int]:
        return MetaDatasetSampler(*settings.validation_limits), settings.validation_episodes

    @classmethod
    def _images_per_training_class(cls, settings: Any, ways: int) -> int:
        return cls._training_sampler(settings).shape.smallest_class

    @classmethod
    def _fit_reads_ways(cls, settings: Any) -> bool:
        return False
