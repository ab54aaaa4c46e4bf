"""The shape of the training tasks that MAML and ProtoNet learners take."""

from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from fsbench.methods.trainable import NetworkMethod, require_enough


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
