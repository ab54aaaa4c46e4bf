"""A model: a method with every choice made, and where its weights come from."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.core.cache import cache_path, digest, file_digest
from fsbench.core.device import FULL_PRECISION, computing_in
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, undeclared
from fsbench.core.memory import reporting_no_memory
from fsbench.datasets.entry import Kind
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.datasets.images import Images, resized_by
from fsbench.datasets.labelled import LabelledImages, labelled_resized_by
from fsbench.datasets.resizing import NATIVE, SQUASH, SQUASHING, Resizing
from fsbench.datasets.split import Split
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.checkpoint import CheckpointInfo, ForeignLayout
from fsbench.methods.api.settings import MethodSettings, without_added_defaults
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.backbones.networks import Network
from fsbench.methods.backbones.pretraining import ROLE, declared_lineage
from fsbench.methods.backbones.sources import RESNET_18, find_backbone
from fsbench.options.groups import DEFAULT_PRESET, ModelOptions
from fsbench.plan.centring import Centring
from fsbench.plan.declarations import Declarations
from fsbench.plan.training_data import TRAINING_ROLE, TrainingData
from fsbench.results.record import ModelInfo

UNDECLARED = "undeclared"


@dataclass(frozen=True, eq=False)
class Model:
    """Its weights come from `training`, from a `checkpoint`, or from neither."""

    spec: MethodSpec
    preset: str
    settings: Any
    replaced: Mapping[str, Any]  # the preset's own value of each setting that was changed
    ways: int
    image_size: int
    backbone: Backbone | None
    seeds: tuple[int, ...]
    training: TrainingData | None = None
    checkpoint: Path | None = None
    checkpoint_info: CheckpointInfo | None = None  # of a checkpoint that fsbench wrote
    checkpoint_layout: ForeignLayout | None = None  # of one from other code
    declarations: Declarations = field(default_factory=Declarations)
    is_control: bool = False  # whether it was added beside another method
    checkpoint_network: Network | None = None  # which part of another code's file
    asked_preprocess: str | None = None  # by the user, or by its authors' checkpoint
    asked_precision: str | None = None
    centring: Centring | None = None  # if it reads the training mean
    named: tuple[str, ...] = ()  # the settings that the user gave, changed or not

    @classmethod
    def resolve(
        cls,
        spec: MethodSpec,
        options: ModelOptions,
        ways: int,
        kind: Kind,
        overrides: Mapping[str, Any],
        backbone: Backbone | None = None,
        *,
        holds_backbone: bool = False,
    ) -> Self:
        """`kind` is the training data's. `holds_backbone` says that a checkpoint has the backbone's weights."""
        preset = options.preset or DEFAULT_PRESET
        values, preset_size = spec.preset_values(preset, kind)
        settings, image_size = spec.settings(values | dict(overrides)), options.image_size or preset_size
        traits = spec.traits(settings, ways)
        if traits.adapts_backbone and not holds_backbone:
            choice = replace(options.backbone_choice, named=RESNET_18 if options.backbone is None else options.backbone)
            backbone = find_backbone(choice, preset, image_size)
            if backbone.native != SQUASHING:  # its checkpoints hold the backbone, and would not know the resizing
                backbone = replace(backbone, preprocess=SQUASH)
        elif backbone is None and traits.needs_backbone:
            size = options.image_size if spec.frozen_backbone else None
            backbone = find_backbone(options.backbone_choice, preset, size)
        if backbone and spec.frozen_backbone:
            image_size = backbone.image_size
        if isinstance(settings, MethodSettings) and (derived := settings.derived(values, backbone)):
            values |= derived
            settings = spec.settings(values | dict(overrides))
        chosen, unchanged = spec.to_json(settings), spec.to_json(spec.settings(values)) if overrides else {}
        replaced = {key: value for key, value in unchanged.items() if value != chosen[key]}
        model = cls(spec, preset, settings, replaced, ways, image_size, backbone, options.seeds or (0,))
        return replace(model, asked_preprocess=options.preprocess)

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
        return [f"{key}={self.values[key]}" for key in self.named]

    @property
    def recorded_values(self) -> dict[str, Any]:
        """As results and cache keys have them."""
        return without_added_defaults(self.spec.Settings, self.values)

    @property
    def resizing(self) -> Resizing:
        """Of its test images, and on a frozen backbone of its training images too."""
        if self.backbone and self.spec.frozen_backbone:
            return self.backbone.resizing
        layout, asked = self.checkpoint_layout, self.asked_preprocess
        own = self.traits.resizing or (layout.resizing if layout and asked == NATIVE else None)
        return own if own and asked != SQUASH else SQUASHING

    @property
    def preprocess(self) -> str:
        is_native = self.resizing != SQUASHING or (self.backbone and self.backbone.preprocess == NATIVE)
        return NATIVE if is_native else SQUASH

    @property
    def precision(self) -> str:
        can_mix = self.backbone or self.traits.mixes_precision
        return self.asked_precision if can_mix and self.asked_precision else FULL_PRECISION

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
        if network is None or (network.is_as_in_release_1 and not (network.key and network.prefix)):
            return file  # release 1's key, so that its results still match
        return digest(file, network.wrapper, network.prefix)

    def training_view(self) -> tuple[Images | LabelledImages, tuple[str, ...]]:
        """What `fit` receives, and the names of the classes that were too small for a task."""
        assert self.training is not None
        data, left_out = self.training.view(self.spec, self.traits)
        if not self.spec.frozen_backbone:
            return data, left_out
        if isinstance(data, Images):
            return resized_by(data, self.resizing), left_out
        return labelled_resized_by(data, self.resizing), left_out

    @property
    def built_in_set(self) -> FixedSetInfo | None:
        """The fixed set of a stripped model."""
        return self.checkpoint_info.fixed_set if self.checkpoint_info else None

    @property
    def train_on(self) -> tuple[str, ...]:
        if self.checkpoint:
            return self.checkpoint_info.train_on if self.checkpoint_info else (UNDECLARED,)
        return self.training.names if self.training else ()

    def check(self, shots: list[int]) -> None:
        """`shots` is empty where they vary between episodes."""
        spec = self.spec
        if shots and spec.max_ways is not None and self.ways > spec.max_ways:
            raise InputError(f"{self.name} takes at most {spec.max_ways} ways, not {self.ways}.")
        for count in shots:
            if count < spec.min_shots:
                raise InputError(f"{self.name} needs at least {spec.min_shots} shots, not {count}.")
            if spec.max_shots is not None and count > spec.max_shots:
                raise InputError(f"{self.name} takes at most {spec.max_shots} shots, not {count}.")
        if isinstance(self.settings, MethodSettings):
            try:
                with spec.imports:
                    self.settings.check(self.ways, self.image_size, self.backbone)
            except ValueError as error:
                raise InputError(f"{self.name}: {error}") from error

    def for_training(self) -> Self:
        """Runs that differ in test settings share a checkpoint, so training and validation get the preset's."""
        at_test = {key: value for key, value in self.replaced.items() if key in self.spec.test_settings}
        replaced = {key: value for key, value in self.replaced.items() if key not in at_test}
        return replace(self, settings=self.spec.settings(self.values | at_test), replaced=replaced) if at_test else self

    @property
    def training_choices(self) -> dict[str, Any]:
        """All that decides the trained weights, but for the data and the seed."""
        return {
            "method": self.name,
            "version": self.spec.full_version,
            "preset": self.preset,
            "settings": {
                key: value for key, value in self.recorded_values.items() if key not in self.spec.test_settings
            },
            "image_size": self.image_size,
            "ways": self.ways if self.spec.fixed_ways or self.traits.fit_reads_ways else None,
            "backbone": self.backbone.features_key if self.backbone else None,
        } | ({} if self.precision == FULL_PRECISION else {"precision": self.precision})

    def cached_checkpoint(self, seed: int) -> Path:
        assert self.training is not None
        key = digest(self.training_choices, self.training.names, self.training.digest, seed)
        return cache_path("checkpoints", f"{key}.safetensors")

    def known_lineage(self, selected: bool = False) -> Lineage:
        """Without what the user declared. `selected` says that validation chose the weights."""
        if self.checkpoint_info:
            return self.checkpoint_info.lineage
        lineage = declared_lineage(self.spec.pretrained_on, f"{self.spec.title}'s own weights")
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

    def describe(self, tested: Split | None = None) -> ModelInfo:
        in_domain = None  # it is stored only where the images contradict the datasets' names
        if tested and (by_images := self.is_in_domain(tested)) != (tested.dataset in self.train_on):
            in_domain = by_images
        spec, backbone, checkpoint = self.spec, self.backbone, self.checkpoint
        backbone_name = backbone.name if backbone else ""
        if self.checkpoint_info and self.traits.adapts_backbone:
            backbone_name = self.checkpoint_info.backbone
        declared = self.declarations.describe(self.known_lineage()) if self.declarations.by_role else ("", "")
        centring: dict[str, Any] = self.centring.describe(tested) if self.centring else {}
        return ModelInfo(
            method=spec.name,
            title=spec.title,
            method_version=spec.full_version,
            # Where a preset chooses only the backbone, recording it would repeat one score in several rows.
            preset=self.preset if spec.trains or spec.presets else "",
            settings=self.recorded_values,
            backbone=backbone_name,
            backbone_digest=backbone.features_key if backbone else "",
            image_size=self.image_size,
            checkpoint=checkpoint.name if checkpoint else "",
            checkpoint_digest=self.checkpoint_digest,
            train_on=self.train_on,
            train_digest=self.training.digest if self.training else "",
            supervised=bool(spec.supervised),
            transductive=self.traits.transductive,
            frozen_backbone=bool(spec.frozen_backbone),
            declared=declared[0],
            declared_digest=declared[1],
            in_domain=in_domain,
            preprocess=self.preprocess,
            weights_key=(self.checkpoint_network and self.checkpoint_network.key)
            or (backbone.weights_key if backbone else ""),
            precision=self.precision,
            reads_class_names=self.traits.reads_class_names,
            **centring,
        )
