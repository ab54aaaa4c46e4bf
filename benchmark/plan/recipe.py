"""A recipe: a configured method, and where its weights come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsbench.core.cache import cache_path, digest, file_digest
from fsbench.core.lineage import Lineage, undeclared
from fsbench.datasets.entry import Kind
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.methods.backbones.backbone import Backbone
from fsbench.methods.backbones.finding import find_backbone
from fsbench.methods.backbones.pretraining import ROLE
from fsbench.methods.base import ForeignLayout
from fsbench.methods.checkpoint import CheckpointInfo
from fsbench.methods.configuration import Configuration
from fsbench.methods.registry import NamedMethod
from fsbench.methods.settings import preset_settings, settings_to_json
from fsbench.options.groups import Options
from fsbench.plan.declarations import CHECKPOINT_ROLE, Declarations
from fsbench.plan.training_data import TrainingData
from fsbench.results.record import Model

UNDECLARED = "undeclared"


@dataclass(frozen=True)
class GivenCheckpoint:
    """`--checkpoint`: with `info` if fsbench wrote it, and otherwise with a `layout`."""

    path: Path
    info: CheckpointInfo | None = None
    layout: ForeignLayout | None = None


@dataclass(frozen=True)
class Recipe:
    configuration: Configuration
    seeds: tuple[int, ...]
    training: TrainingData | None = None
    checkpoint: GivenCheckpoint | None = None
    declarations: Declarations = field(default_factory=Declarations)
    is_control: bool = False  # whether it was added beside another method

    def known_lineage(self, selected: bool = False) -> Lineage:
        """What the model has seen, less the user's word. `selected` says that validation chose its weights."""
        configuration, checkpoint = self.configuration, self.checkpoint
        if checkpoint and checkpoint.info:
            return checkpoint.info.lineage
        if checkpoint:
            holds_backbone = bool(checkpoint.layout and checkpoint.layout.is_whole_model)
            return (*configuration.lineage, *[undeclared(ROLE)] * holds_backbone, undeclared(CHECKPOINT_ROLE))
        if self.training is None:
            return configuration.lineage
        return (
            configuration.lineage + self.training.lineage + (self.training.selection(configuration) if selected else ())
        )

    def lineage(self, selected: bool) -> Lineage:
        return self.declarations.apply(self.known_lineage(selected))

    @property
    def built_in_set(self) -> FixedSetInfo | None:
        """The fixed set of a stripped model."""
        return self.checkpoint.info.fixed_set if self.checkpoint and self.checkpoint.info else None

    def cached_checkpoint(self, seed: int) -> Path:
        assert self.training is not None
        key = digest(self.configuration.training_recipe, self.training.names, self.training.digest, seed)
        return cache_path("checkpoints", f"{key}.safetensors")

    def describe(self) -> Model:
        configuration, checkpoint = self.configuration, self.checkpoint
        method, backbone = configuration.method, configuration.backbone
        train_on: tuple[str, ...] = self.training.names if self.training else ()
        backbone_name = backbone.name if backbone else ""
        if checkpoint:
            train_on = checkpoint.info.train_on if checkpoint.info else (UNDECLARED,)
            if checkpoint.info and method.cls._adapts_backbone:
                backbone_name = checkpoint.info.backbone
        declared = self.declarations.describe(self.known_lineage()) if self.declarations.by_role else ("", "")
        return Model(
            method=method.name,
            title=method.title,
            method_version=method.version,
            # Where a preset chooses only the backbone, recording it would repeat one score in several rows.
            preset=configuration.preset if configuration.trains or method.cls.presets else "",
            settings=settings_to_json(configuration.settings),
            backbone=backbone_name,
            backbone_digest=backbone.features_key if backbone else "",
            image_size=configuration.image_size,
            checkpoint=checkpoint.path.name if checkpoint else "",
            checkpoint_digest=file_digest(checkpoint.path) if checkpoint else "",
            train_on=train_on,
            train_digest=self.training.digest if self.training else "",
            supervised=bool(method.cls.supervised),
            transductive=configuration.transductive,
            frozen_backbone=bool(method.cls.frozen_backbone),
            declared=declared[0],
            declared_digest=declared[1],
        )


def configure(
    method: NamedMethod,
    options: Options,
    preset: str,
    kind: Kind,
    overrides: Mapping[str, Any],
    backbone: Backbone | None = None,
    *,
    holds_backbone: bool = False,
) -> Configuration:
    """`holds_backbone` says that a checkpoint has the backbone's weights."""
    cls = method.cls
    settings, preset_size = preset_settings(cls, method.name, preset, kind, overrides)
    if cls._adapts_backbone and not holds_backbone:
        backbone = cls._choose_backbone(
            settings, options.model.backbone, preset, options.model.image_size or preset_size
        )
    elif backbone is None and cls._needs_backbone(settings):
        backbone = find_backbone(
            options.model.backbone, preset, options.model.image_size if cls.frozen_backbone else None
        )
    image_size = backbone.image_size if backbone and cls.frozen_backbone else options.model.image_size or preset_size
    unchanged = settings_to_json(preset_settings(cls, method.name, preset, kind, {})[0]) if overrides else {}
    replaced = {key: value for key, value in unchanged.items() if value != settings_to_json(settings)[key]}
    return Configuration(method, preset, settings, image_size, options.episodes.model_ways, backbone, replaced)
