"""A model that is ready to be trained or loaded: the parts that its record names, opened."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.config import ModelChoices, ModelConfig
from fsbench.core.cache import digest, file_digest
from fsbench.core.device import FULL_PRECISION, computing_in
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, undeclared
from fsbench.core.processes import reporting_no_memory
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.datasets.images import Images, resized_by
from fsbench.datasets.labelled import LabelledImages, labelled_resized_by
from fsbench.datasets.resizing import NATIVE, SQUASH, SQUASHING, Resizing
from fsbench.datasets.split import Split
from fsbench.methods.api import registry
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.registry import MethodSpec
from fsbench.methods.api.settings import MethodSettings, Traits
from fsbench.methods.api.weights import ForeignLayout
from fsbench.methods.backbones.networks import Network
from fsbench.methods.backbones.pretraining import ROLE, declared_lineage
from fsbench.plan.training_data import TRAINING_ROLE, Centring, Declarations, TrainingData
from fsbench.storage.checkpoints import CheckpointHeader, cached_checkpoint

UNDECLARED = "undeclared"


@dataclass(frozen=True, eq=False)
class Model:
    """`open_model` makes one. Its weights come from `training`, from a `checkpoint`, or from neither."""

    spec: MethodSpec
    asked: ModelChoices
    preset: str
    settings: Any
    changed: tuple[str, ...]  # the settings that differ from the preset's
    ways: int
    image_size: int
    backbone: Backbone | None
    seeds: tuple[int, ...] = (0,)
    training: TrainingData | None = None
    training_settings: Any = None  # with the preset's test settings, where those were changed
    checkpoint_header: CheckpointHeader | None = None  # of a checkpoint that fsbench wrote
    checkpoint_layout: ForeignLayout | None = None  # of one from other code,
    checkpoint_network: Network | None = None  # and which part of that
    declarations: Declarations = field(default_factory=Declarations)
    centring: Centring | None = None  # if it reads the training mean
    is_control: bool = False  # whether it was added beside another method

    def config(self, tested: Split | None = None) -> ModelConfig:
        """Its record. Only the mean that it centres on, and the names that it reads, depend on the `tested` split."""
        spec, backbone, header, network = self.spec, self.backbone, self.checkpoint_header, self.checkpoint_network
        held = header.model.backbone if header and self.traits.adapts_backbone else ""
        declared = self.declarations.describe(self.known_lineage()) if self.declarations.by_role else ("", "")
        centring: Any = self.centring.describe(tested) if self.centring else {"centred_on": "", "centre_digest": ""}
        told = backbone.told if backbone else None
        return ModelConfig(
            method=spec.name,
            title=spec.title,
            method_version=spec.full_version,
            # Where a preset chooses only the backbone, recording it would repeat one score in several rows.
            preset=self.preset if spec.trains or spec.declared.presets else "",
            settings=self.values,
            named=self.asked.named,
            changed=self.changed,
            image_size=self.image_size,
            preprocess=self.preprocess,
            pixel_mean=told.mean if told else (),
            pixel_std=told.std if told else (),
            precision=self.precision,
            backbone=backbone.name if backbone else held,
            backbone_digest=backbone.features_key if backbone else "",
            backbone_revision=backbone.revision if backbone else "",
            weights_key=(network and network.key) or (backbone.weights_key if backbone else ""),
            checkpoint=self.checkpoint.name if self.checkpoint else "",
            checkpoint_digest=self.checkpoint_digest,
            train_on=self.train_on,
            train_digest=self.training.digest if self.training else "",
            supervised=bool(spec.declared.supervised),
            transductive=self.traits.transductive,
            frozen_backbone=bool(spec.declared.frozen_backbone),
            reads_class_names=self.traits.reads_class_names,
            names_digest=digest(words_of_classes(tested.data)) if tested and self.traits.reads_class_names else "",
            declared=declared[0],
            declared_digest=declared[1],
            sources=replace(self.asked.sources, method=registry.portable(spec), backbone=backbone and backbone.source),
            **centring,
        )

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def traits(self) -> Traits:
        return self.spec.traits(self.settings, self.ways)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The settings, as JSON."""
        return self.spec.to_json(self.settings)

    @property
    def named_values(self) -> list[str]:
        """They tell the points of a grid apart in messages."""
        return [f"{key}={self.values[key]}" for key in self.asked.named if key in self.values]

    @property
    def resizing(self) -> Resizing:
        """Of its test images, and on a frozen backbone of its training images too."""
        if self.backbone and self.spec.runs_on_backbone:
            return self.backbone.resizing
        layout, asked = self.checkpoint_layout, self.asked.preprocess
        own = self.traits.resizing or (layout.resizing if layout and asked == NATIVE else None)
        return own if own and asked != SQUASH else SQUASHING

    @property
    def preprocess(self) -> str:
        is_native = self.resizing != SQUASHING or (self.backbone and self.backbone.preprocess == NATIVE)
        return NATIVE if is_native else SQUASH

    @property
    def precision(self) -> str:
        can_mix = self.backbone or self.traits.mixes_precision
        return self.asked.precision if can_mix else FULL_PRECISION

    @property
    def checkpoint(self) -> Path | None:
        named = self.asked.sources.checkpoint
        return Path(named).expanduser() if named else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Its code, and whatever keys its features, must run inside this."""
        watching = self.spec.watcher.watching(self.values) if self.spec.watcher else nullcontext()
        with watching, self.spec.imports, computing_in(self.precision), reporting_no_memory():
            yield

    def tracing(self) -> AbstractContextManager[None]:
        """Inside `running`, around `build` and `fit`."""
        return self.spec.watcher.tracing() if self.spec.watcher else nullcontext()

    @property
    def checkpoint_digest(self) -> str:
        if self.checkpoint is None:
            return ""
        network, file = self.checkpoint_network, file_digest(self.checkpoint)
        if network is None or (network.is_usual and not (network.key and network.prefix)):
            return file
        return digest(file, network.wrapper, network.prefix)

    def training_view(self) -> tuple[Images | LabelledImages, tuple[str, ...]]:
        """What `fit` receives, and the names of the classes that were too small for a task."""
        assert self.training is not None
        data, left_out = self.training.view(self.spec, self.traits)
        if not self.spec.runs_on_backbone:
            return data, left_out
        if isinstance(data, Images):
            return resized_by(data, self.resizing), left_out
        return labelled_resized_by(data, self.resizing), left_out

    @property
    def built_in_set(self) -> FixedSetInfo | None:
        """The fixed set of a stripped model."""
        return self.checkpoint_header.fixed_set if self.checkpoint_header else None

    @property
    def train_on(self) -> tuple[str, ...]:
        if self.checkpoint:
            return self.checkpoint_header.model.train_on if self.checkpoint_header else (UNDECLARED,)
        return self.training.names if self.training else ()

    def check(self, shots: list[int]) -> None:
        """`shots` is empty where they vary between episodes."""
        spec = self.spec
        if shots and spec.declared.max_ways is not None and self.ways > spec.declared.max_ways:
            raise InputError(f"{self.name} takes at most {spec.declared.max_ways} ways, not {self.ways}.")
        for count in shots:
            if count < spec.declared.min_shots:
                raise InputError(f"{self.name} needs at least {spec.declared.min_shots} shots, not {count}.")
            if spec.declared.max_shots is not None and count > spec.declared.max_shots:
                raise InputError(f"{self.name} takes at most {spec.declared.max_shots} shots, not {count}.")
        if isinstance(self.settings, MethodSettings):
            try:
                with spec.imports:
                    self.settings.check(self.ways, self.image_size, self.backbone)
            except ValueError as error:
                raise InputError(f"{self.name}: {error}") from error

    def for_training(self) -> Self:
        """Runs that differ in test settings share a checkpoint, so training and validation get the preset's."""
        if self.training_settings is None:
            return self
        changed = tuple(key for key in self.changed if key not in self.spec.declared.test_settings)
        return replace(self, settings=self.training_settings, training_settings=None, changed=changed)

    @property
    def training_choices(self) -> dict[str, Any]:
        """All that decides the trained weights, but for the data and the seed."""
        return {
            "method": self.name,
            "version": self.spec.full_version,
            "preset": self.preset,
            "settings": {
                key: value for key, value in self.values.items() if key not in self.spec.declared.test_settings
            },
            "image_size": self.image_size,
            "ways": self.ways if self.spec.declared.fixed_ways or self.traits.fit_reads_ways else None,
            "backbone": self.backbone.features_key if self.backbone else None,
            "precision": self.precision,
        }

    def cached_checkpoint(self, seed: int) -> Path:
        assert self.training is not None
        return cached_checkpoint(self.training_choices, self.training.names, self.training.digest, seed)

    def known_lineage(self, selected: bool = False) -> Lineage:
        """Without what the user declared. `selected` says that validation chose the weights."""
        if self.checkpoint_header:
            return self.checkpoint_header.lineage
        lineage = declared_lineage(self.spec.declared.pretrained_on, f"{self.spec.title}'s own weights")
        lineage += self.backbone.lineage if self.backbone else ()
        if self.checkpoint_layout:
            lineage += (undeclared(ROLE),) if self.checkpoint_layout.is_whole_model else ()
            lineage += (undeclared(TRAINING_ROLE),)
        if self.training:
            lineage += self.training.lineage + (self.training.selection(self.traits) if selected else ())
        return lineage

    def lineage(self, selected: bool, tested: Split | None = None) -> Lineage:
        centring = self.centring.lineage(tested) if self.centring else ()
        return self.declarations.apply(self.known_lineage(selected)) + centring

    @cached_property
    def training_sources(self) -> Lineage:
        return tuple(source for source in self.known_lineage() if source.role == TRAINING_ROLE)

    def is_in_domain(self, tested: Split) -> bool:
        return any(map(tested.is_domain_of, self.training_sources))
