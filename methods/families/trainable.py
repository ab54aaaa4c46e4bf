"""What the built-in trained methods share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fsbench.core.errors import InputError
from fsbench.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class TrainingSettings:
    steps: NonNegativeInt = 0  # 0 skips every stage, which scores the untrained network
    learning_rate: PositiveFloat = 1e-3
    warmup_steps: NonNegativeInt = 0
    final_rate: Fraction = 1.0  # the share of the rate that cosine decay ends on; 1 keeps it constant
    validate_every: NonNegativeInt = 0  # steps between points of the validation curve; 0 for no curve
    keep_best: bool = False  # end on the weights of the curve's best point, not the last


@dataclass(frozen=True)
class OptimiserSettings(TrainingSettings):
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: Fraction = 0.9  # SGD's
    weight_decay: NonNegativeFloat = 0.0


class NetworkMethod(Method):
    """A method whose whole learned state is the module `network`."""

    pretrained_on = ()
    network: Any

    def state_dict(self) -> Mapping[str, Tensor]:
        return dict(self.network.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        from fsbench.methods.weights import load_exactly

        load_exactly(self.network, state)
        self.network.eval()

    @classmethod
    def _fit_reads_ways(cls, settings: Any) -> bool:
        return cls.fixed_ways or bool(settings.validate_every)

    @classmethod
    def _stays_untrained(cls, settings: Any) -> bool:
        return bool(settings.steps == 0)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        if settings.keep_best and not settings.validate_every:
            raise InputError("keep_best needs validation points. Add --set validate_every=N.")


def require_enough(have: int | None, need: int, what: str, reason: str) -> None:
    if (have or 0) < need:
        raise InputError(f"The training data has {have} {what}, but {need} are needed for {reason}.")


def merge_presets(*parts: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The presets of a method made of parts. Within each layer, a later part's values win."""
    layers = dict.fromkeys(layer for part in parts for layer in part)
    return {layer: {key: value for part in parts for key, value in part.get(layer, {}).items()} for layer in layers}
