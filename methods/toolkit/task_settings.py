"""The settings of training tasks: of one shape, of Meta-Dataset's varying shapes, clustered, or mixed as CAMeLU's."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.datasets.samplers import MetaDatasetSampler
from fsbench.methods.api.settings import MethodSettings
from fsbench.methods.api.traits import Traits

Limits = tuple[PositiveInt, PositiveInt, PositiveInt]  # the most ways, support images, and queries a class
SPARE_IMAGES_FACTOR = 3  # a cluster has on average this many times the images that a task's class needs


@dataclass(frozen=True)
class TaskShape(MethodSettings):
    tasks_per_step: PositiveInt = 1
    train_ways: NonNegativeInt = 0  # train on this many ways if that is more than --ways
    train_shots: PositiveInt = 1
    train_queries: PositiveInt = 15  # for each class

    def ways_in_training(self, ways: int) -> int:
        return max(self.train_ways, ways)

    @property
    def images_per_class(self) -> int:
        return self.train_shots + self.train_queries

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            images_per_class=self.images_per_class,
            least_classes=self.ways_in_training(ways),
            needed_for="a task (see train_ways and train_queries)",
        )


@dataclass(frozen=True)
class VariableTaskShape(MethodSettings):
    train_limits: Limits = (40, 400, 10)
    validation_limits: Limits = (50, 500, 10)
    validation_episodes: PositiveInt = 200  # for each dataset

    def traits(self, declared: Traits, ways: int) -> Traits:
        sampler = MetaDatasetSampler(*self.train_limits)
        return replace(
            super().traits(declared, ways),
            fit_reads_ways=False,
            images_per_class=sampler.shape.smallest_class,
            training_sampler=sampler,
            validation_sampler=MetaDatasetSampler(*self.validation_limits),
            validation_episodes=self.validation_episodes,
            datasets_vote=True,
        )


@dataclass(frozen=True)
class MixSettings:
    augmentations_per_view: Annotated[int, Field(ge=0, le=7)] = 3
    mix: Literal["pixel", "patch", "none"] = "pixel"  # how another image enters a query; none leaves a plain view
    mix_alpha: PositiveFloat = 1.0  # its share follows Beta(mix_alpha, mix_beta), cut off at one half
    mix_beta: PositiveFloat = 1.0
