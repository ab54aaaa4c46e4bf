"""The settings that several methods share. Like every spec.py, this loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, MethodSettings, TrainingSettings
from fsbench.methods.api.traits import Traits

BatchSize = Annotated[int, Field(ge=2)]  # batch norm needs two
# Conv networks have 64 filters a block. "grey" reads one channel, and "ceil" rounds sizes up when pooling.
Architecture = Literal[
    "conv4",
    "conv4-grey",
    "conv4-grey-ceil",
    "conv5",
    "resnet18",
    "resnet18-cnaps",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
]

CHARACTER_NETWORK = {"image_size": 28, "network": "conv4-grey-ceil"}
CPU_PHOTO_NETWORK = {"image_size": 32, "network": "conv4"}
CPU_SCHEDULE = {"learning_rate": 3e-3, "warmup_steps": 20, "final_rate": 0.0}


@dataclass(frozen=True)
class LoopSettings(TrainingSettings):
    """`steps=0` skips `fit`. One trained model serves every `--ways`, unless it validates or has `fixed_ways`."""

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), skips_fit=not self.steps, fit_reads_ways=self.validate_every > 0)


@dataclass(frozen=True)
class OptimiserSettings(LoopSettings):
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: Fraction = 0.9  # SGD's
    weight_decay: NonNegativeFloat = 0.0


@dataclass(frozen=True)
class EncoderSettings(OptimiserSettings):
    network: Architecture = "conv5"

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), mixes_precision=True, encoder=self.network)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        check_image_size(self.network, image_size)


@dataclass(frozen=True)
class ProbeSettings:
    probe_steps: PositiveInt = 100
    probe_rate: PositiveFloat = 0.01
    probe_momentum: Fraction = 0.9
    probe_weight_decay: NonNegativeFloat = 1e-4


@dataclass(frozen=True)
class CentringSettings(MethodSettings):
    centre_on: Literal["nothing", "training", "support"] = "training"  # whose mean the raw features lose

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), reads_training_mean=self.centre_on == "training")


def check_image_size(architecture: str, image_size: int) -> None:
    smallest = 32 if architecture == "conv5" else 16
    if image_size < smallest:
        raise InputError(f"{architecture} needs --image-size {smallest} or more, not {image_size}.")


def merge_presets(*parts: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The presets of a method made of parts. Within each layer, a later part's values win."""
    layers = dict.fromkeys(layer for part in parts for layer in part)
    return {layer: {key: value for part in parts for key, value in part.get(layer, {}).items()} for layer in layers}
