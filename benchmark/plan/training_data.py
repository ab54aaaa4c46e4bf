"""What a run trains on, and the view of it that each method may have."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.entry import Kind
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers import FixedSampler, MetaDatasetSampler
from fsbench.datasets.scan import require_readable
from fsbench.datasets.split import Split
from fsbench.methods.configuration import Configuration

_VALIDATION_EPISODES = 300
_VALIDATION_QUERIES = 5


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
    def kind(self) -> Kind:
        return "characters" if all(dataset.kind == "characters" for dataset in self.datasets) else "photos"

    @property
    def digest(self) -> str:
        """The validation classes count too, since a method may choose its weights by them."""
        return digest([split.digest for split in (*self.splits, *self._validation_splits())])

    @property
    def lineage(self) -> Lineage:
        return tuple(split.as_source("training") for split in self.splits)

    def view(self, configuration: Configuration) -> tuple[Images | LabelledImages, tuple[str, ...]]:
        """What `fit` receives, and the names of the classes that were too small for a task."""
        method, settings, ways = configuration.method.cls, configuration.settings, configuration.ways
        data = LabelledImages.join([split.data for split in self.splits])
        try:
            if not method.supervised:
                images = Images.pool([part.images for part in data.parts])
                for unlabelled in images.parts if method._draws_by_dataset else [images]:
                    method._check_training_data(settings, ways, len(unlabelled), None)
                return images, ()
            for dataset in self.datasets:
                dataset.require_labels("supervised training")
            usable = data.with_at_least(method._images_per_training_class(settings, ways))
            for labelled in usable.parts if method._draws_by_dataset else [usable]:
                method._check_training_data(settings, ways, len(labelled), len(labelled.sizes))
            if sampler := method._training_sampler(settings):
                for split, part in zip(self.splits, usable.parts, strict=True):
                    sampler.check(part, str(split))
        except InputError as error:
            raise InputError(f"{configuration.method.name} on {', '.join(self.names)}: {error}") from error
        return usable, tuple(sorted(set(data.class_names) - set(usable.class_names)))

    def validation(self, configuration: Configuration) -> list[tuple[Split, Episodes]]:
        """Episodes on the first validation split that can fill them, or on all such splits if they vote."""
        method, settings = configuration.method.cls, configuration.settings
        voting = method._voting_episodes(settings)
        sampler: FixedSampler | MetaDatasetSampler
        if voting:
            sampler, count = voting
            ways, class_size = sampler.MIN_WAYS, sampler.shape.smallest_class
        else:
            sampler, count = (
                FixedSampler(configuration.ways, method.min_shots, _VALIDATION_QUERIES),
                _VALIDATION_EPISODES,
            )
            ways, class_size = sampler.ways, sampler.shots + sampler.queries
        found = []
        for split in self._validation_splits():
            usable = split.data.with_at_least(class_size)
            with suppress(InputError):
                sampler.check(usable, str(split))
                found.append((split, Episodes(usable, sampler, count)))
        if not found:
            raise InputError(
                f"Validation needs {ways} val classes of {class_size} images, and {', '.join(self.names)} has too few. "
                "Train on other data, or without validation (--set validate_every=0 --set keep_best=false)."
            )
        return found if voting else found[:1]

    def require_readable(self, configuration: Configuration) -> None:
        validated = self.validation(configuration) if getattr(configuration.settings, "validate_every", 0) else []
        for split in (*self.splits, *(split for split, _ in validated)):
            require_readable(split.data.images)

    def selection(self, configuration: Configuration) -> Lineage:
        return tuple(split.as_source("checkpoint selection") for split, _ in self.validation(configuration))

    def _validation_splits(self) -> list[Split]:
        return [dataset.split("val") for dataset in self.datasets if "val" in dataset.split_names]
