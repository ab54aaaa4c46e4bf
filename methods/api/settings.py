"""A method's settings: the classes that they may extend, and reading their values."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.traits import Traits

PRESETS = ("smoke", "quick", "small", "paper")
_ADDED = "added after release 1"

Fraction = Annotated[float, Field(ge=0, le=1)]
# Beyond these, building a network would fill the memory before any error could be given.
Width = Annotated[int, Field(ge=1, le=2**16)]
Depth = Annotated[int, Field(ge=1, le=2**8)]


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


def added(default: Any) -> Any:
    """A setting that release 1 lacked, whose default does as release 1 did. Stored results then keep their keys."""
    return dataclasses.field(default=default, metadata={_ADDED: True})


def added_defaults(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind) if _ADDED in field.metadata}


def without_added_defaults(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    unchanged = [key for key, default in added_defaults(kind).items() if values.get(key) == default]
    return {key: value for key, value in values.items() if key not in unchanged}


def setting_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def make_settings(kind: type, label: str, values: Mapping[str, Any]) -> Any:
    """An instance of the dataclass `kind`; text such as "1e-4" or "1,5" becomes the field's type."""
    types = typing.get_type_hints(kind, include_extras=True)
    converted = {}
    for key, value in values.items():
        if key not in setting_names(kind):
            raise InputError(f"{label} has no setting '{key}'. It has: {', '.join(setting_names(kind))}.")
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
