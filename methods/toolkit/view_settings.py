"""The settings of the methods that learn from random views of an image."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fsbench.methods.api.settings import Fraction, Width
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import CHARACTER_NETWORK, CPU_PHOTO_NETWORK, BatchSize, EncoderSettings

VIEWS_DEPARTURE = "Views are cut, bilinearly, from images that were already squashed to the network's size."
STEPS_DEPARTURE = "Steps draw random batches; `paper` has as many as the paper's epochs on its own data."


@dataclass(frozen=True)
class ViewSettings:
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.2  # of the image's area
    flip: bool = True
    distortion: NonNegativeFloat = 0.0  # strength of a random turn, shear, shift and warp, for strokes
    jitter: tuple[Fraction, Fraction, Fraction, Annotated[float, Field(ge=0, le=0.5)]] = (0.4, 0.4, 0.4, 0.1)
    jitter_chance: Fraction = 0.8
    grey_chance: Fraction = 0.2


@dataclass(frozen=True)
class TwoViewSettings(ViewSettings, EncoderSettings):
    steps: NonNegativeInt = 60_000
    optimiser: Literal["adam", "sgd"] = "sgd"
    batch_size: BatchSize = 256

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            least_images=self.batch_size,
            needed_for="a batch (see the setting batch_size)",
        )


@dataclass(frozen=True)
class ContrastiveSettings(TwoViewSettings):
    """The backbones and schedule of the PsCo paper, which also ran SimCLR and SwAV with them."""

    learning_rate: PositiveFloat = 0.03
    final_rate: Fraction = 0.0
    weight_decay: NonNegativeFloat = 5e-4
    head_width: Width = 4096
    projection_width: Width = 256


NO_COLOUR = {"jitter_chance": 0.0, "grey_chance": 0.0}
# Views that vary as handwriting does, for a few hundred steps in place of the papers' hundred thousand.
CPU_CHARACTER_VIEWS = {"min_crop": 0.7, "flip": False, "distortion": 1.0}
CONTRASTIVE_PRESETS: dict[str, dict[str, Any]] = {
    "characters": CHARACTER_NETWORK | NO_COLOUR | {"steps": 128_400},
    "cpu": {
        "optimiser": "adam",
        "learning_rate": 3e-3,
        "warmup_steps": 20,
        "weight_decay": 0.0,
        "batch_size": 128,
        "head_width": 512,
        "projection_width": 128,
    },
    "photos/cpu": CPU_PHOTO_NETWORK,
    "characters/cpu": CPU_CHARACTER_VIEWS,
    "smoke": {"steps": 10, "warmup_steps": 2, "batch_size": 32},
    "quick": {"steps": 300},
    "small": {"steps": 1000},
}
