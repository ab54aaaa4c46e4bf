"""Resolving a method's settings: its defaults, then its preset, then the user's values."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fsbench.core.errors import InputError
from fsbench.datasets.entry import Kind
from fsbench.methods.base import Method

PRESETS = ("smoke", "quick", "small", "paper")


def preset_settings(
    method: type[Method], label: str, preset: str, kind: Kind, overrides: Mapping[str, Any]
) -> tuple[Any, int]:
    """The settings and the image size that a preset gives for training data of this `kind`.

    `method.presets` is read in layers, of which later ones win. "cpu" is what the scaled-down presets share.
    """
    layers = [kind] if preset == "paper" else [kind, "cpu", f"{kind}/cpu"]
    values: dict[str, Any] = {}
    for layer in (*layers, preset, f"{kind}/{preset}"):
        values |= method.presets.get(layer, {})
    image_size = values.pop("image_size", method.image_size)
    return make_settings(method, label, values | dict(overrides)), image_size


def setting_names(method: type[Method]) -> list[str]:
    return [field.name for field in dataclasses.fields(method.Settings)]


def make_settings(method: type[Method], label: str, values: Mapping[str, Any]) -> Any:
    """An instance of `method.Settings`; text such as "1e-4" or "1,5" becomes the field's type."""
    types = typing.get_type_hints(method.Settings, include_extras=True)
    converted = {}
    for key, value in values.items():
        if key not in setting_names(method):
            raise InputError(f"{label} has no setting '{key}'. It has: {', '.join(setting_names(method))}.")
        try:
            converted[key] = _convert(value, types[key])
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"Bad value {value!r} for {label}'s setting '{key}'. {reason}.") from error
    try:
        return method.Settings(**converted)
    except (TypeError, ValueError) as error:
        raise InputError(f"Bad settings for {label}: {error}") from error


def settings_to_json(settings: Any) -> dict[str, Any]:
    return dict(TypeAdapter(type(settings)).dump_python(settings, mode="json"))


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
