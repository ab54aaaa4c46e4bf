"""The settings that several methods share. It loads without torch."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, MethodSettings, TrainingSettings, Traits, Width

Jitter = tuple[Fraction, Fraction, Fraction, Annotated[float, Field(ge=0, le=0.5)]]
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
Limits = tuple[PositiveInt, PositiveInt, PositiveInt]  # the most ways, support images, and queries a class
SPARE_IMAGES_FACTOR = 3  # a cluster has on average this many times the images that a task's class needs
VIEWS_DEPARTURE = "Views are cut, bilinearly, from images that were already squashed to the network's size."
STEPS_DEPARTURE = "Steps draw random batches; `paper` has as many as the paper's epochs on its own data."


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


@dataclass(frozen=True)
class ViewSettings:
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.2  # of the image's area
    flip: bool = True
    distortion: NonNegativeFloat = 0.0  # strength of a random turn, shear, shift and warp, for strokes
    jitter: Jitter = (0.4, 0.4, 0.4, 0.1)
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


class Each(NamedTuple):
    """A setting's value under each scaled-down preset."""

    smoke: Any
    quick: Any
    small: Any


def scaled_down(**settings: Any) -> dict[str, dict[str, Any]]:
    """The presets `smoke`, `quick` and `small`. They share any value that is not an `Each`."""
    return {
        preset: {key: getattr(value, preset) if isinstance(value, Each) else value for key, value in settings.items()}
        for preset in Each._fields
    }
