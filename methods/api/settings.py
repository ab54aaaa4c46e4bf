"""A method's settings: the classes that they may extend, what follows from them, and reading their values."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError

from fsbench.core.errors import InputError
from fsbench.datasets.resizing import Resizing
from fsbench.datasets.samplers.base import Sampler
from fsbench.methods.api.backbone import Backbone

PRESETS = ("smoke", "quick", "small", "paper")
Fraction = Annotated[float, Field(ge=0, le=1)]
# Beyond these, building a network would fill the memory before any error could be given.
Width = Annotated[int, Field(ge=1, le=2**16)]
Depth = Annotated[int, Field(ge=1, le=2**8)]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """It starts from the method's declarations, and `MethodSettings.traits` may change any field."""

    transductive: bool
    adapts: bool  # whether `adapt` is called
    why_no_fixed_set: str  # why the AZS protocols do not apply; empty if they do
    needs_backbone: bool
    adapts_backbone: bool = False  # whether `embed` is a modulated ResNet-18, which calls for a control
    reads_domain: bool = False  # whether to set the method's `cross_domain` before each dataset is scored
    reads_training_mean: bool = False  # likewise its `training_mean`: the training images' mean feature, or None
    reads_class_names: bool = False  # whether to set its `class_names`, by label, before each episode; tables mark it
    needs_text_tower: bool = False
    reads_support: bool = True
    reads_validation: bool = False  # whether to set its `validation` before each episode
    views: int = 0  # likewise its `views`: this many random crops of each support image
    least_view_area: float = 0.5  # as a share of the image
    most_support_rows: int | None = None  # its limit on an episode's support images, or on all their views
    why_not_one_shot: str = ""  # why it degenerates if every class has one image; empty if it does not
    assumes_balance: bool = False  # whether it spreads the queries over the classes, so that `predict` refuses it
    random_features: bool = False  # whether `embed` samples on purpose
    mixes_precision: bool = False  # whether its own network may run in bfloat16, as backbones do
    encoder: str | None = None  # the architecture of the weights under `encoder.`, if they can be a `--backbone`
    resizing: Resizing | None = None  # of test images, where it has no backbone and does not squash them

    makes_views: bool = False  # whether training needs images, even on a frozen backbone
    skips_fit: bool = False
    fit_reads_ways: bool = True  # if not, one trained model serves every `--ways`
    draws_by_dataset: bool = False  # whether each task comes from one training dataset, which must fill it
    images_per_class: int = 1  # smaller training classes are left out
    least_classes: int = 0
    least_images: int = 0
    needed_for: str = "a task"  # what the two above are for, to say in an error
    training_sampler: Sampler | None = None  # one that each training dataset must suit

    validates: bool = False  # whether training is known to need validation classes
    selects: bool = False  # whether they will choose the weights
    validation_sampler: Sampler
    validation_episodes: int = 300
    datasets_vote: bool = False  # validate on every training dataset, and keep weights that improve on most


@dataclass(frozen=True)
class MethodSettings:
    """Any dataclass can be a method's `Settings`. One that extends this can say what follows from its values."""

    def traits(self, declared: Traits, ways: int) -> Traits:
        return declared

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        """Raise ValueError for choices that cannot work together. It is called before any long work."""

    def derived(self, preset: Mapping[str, Any], backbone: Backbone | None) -> Mapping[str, Any]:
        """Values in place of the `preset`'s, where these settings or the backbone call for them. --set still wins."""
        return {}

    def unused(self) -> Mapping[str, str]:
        """The settings that the others leave with no effect, each with the words that say when."""
        return {}


@dataclass(frozen=True)
class TrainingSettings(MethodSettings):
    """The schedule of `FitContext.train`."""

    steps: NonNegativeInt = 1000
    learning_rate: PositiveFloat = 1e-3
    warmup_steps: NonNegativeInt = 0
    final_rate: Fraction = 1.0  # the share of the rate that cosine decay ends on; 1 keeps it constant
    validate_every: NonNegativeInt = 0  # steps between points of the validation curve; 0 for no curve
    keep_best: bool = False  # end on the weights of the curve's best point, not the last

    def rate_share(self, step: int) -> float:
        """Of the peak rate: a linear warm-up, then a cosine that reaches `final_rate` on the last step."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / max(1, self.steps - 1 - self.warmup_steps)
        return self.final_rate + (1 - self.final_rate) * ((1 + math.cos(math.pi * done)) / 2)

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), validates=self.validate_every > 0, selects=self.keep_best)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        # A subclass that declares `steps: int` again has dropped the bound.
        make_settings(
            TrainingSettings, "training", {key: getattr(self, key) for key in setting_names(TrainingSettings)}
        )
        if self.keep_best and not self.validate_every:
            raise InputError("keep_best needs validation points. Add --set validate_every=N.")


def setting_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def make_settings(kind: type, label: str, values: Mapping[str, Any]) -> Any:
    """An instance of the dataclass `kind`; text such as "1e-4" or "1,5" becomes the field's type."""
    types = typing.get_type_hints(kind, include_extras=True)
    defaults, converted = {field.name: field.default for field in dataclasses.fields(kind)}, {}
    for key, value in values.items():
        if key not in setting_names(kind):
            raise InputError(f"{label} has no setting '{key}'. It has: {', '.join(setting_names(kind))}.")
        if type(value) is type(defaults[key]) and value == defaults[key]:  # which need not be of the declared type
            continue
        try:
            converted[key] = _convert(value, types[key])
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"Bad value {value!r} for {label}'s setting '{key}'. {reason}.") from error
    try:
        return kind(**converted)
    except (TypeError, ValueError) as error:
        raise InputError(f"Bad settings for {label}: {error}") from error


def _convert(value: Any, kind: Any) -> Any:
    bare = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind
    if isinstance(value, str):
        value = value.strip()
        if typing.get_origin(bare) is typing.Literal:
            spelled = value.lower().replace("_", "-")
            value = next((option for option in typing.get_args(bare) if str(option) == spelled), value)
        elif value.lower() == "none" and type(None) in typing.get_args(bare):
            value = None
    if typing.get_origin(bare) in (tuple, list) and not isinstance(value, tuple | list):
        value = [part.strip() for part in str(value).strip("[]()").split(",") if part.strip()]
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
