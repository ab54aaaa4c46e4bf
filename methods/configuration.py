"""A method with every choice made, ready to be built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fsbench.core.device import FULL_PRECISION, precision_on
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage
from fsbench.methods.backbones.backbone import Backbone
from fsbench.methods.backbones.pretraining import declared_lineage
from fsbench.methods.base import Method
from fsbench.methods.registry import NamedMethod
from fsbench.methods.settings import make_settings, settings_to_json

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Configuration:
    method: NamedMethod
    preset: str
    settings: Any
    image_size: int
    ways: int
    backbone: Backbone | None
    replaced: Mapping[str, Any]  # the preset's own value of each setting that was changed

    @property
    def trains(self) -> bool:
        return self.method.cls._overrides("fit")

    @property
    def transductive(self) -> bool:
        return bool(self.method.cls._is_transductive(self.settings))

    @property
    def adapts(self) -> bool:
        return self.method.cls._adapts(self.settings)

    @property
    def has_control(self) -> bool:
        return self.backbone is not None and (self.method.cls.frozen_backbone or self.method.cls._adapts_backbone)

    def precision(self, device: torch.device) -> str:
        return precision_on(device) if self.backbone or self.method.cls._mixes_precision else FULL_PRECISION

    @property
    def lineage(self) -> Lineage:
        """What the method has seen before any training here."""
        own = declared_lineage(self.method.cls.pretrained_on, f"{self.method.title}'s own weights")
        return own + (self.backbone.lineage if self.backbone else ())

    @property
    def training_recipe(self) -> dict[str, Any]:
        """Everything here that decides the trained weights."""
        cls = self.method.cls
        settings = settings_to_json(self.settings)
        return {
            "method": self.method.name,
            "version": self.method.version,
            "preset": self.preset,
            "settings": {key: value for key, value in settings.items() if key not in cls.test_settings},
            "image_size": self.image_size,
            "ways": self.ways if cls._fit_reads_ways(self.settings) else None,
            "backbone": self.backbone.features_key if self.backbone else None,
        }

    def with_preset_test_settings(self) -> Configuration:
        at_test = {key: value for key, value in self.replaced.items() if key in self.method.cls.test_settings}
        if not at_test:
            return self
        settings = make_settings(self.method.cls, self.method.name, settings_to_json(self.settings) | at_test)
        replaced = {key: value for key, value in self.replaced.items() if key not in at_test}
        return replace(self, settings=settings, replaced=replaced)

    def check(self, shots: list[int] | None) -> None:
        """`shots` is None where ways and shots vary between episodes."""
        cls, name = self.method.cls, self.method.name
        if shots is not None and cls.max_ways is not None and self.ways > cls.max_ways:
            raise InputError(f"{name} takes at most {cls.max_ways} ways, not {self.ways}.")
        for count in shots or ():
            if count < cls.min_shots:
                raise InputError(f"{name} needs at least {cls.min_shots} shots, not {count}.")
            if cls.max_shots is not None and count > cls.max_shots:
                raise InputError(f"{name} takes at most {cls.max_shots} shots, not {count}.")
        try:
            cls._check(self.settings, self.ways, self.image_size)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def build(self, device: torch.device, seed: int) -> Method:
        from fsbench.methods.runtime.seeding import seeded

        if self.backbone:
            self.backbone.extractor(device)  # bad weights are reported before any training
        with seeded(seed, "build"):
            method = self.method.cls()
            method.settings, method.image_size, method.ways = self.settings, self.image_size, self.ways
            method.device, method.backbone = device, self.backbone
            method.build()
        return method
