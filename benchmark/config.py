"""The record of a model, and that of a set of episodes.

Together they are a job, a stored result's header and its key, and all that runs it again. The model's is also the
header of a checkpoint and of a classifier. Every choice is spelled out, so a record outlives a change of default.
A field that is not compared is no part of the key.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from fsbench.core.cache import digest
from fsbench.datasets.dataset import PYTHON_OBJECT, DatasetSource, Location
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.datasets.samplers.all_way import AllWaySampler, AllWayValidation
from fsbench.datasets.samplers.fixed import AnyWaySampler, DirichletSampler

MOST_EPISODES = 1_000_000
PROTOCOLS = STANDARD, AZS_1, AZS_2 = "standard", "azs-1", "azs-2"
OWN_TRAIN_CLASSES, SUPPORT = "own train classes", "support"
IMPORTED = "imported"  # as a method's version
TUNED_BACKBONE = "--backbone"  # among a grid's keys, where no setting can have that name


@dataclass(frozen=True, kw_only=True)
class ModelSources:
    """Where a model's parts were found. Paths are as they were typed."""

    method: Location = None
    backbone: Location = None
    checkpoint: Location = None
    train_on: tuple[DatasetSource, ...] = ()
    backbone_trained_on: tuple[DatasetSource, ...] = ()
    checkpoint_trained_on: tuple[DatasetSource, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelChoices:
    """What a user chooses. `plan.open_model` gives whatever is empty its default."""

    preset: str
    settings: dict[str, Any]
    image_size: int
    preprocess: str
    weights_key: str  # which of a file's networks it is, if there are several
    precision: str
    # Empty for the publishers' own. The backbone's hash has them.
    pixel_mean: tuple[float, ...] = field(default=(), compare=False)
    pixel_std: tuple[float, ...] = field(default=(), compare=False)
    named: tuple[str, ...] = field(
        default=(), compare=False
    )  # the settings that the user gave, and image_size if they gave that
    sources: ModelSources = field(default=ModelSources(), compare=False)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelChoices):
    """With every choice made, and what follows from them. Hashes name contents."""

    method: str
    title: str
    method_version: str
    changed: tuple[str, ...] = field(default=(), compare=False)  # the settings that differ from the preset's
    backbone: str
    backbone_digest: str
    backbone_revision: str = field(default="", compare=False)  # its commit on the hub
    checkpoint: str
    checkpoint_digest: str
    train_on: tuple[str, ...]
    train_digest: str
    supervised: bool
    transductive: bool
    frozen_backbone: bool
    reads_class_names: bool
    declared: str  # what the user says that its weights were trained on
    declared_digest: str
    centred_on: str  # where it asks for the training mean: --train-on's names, OWN_TRAIN_CLASSES or SUPPORT
    centre_digest: str
    grid: str = ""  # as JSON: the values that `tune` chose its settings from
    tuned_on: str = ""  # the dataset whose val classes chose
    tuning_digest: str = ""
    names_digest: str = ""  # of the tested classes' names in words, if it reads them

    @classmethod
    def imported(
        cls, name: str, transductive: bool, declared: str, declared_digest: str, sources: ModelSources
    ) -> Self:
        """Of another program, of which nothing else is known."""
        blank: dict[str, Any] = {one.name: one.type() for one in fields(cls) if one.type in (str, int, bool)}
        blank |= {"method": name, "title": name, "method_version": IMPORTED, "transductive": transductive}
        blank |= {"declared": declared, "declared_digest": declared_digest}
        return cls(settings={}, train_on=(), sources=sources, **blank)

    @property
    def is_imported(self) -> bool:
        return self.method_version == IMPORTED


@dataclass(frozen=True, kw_only=True)
class EpisodeSources:
    """What draws the episodes. It has all the run's protocols and fixed sets, which decide the queries that count."""

    dataset: DatasetSource
    episode_file: Location = None
    sampler: dict[str, int] = field(default_factory=dict)  # its settings
    protocols: tuple[str, ...] = (STANDARD,)
    fixed_from: tuple[DatasetSource, ...] = ()  # AZS-II's, unless a stripped model has its own set
    stripped_set: FixedSetInfo | None = None
    fixed_draws: tuple[tuple[int, int], ...] = ()  # the size and the seed of each fixed set


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig:
    """A set of episodes under a protocol. Ways, shots and queries are None where they vary between episodes."""

    dataset: str
    dataset_digest: str
    variant: str
    split: str
    subset: bool
    sampler: str
    protocol: Annotated[str, Field(pattern=f"^({'|'.join(PROTOCOLS)})$")]
    fixed_from: str
    ways: int | None
    shots: int | None
    queries: int | None
    episodes: Annotated[int, Field(ge=1, le=MOST_EPISODES)]
    episode_seed: int
    fingerprint: str
    limits: tuple[int, ...] = ()  # the most ways, then support images and queries a class; under any-way, then shots
    fixed_seed: int | None = None
    fixed_size: int | None = None
    fixed_digest: str = ""
    unscored_queries: int = 0
    unscored_digest: str = ""
    resized: int | None = None  # the images' median longer side, if it is not the official one
    redraws: int = 0  # of the dirichlet sampler's shares, in all the episodes
    sources: EpisodeSources = field(compare=False)

    @property
    def task(self) -> str:
        if self.ways is None:
            return self.sampler if self.sampler == AnyWaySampler.name else "variable"
        return f"{self.ways}w{self.shots}s" + (f"-{self.sampler}" if self.has_unequal_queries else "")

    @property
    def tuned_task(self) -> str:
        """What a test shares with the validation that chose for it. Under all-way, that may have other ways."""
        return f"{self.shots}s" if self.is_all_way else self.task

    @property
    def is_all_way(self) -> bool:
        return self.sampler in (AllWaySampler.name, AllWayValidation.name)

    @property
    def has_unequal_queries(self) -> bool:
        return self.sampler == DirichletSampler.name


@dataclass(frozen=True)
class Rank:
    choices: dict[str, Any]
    accuracy: float
    leakage: str  # the worst of its validation cells'

    @property
    def order(self) -> tuple[bool, float]:
        """As for a table's best, a leaked candidate wins only if all are leaked."""
        return self.leakage == "leaked", -self.accuracy


@dataclass(frozen=True)
class Tuning:
    """How `tune` chose a model's settings."""

    grid: str  # as JSON
    dataset: str  # whose val classes chose
    seeds: tuple[int, ...]
    ranking: tuple[Rank, ...]  # the winner first
    leakage: Literal["clean", "overlap", "unknown", "leaked"]  # of those val classes into the tested ones
    leakage_reason: str

    @property
    def digest(self) -> str:
        return digest([(rank.choices, rank.accuracy) for rank in self.ranking], sorted(self.seeds))

    def mark(self, model: ModelConfig) -> ModelConfig:
        """A tuned model is not the plain one with its settings: that one has seen no validation classes."""
        return replace(model, grid=self.grid, tuned_on=self.dataset, tuning_digest=self.digest)


def cell_key(model: ModelConfig, test: EpisodeConfig) -> str:
    """Equal for results that differ in nothing but the seed."""
    parts = [{one.name: getattr(part, one.name) for one in fields(part) if one.compare} for part in (model, test)]
    names = parts[0].pop("names_digest")
    return digest(*parts, *filter(None, [names]))


def holds_objects(model: ModelConfig, test: EpisodeConfig) -> bool:
    """Whether a stored record stands for Python objects, which it cannot find again."""
    found = model.sources
    datasets = *found.train_on, *found.backbone_trained_on, *found.checkpoint_trained_on, *test.sources.fixed_from
    return PYTHON_OBJECT in (found.method, found.backbone, *(one.location for one in (test.sources.dataset, *datasets)))
