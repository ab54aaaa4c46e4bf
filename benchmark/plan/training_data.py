"""What a model has seen: its training data, the data that it centres on, and what the user declares."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from fsbench.config import MOST_EPISODES, OWN_TRAIN_CLASSES, SUPPORT, ModelSources
from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, Source
from fsbench.core.names import canonical, some, some_quoted
from fsbench.datasets.catalogue import CATALOGUE, Kind
from fsbench.datasets.dataset import Dataset, DatasetSource
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.scan import require_readable
from fsbench.datasets.split import Split
from fsbench.methods.api.registry import MethodSpec
from fsbench.methods.api.settings import Traits, setting_names
from fsbench.methods.backbones.pretraining import ROLE, declared_lineage

TRAINING_ROLE = "training"
_OPTIONS = {ROLE: "--backbone-trained-on", TRAINING_ROLE: "--checkpoint-trained-on"}
_NOTHING = "nothing"


@dataclass(frozen=True)
class TrainingData:
    datasets: tuple[Dataset, ...]
    splits: tuple[Split, ...]

    @classmethod
    def choose(cls, named: Sequence[Dataset], first_tested: Dataset) -> Self:
        """The train classes of `--train-on`, or else of the first dataset. A named plain folder is used whole."""
        datasets = tuple(named) or (first_tested,)
        splits = []
        for dataset in datasets:
            whole = bool(named) and not dataset.has_own_split and dataset.name not in CATALOGUE
            if not whole and "train" not in dataset.split_names:
                raise InputError(
                    f"{dataset.name} has no train classes to train on. Name other data with --train-on, "
                    "for example --train-on glyphs or --train-on path/to/images"
                    + (", or divide its classes with --class-split 60,20,20." if dataset.name not in CATALOGUE else ".")
                )
            splits.append(dataset.split("test" if whole else "train"))
        return cls(datasets, tuple(splits))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dataset.name for dataset in self.datasets)

    @property
    def unofficial(self) -> tuple[str, ...]:
        """Those whose train split has another number or size of images than the official one."""
        return tuple(split.dataset for split in self.splits if split.subset or split.resized)

    @property
    def kind(self) -> Kind:
        return "characters" if all(dataset.kind == "characters" for dataset in self.datasets) else "photos"

    @property
    def digest(self) -> str:
        """The validation classes count too, since a method may choose its weights by them."""
        return digest([split.digest for split in (*self.splits, *self._validation_splits())])

    @property
    def lineage(self) -> Lineage:
        return tuple(split.as_source(TRAINING_ROLE) for split in self.splits)

    def view(self, spec: MethodSpec, traits: Traits) -> tuple[Images | LabelledImages, tuple[str, ...]]:
        """What `fit` receives, and the names of the classes that were too small for a task."""
        data = LabelledImages.join([split.data for split in self.splits])
        try:
            if traits.makes_views and self.datasets[0].feature_width:
                raise InputError(
                    "Its training tasks are made of images, and these are features. Train on images, with "
                    "--train-on and the features' own --backbone"
                    + (", or add --set tasks=kmeans." if "tasks" in setting_names(spec.declared.Settings) else ".")
                )
            if not spec.declared.supervised:
                images = Images.pool([part.images for part in data.parts])
                for unlabelled in images.parts if traits.draws_by_dataset else [images]:
                    _require(len(unlabelled), traits.least_images, "images", traits)
                return images, ()
            for dataset in self.datasets:
                dataset.require_labels("supervised training")
            usable = data.with_at_least(traits.images_per_class)
            classes = (
                f"classes of {traits.images_per_class} images or more" if traits.images_per_class > 1 else "classes"
            )
            for labelled in usable.parts if traits.draws_by_dataset else [usable]:
                found = f" ({some_quoted(labelled.class_names, 10)})" if len(labelled) else ""
                _require(len(labelled.sizes), traits.least_classes, classes + found, traits)
                _require(len(labelled), traits.least_images, "images", traits)
            if traits.training_sampler:
                for split, part in zip(self.splits, usable.parts, strict=True):
                    traits.training_sampler.check(part, str(split))
        except InputError as error:
            raise InputError(f"{spec.name} on {', '.join(self.names)}: {error}") from error
        return usable, tuple(sorted(set(data.class_names) - set(usable.class_names)))

    def validation(self, traits: Traits) -> list[tuple[Split, Episodes]]:
        """Episodes on the first validation split that can fill them, or on all such splits if they vote."""
        if traits.validation_episodes > MOST_EPISODES:
            raise InputError(f"validation_episodes must be at most {MOST_EPISODES:,}.")
        sampler, shape, found = traits.validation_sampler, traits.validation_sampler.shape, []
        for split in self._validation_splits():
            usable = split.data.with_at_least(shape.smallest_class)
            with suppress(InputError):
                sampler.check(usable, str(split))
                found.append((split, Episodes(usable, sampler, traits.validation_episodes)))
        if not found:
            sizes = "".join(
                f" {_sizes(split.data, shape.smallest_class, split.dataset)}" for split in self._validation_splits()
            )
            raise InputError(
                f"Validation needs {shape.ways or 'several'} val classes of {shape.smallest_class} images, and "
                f"{', '.join(self.names)} has too few.{sizes} Train on other data, or without validation "
                "(--set validate_every=0 --set keep_best=false)."
            )
        return found if traits.datasets_vote else found[:1]

    def require_readable(self, traits: Traits) -> None:
        validated = self.validation(traits) if traits.validates else []
        for split in (*self.splits, *(split for split, _ in validated)):
            require_readable(split.data.images)

    def selection(self, traits: Traits) -> Lineage:
        return tuple(split.as_source("checkpoint selection") for split, _ in self.validation(traits))

    def _validation_splits(self) -> list[Split]:
        return [dataset.split("val") for dataset in self.datasets if "val" in dataset.split_names]


def _sizes(data: LabelledImages, least: int, dataset: str) -> str:
    small = sorted(
        (size, name) for size, name in zip(data.sizes.tolist(), data.class_names, strict=True) if size < least
    )
    if small:
        return f"In {dataset}, {some([f'val class {name!r} has {size} images' for size, name in small])}."
    return f"The val classes of {dataset} are {some_quoted(data.class_names, 10)}."


def _require(have: int, need: int, what: str, traits: Traits) -> None:
    if have < need:
        raise InputError(f"The training data has {have} {what}, but {need} are needed for {traits.needed_for}.")


@dataclass(frozen=True)
class Centring:
    """Whose mean is subtracted: `--train-on`, else the tested dataset's train classes, else the support."""

    named: tuple[Dataset, ...]
    splits: tuple[Split, ...]  # of the `named`, or else of each tested dataset that has train classes

    @classmethod
    def on_their_own(cls, tested: Sequence[Dataset]) -> Self:
        """Train images of the tested classes themselves would be a leak."""
        fit = [dataset for dataset in tested if "train" in dataset.split_names and not dataset.divides_images]
        return cls((), tuple(dataset.split("train") for dataset in fit))

    def splits_for(self, tested: Split | None) -> list[Split]:
        """None stands for images of no dataset."""
        return [split for split in self.splits if self.named or (tested and split.whole is tested.whole)]

    def describe(self, tested: Split | None) -> dict[str, str]:
        """As fields of `ModelConfig`."""
        splits = self.splits_for(tested)
        if not splits:
            return {"centred_on": SUPPORT, "centre_digest": ""}
        names = " + ".join(dataset.name for dataset in self.named)
        return {"centred_on": names or OWN_TRAIN_CLASSES, "centre_digest": digest([split.digest for split in splits])}

    def lineage(self, tested: Split | None) -> Lineage:
        return tuple(split.as_source("centring") for split in self.splits_for(tested))


@dataclass(frozen=True)
class Declarations:
    """They stand in for undeclared data only. What fsbench knows of a model cannot be declared away."""

    by_role: dict[str, Lineage] = field(default_factory=dict)

    @classmethod
    def read(cls, sources: ModelSources, loader: DatasetLoader) -> Self:
        given = {ROLE: sources.backbone_trained_on, TRAINING_ROLE: sources.checkpoint_trained_on}
        return cls({role: _sources(specs, f"declared {role}", loader) for role, specs in given.items() if specs})

    def apply(self, lineage: Lineage) -> Lineage:
        roles = self.roles_in(lineage)
        known = [source for source in lineage if source.vocabulary or source.role not in roles]
        return (*known, *(source for role in roles for source in self.by_role[role]))

    def roles_in(self, lineage: Lineage) -> list[str]:
        """The declared roles that `lineage` has undeclared data for."""
        return [
            role for role in self.by_role if any(source.role == role and not source.vocabulary for source in lineage)
        ]

    def require_use(self, lineages: Sequence[Lineage]) -> None:
        if unused := self.by_role.keys() - {role for lineage in lineages for role in self.roles_in(lineage)}:
            raise InputError(
                f"{_OPTIONS[min(unused)]} has no effect: there are no such weights, or their data is known. "
                "Leave it out."
            )

    def describe(self, lineage: Lineage) -> tuple[str, str]:
        """What is declared for this lineage, in words and as a hash; both empty if nothing is."""
        declared = {role: self.by_role[role] for role in self.roles_in(lineage)}
        words = [
            f"{role} on {' + '.join(source.dataset for source in sources) or _NOTHING}"
            for role, sources in declared.items()
        ]
        contents = [(source.classes, source.packed_images) for sources in declared.values() for source in sources]
        return "; ".join(words), digest(contents) if declared else ""


def declared_sources(named: Sequence[Any], loader: DatasetLoader) -> tuple[DatasetSource, ...]:
    return tuple(DatasetSource(one, one) if _listed(one, "") is not None else loader.open(one).source for one in named)


def _listed(named: Any, role: str) -> Lineage | None:
    """A name with a published class list needs no data."""
    if not isinstance(named, str):
        return None
    listed = declared_lineage([named], role)
    return () if canonical(named) == _NOTHING else listed if listed and listed[0].vocabulary else None


def _sources(declared: Sequence[DatasetSource], role: str, loader: DatasetLoader) -> Lineage:
    """Whatever is not listed is opened, and its images are compared too."""
    sources: list[Source] = []
    for one in declared:
        if (listed := _listed(one.location, role)) is None:
            dataset = loader.open(one)
            listed = (TrainingData.choose([dataset], dataset).splits[0].as_source(role),)
        sources += listed
    return tuple(sources)
