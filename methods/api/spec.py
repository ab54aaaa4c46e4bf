"""A method's record: all that planning and listing need, without loading its code."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from fsbench.datasets.entry import Kind
from fsbench.datasets.samplers import FixedSampler
from fsbench.methods.api.method import Method, overrides
from fsbench.methods.api.settings import MethodSettings, make_settings
from fsbench.methods.api.traits import Traits
from fsbench.methods.api.watching import Watcher

MethodClass = TypeVar("MethodClass", bound=type[Method])

# The fields that are also attributes of `Method`, where they are described.
_DECLARATIONS = [name for name in Method.__annotations__ if hasattr(Method, name)]
# Traits that a class may declare as attributes. Only True counts, in case it has a helper of the same name.
_TRAITS_AS_ATTRIBUTES = (
    "reads_class_names",
    "needs_text_tower",
    "reads_training_mean",
    "random_features",
    "assumes_balance",
)
_adapter = lru_cache(TypeAdapter)  # slow to build


@dataclass(frozen=True, kw_only=True, eq=False)
class MethodSpec:
    name: str
    title: str
    implementation: str | type[Method]  # "module:Class", or an outside method's class
    summary: str
    citation: str
    departures: Sequence[str] = ()
    version: str = "1"  # changes whenever its scores can: it keys checkpoints and results

    Settings: type = MethodSettings
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    test_settings: Sequence[str] = ()
    image_size: int = Method.image_size
    in_prediction: Mapping[str, Any] = field(default_factory=dict)  # the settings that `predict` has otherwise
    # By the name of a switch among its settings: the fields of this record that change when the switch is on.
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    supervised: bool = False
    transductive: bool = False
    pretrained_on: Sequence[str] | None = ()
    frozen_backbone: bool = False
    fixed_ways: bool = False
    adapts_with_labels: bool = False
    max_ways: int | None = None
    min_shots: int = 1
    max_shots: int | None = None

    trains: bool = True  # whether it has `fit`,
    stores: bool = True  # `state_dict`
    adapts: bool = False  # and `adapt`

    origin: str | type[Method] | None = None  # how an outside method was named; None for a built-in one
    imports: AbstractContextManager[Any] = field(default_factory=nullcontext)  # its code must run inside this
    watcher: Watcher | None = None  # of what an outside method reads
    revision: int = 0  # tells the values of those apart; 0 for a built-in method

    @property
    def full_version(self) -> str:
        """As results and the cache have it."""
        return f"{self.version}.{self.revision}" if self.revision else self.version

    @classmethod
    def of(cls, method: type[Method], **identity: Any) -> Self:
        """An outside method's, from its attributes."""
        return cls(
            implementation=method,
            summary=inspect.cleandoc(vars(method).get("__doc__") or "").partition("\n")[0],
            trains=overrides(method, "fit"),
            stores=overrides(method, "state_dict"),
            adapts=overrides(method, "adapt"),
            **{key: getattr(method, key) for key in _DECLARATIONS} | identity,
        )

    def load(self) -> type[Method]:
        found = self.implementation
        return pkgutil.resolve_name(found) if isinstance(found, str) else found

    def variant(self, values: Mapping[str, Any]) -> Self:
        """The record that holds under these settings, which may still be text."""
        spec = self
        for switch, changes in self.variants.items():
            if switch in values and getattr(self.settings({switch: values[switch]}), switch):
                spec = replace(spec, **changes)
        return spec

    def preset_values(self, preset: str, kind: Kind) -> tuple[dict[str, Any], int]:
        """The settings that a preset changes for training data of this `kind`, and its image size.

        `presets` is read in layers, of which later ones win. "cpu" is what the scaled-down presets share.
        """
        layers = [kind] if preset == "paper" else [kind, "cpu", f"{kind}/cpu"]
        values: dict[str, Any] = {}
        for layer in (*layers, preset, f"{kind}/{preset}"):
            values |= self.presets.get(layer, {})
        return values, values.pop("image_size", self.image_size)

    def settings(self, values: Mapping[str, Any]) -> Any:
        with self.imports:
            return make_settings(self.Settings, self.name, values)

    def to_json(self, settings: Any) -> dict[str, Any]:
        with self.imports:
            return dict(_adapter(self.Settings).dump_python(settings, mode="json"))

    def traits(self, settings: Any, ways: int = FixedSampler.ways) -> Traits:
        asked: dict[str, Any] = {
            name: getattr(self.implementation, name, None) is True for name in _TRAITS_AS_ATTRIBUTES
        }
        declared = Traits(
            transductive=bool(self.transductive),
            adapts=self.adapts,
            why_no_fixed_set="its adaptation needs the support's labels" if self.adapts_with_labels else "",
            needs_backbone=bool(self.frozen_backbone),
            validation_sampler=FixedSampler(ways, self.min_shots),
            **asked,
        )
        with self.imports:
            return settings.traits(declared, ways) if isinstance(settings, MethodSettings) else declared

    def paper_traits(self) -> Traits:
        return self.traits(self.settings(self.preset_values("paper", "photos")[0]))


# The record of a classifier on a frozen backbone, with nothing to train.
head_spec = partial(MethodSpec, frozen_backbone=True, trains=False, stores=False)


def implements(spec: MethodSpec) -> Callable[[MethodClass], MethodClass]:
    """Gives a built-in class its record's declarations, so that it can be extended like any other `Method`."""

    def declare(method: MethodClass) -> MethodClass:
        for key in _DECLARATIONS:
            setattr(method, key, getattr(spec, key))
        return method

    return declare
