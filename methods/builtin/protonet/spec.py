"""ProtoNet's settings and record."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.toolkit.settings import CPU_PHOTO_NETWORK, CPU_SCHEDULE, Architecture, EncoderSettings
from fsbench.methods.toolkit.task_settings import TaskShape


@dataclass(frozen=True)
class ProtoNetSettings(TaskShape, EncoderSettings):
    steps: NonNegativeInt = 60_000
    network: Architecture = "conv4"
    train_ways: Annotated[int, Field(ge=2)] = 5

    def ways_in_training(self, ways: int) -> int:
        """The network has no head, so --ways does not bear on training."""
        return self.train_ways


PROTOTYPE_PRESETS: dict[str, dict[str, Any]] = {
    "characters": {"image_size": 28, "network": "conv4-grey", "steps": 30_000},
    "cpu": CPU_SCHEDULE | {"train_queries": 3},
    "photos/cpu": CPU_PHOTO_NETWORK | {"train_ways": 10},
    "characters/cpu": {"train_ways": 40, "train_queries": 2},
    "smoke": {"steps": 10, "warmup_steps": 2, "train_ways": 5},
    "quick": {"steps": 600},
    "small": {"steps": 1500},
}


PROTONET = MethodSpec(
    name="protonet",
    title="ProtoNet",
    implementation="fsbench.methods.builtin.protonet.method:ProtoNet",
    summary="An encoder is trained on labelled tasks so that the nearest class mean is the right one.",
    citation="Snell et al., Prototypical Networks for Few-Shot Learning (2017), https://arxiv.org/abs/1703.05175",
    departures=("The rate follows a cosine where the paper halves it at intervals. One model serves all shots.",),
    Settings=ProtoNetSettings,
    presets=PROTOTYPE_PRESETS
    | {
        "photos/paper": {"train_ways": 30, "final_rate": 0.0},
        "characters/paper": {"train_ways": 60, "train_queries": 5, "final_rate": 0.0},
    },
    supervised=True,
)
