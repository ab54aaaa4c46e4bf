"""Prototypical networks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import CPU_PHOTO_NETWORK, Architecture, EncoderMethod, EncoderSettings
from fsbench.methods.families.episodic import LabelledEpisodes, TaskShape

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.labelled import LabelledImages


@dataclass(frozen=True)
class ProtoNetSettings(TaskShape, EncoderSettings):
    steps: NonNegativeInt = 60_000
    network: Architecture = "conv4"
    train_ways: Annotated[int, Field(ge=2)] = 5

    def ways_in_training(self, ways: int) -> int:
        """The network has no head, so --ways does not bear on training."""
        return self.train_ways


class PrototypeMethod(EncoderMethod):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import nearest_centroid

        return nearest_centroid(support, labels, query)


PROTOTYPE_PRESETS: dict[str, dict[str, Any]] = {
    "characters": {"image_size": 28, "network": "conv4-grey", "steps": 30_000},
    "cpu": {"learning_rate": 3e-3, "warmup_steps": 20, "final_rate": 0.0, "train_queries": 3},
    "photos/cpu": CPU_PHOTO_NETWORK | {"train_ways": 10},
    "characters/cpu": {"train_ways": 40, "train_queries": 2},
    "smoke": {"steps": 10, "warmup_steps": 2, "train_ways": 5},
    "quick": {"steps": 600},
    "small": {"steps": 1500},
}


class ProtoNet(LabelledEpisodes, PrototypeMethod):
    """An encoder is trained on labelled tasks so that the nearest class mean is the right one."""

    title = "ProtoNet"
    citation = "Snell et al., Prototypical Networks for Few-Shot Learning (2017)"
    departures = ("The rate follows a cosine where the paper halves it at intervals. One model serves all shots.",)
    Settings = ProtoNetSettings
    presets = PROTOTYPE_PRESETS | {
        "photos/paper": {"train_ways": 30, "final_rate": 0.0},
        "characters/paper": {"train_ways": 60, "train_queries": 5, "final_rate": 0.0},
    }
    settings: ProtoNetSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        from fsbench.methods.learners.prototypes import fit_prototypes
        from fsbench.methods.tasks.labelled import LabelledTasks

        fit_prototypes(self.encoder, LabelledTasks(data.sizes, self._pixels(data.images)), self.settings, context)
