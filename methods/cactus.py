"""CACTUs: clustered tasks with the MAML learner, or with the ProtoNet learner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import Architecture, check_image_size
from fsbench.methods.families.self_supervised import BatchSize
from fsbench.methods.families.trainable import Fraction, NetworkMethod, merge_presets, require_enough
from fsbench.methods.maml import CHARACTER_MAML, CPU_MAML, SMOKE_MAML, MAMLMethod, MAMLSettings
from fsbench.methods.protonet import PROTOTYPE_PRESETS, ProtoNetSettings, PrototypeMethod

if TYPE_CHECKING:
    from fsbench.datasets.images import Images

CITATION = "Hsu et al., Unsupervised Learning via Meta-Learning (2019)"
DEPARTURES = (
    "The clustered embedding is learned here by SimCLR, or is a frozen --backbone's (embedding=backbone). "
    "The paper uses ACAI on Omniglot and DeepCluster on miniImageNet, so scores are not comparable with its own.",
    "A small dataset gets fewer clusters, so that they average three times the images that a task's class needs.",
)
SPARE_IMAGES_FACTOR = 3


@dataclass(frozen=True)
class ClusterSettings:
    embedding: Literal["simclr", "backbone"] = "simclr"
    embedding_network: Architecture = "conv5"
    embedding_steps: NonNegativeInt = 60_000
    embedding_batch_size: BatchSize = 256
    embedding_views: Literal["photos", "characters"] = "photos"  # SimCLR's scaled-down augmentations for these
    clustered_images: NonNegativeInt = 0  # use only this many of the training images; 0 for all
    partitions: PositiveInt = 50
    clusters: PositiveInt = 500
    usable_share: Fraction = 0.75  # cluster again until more than this share of the clusters can fill a task
    minibatch_kmeans: bool = False


def clustered_sample(settings: Any, data: Images) -> Images:
    """Unlabelled images are in hash order, so the first ones are a fair sample."""
    return data.select(range(min(settings.clustered_images or len(data), len(data))))


def cluster_count(settings: Any, images: int) -> int:
    return int(min(settings.clusters, images // (SPARE_IMAGES_FACTOR * settings.images_per_class)))


_CLUSTER_PRESETS: dict[str, dict[str, Any]] = {
    "characters": {"embedding_network": "conv4-grey-ceil", "embedding_views": "characters", "partitions": 100},
    "cpu": {"embedding_batch_size": 128, "minibatch_kmeans": True},
    "photos/cpu": {"embedding_network": "conv4"},
    "smoke": {"embedding_steps": 4, "embedding_batch_size": 32, "partitions": 2, "clusters": 20, "usable_share": 0.5},
    "quick": {"embedding_steps": 120, "partitions": 4, "clustered_images": 20_000},
    "small": {"embedding_steps": 400, "partitions": 10, "clustered_images": 40_000},
}


class ClusteredMethod(NetworkMethod):
    citation = CITATION
    departures = DEPARTURES
    _mixes_precision = True  # in learning the embedding

    @classmethod
    def _needs_backbone(cls, settings: Any) -> bool:
        return bool(settings.embedding == "backbone")

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.embedding == "simclr":
            check_image_size(settings.embedding_network, image_size)
        if settings.clusters < settings.ways_in_training(ways):
            raise InputError(f"Its training tasks need clusters={settings.ways_in_training(ways)} or more.")

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        needed = settings.ways_in_training(ways) * SPARE_IMAGES_FACTOR * settings.images_per_class
        require_enough(images, needed, "images", "clusters that fill a task (see train_ways and train_queries)")


@dataclass(frozen=True)
class CactusMAMLSettings(ClusterSettings, MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_queries: PositiveInt = 5
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50


class CactusMAML(ClusteredMethod, MAMLMethod):
    """MAML on tasks whose classes are k-means clusters of an unsupervised embedding."""

    title = "CACTUs-MAML"
    Settings = CactusMAMLSettings
    presets = merge_presets(
        _CLUSTER_PRESETS,
        {
            "characters": CHARACTER_MAML | {"steps": 30_000, "train_ways": 20, "head_init": "normal"},
            "cpu": CPU_MAML | {"tasks_per_step": 4, "train_queries": 2, "inner_steps": 1, "test_steps": 5},
            "photos/cpu": {"image_size": 32},
            "characters/cpu": {"train_ways": 0, "head_init": "xavier", "tasks_per_step": 8, "inner_rate": 0.1},
            "smoke": SMOKE_MAML,
            "quick": {"steps": 400},
            "small": {"steps": 1000},
        },
    )

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.clustering import cluster_tasks

        data = clustered_sample(self.settings, data)
        self._fit_on(cluster_tasks(self, data, self._inputs(data), context), context)


@dataclass(frozen=True)
class CactusProtoNetSettings(ClusterSettings, ProtoNetSettings):
    usable_share: Fraction = 0.8


class CactusProtoNet(ClusteredMethod, PrototypeMethod):
    """A prototypical network on tasks whose classes are k-means clusters of an unsupervised embedding."""

    title = "CACTUs-ProtoNet"
    Settings = CactusProtoNetSettings
    presets = merge_presets(
        PROTOTYPE_PRESETS,
        _CLUSTER_PRESETS,
        {
            "characters": {"train_ways": 20},
            "characters/cpu": {"train_ways": 20},
            "quick": {"steps": 400},
            "small": {"steps": 1000},
        },
    )

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.clustering import cluster_tasks
        from fsbench.methods.learners.prototypes import fit_prototypes

        fit_prototypes(self.encoder, cluster_tasks(self, data, self._pixels(data), context), self.settings, context)
