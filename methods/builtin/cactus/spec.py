"""CACTUs's settings and records."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, MethodSettings
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.builtin.maml.spec import CHARACTER_MAML, SMOKE_MAML, MAMLSettings, MAMLSpec
from fsbench.methods.builtin.protonet.spec import PROTOTYPE_PRESETS, ProtoNetSettings
from fsbench.methods.toolkit.settings import CPU_SCHEDULE, Architecture, BatchSize, check_image_size, merge_presets
from fsbench.methods.toolkit.task_settings import SPARE_IMAGES_FACTOR

_CITATION = "Hsu et al., Unsupervised Learning via Meta-Learning (2019), https://arxiv.org/abs/1810.02334"
_DEPARTURES = (
    "The clustered embedding is learned here by SimCLR, or is a frozen --backbone's (embedding=backbone). "
    "The paper uses ACAI on Omniglot and DeepCluster on miniImageNet, so scores are not comparable with its own.",
    "A small dataset gets fewer clusters, so that they average three times the images that a task's class needs.",
)


@dataclass(frozen=True)
class ClusterSettings(MethodSettings):
    """To be combined with a learner's `TaskShape`."""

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

    def fewest_to_cluster(self: Any, ways: int) -> int:
        return int(self.ways_in_training(ways) * SPARE_IMAGES_FACTOR * self.images_per_class)

    def traits(self: Any, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            needs_backbone=self.embedding == "backbone",
            mixes_precision=True,  # in learning the embedding
            least_images=self.fewest_to_cluster(ways),
            needed_for="clusters that fill a task (see train_ways and train_queries)",
        )

    def derived(self, preset: Mapping[str, Any], backbone: Backbone | None) -> Mapping[str, Any]:
        """On a backbone's whitened features, mini-batch k-means leaves many clusters almost empty."""
        return {"minibatch_kmeans": False} if self.embedding == "backbone" else {}

    def check(self: Any, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.embedding == "simclr":
            check_image_size(self.embedding_network, image_size)
        if 0 < self.clustered_images < self.fewest_to_cluster(ways):
            raise InputError(f"Its training tasks need clustered_images={self.fewest_to_cluster(ways)} or more.")
        if self.clusters < self.ways_in_training(ways):
            raise InputError(f"Its training tasks need clusters={self.ways_in_training(ways)} or more.")


@dataclass(frozen=True)
class CactusMAMLSettings(ClusterSettings, MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_queries: PositiveInt = 5
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50


@dataclass(frozen=True)
class CactusProtoNetSettings(ClusterSettings, ProtoNetSettings):
    usable_share: Fraction = 0.8


_CLUSTER_PRESETS: dict[str, dict[str, Any]] = {
    "characters": {"embedding_network": "conv4-grey-ceil", "embedding_views": "characters", "partitions": 100},
    "cpu": {"embedding_batch_size": 128, "minibatch_kmeans": True},
    "photos/cpu": {"embedding_network": "conv4"},
    "smoke": {"embedding_steps": 4, "embedding_batch_size": 32, "partitions": 2, "clusters": 20, "usable_share": 0.5},
    "quick": {"embedding_steps": 120, "partitions": 4, "clustered_images": 20_000},
    "small": {"embedding_steps": 400, "partitions": 10, "clustered_images": 40_000},
}

CACTUS_MAML = MAMLSpec(
    name="cactus-maml",
    title="CACTUs-MAML",
    implementation="fsbench.methods.builtin.cactus.method:CactusMAML",
    summary="MAML on tasks whose classes are k-means clusters of an unsupervised embedding.",
    citation=_CITATION,
    Settings=CactusMAMLSettings,
    presets=merge_presets(
        _CLUSTER_PRESETS,
        {
            "characters": CHARACTER_MAML | {"steps": 30_000, "train_ways": 20, "head_init": "normal"},
            "cpu": CPU_SCHEDULE | {"tasks_per_step": 4, "train_queries": 2, "inner_steps": 1, "test_steps": 5},
            "photos/cpu": {"image_size": 32},
            "characters/cpu": {"train_ways": 0, "head_init": "xavier", "tasks_per_step": 8, "inner_rate": 0.1},
            "smoke": SMOKE_MAML,
            "quick": {"steps": 400},
            "small": {"steps": 1000},
        },
    ),
    departures=_DEPARTURES,
)

CACTUS_PROTONET = MethodSpec(
    name="cactus-protonet",
    title="CACTUs-ProtoNet",
    implementation="fsbench.methods.builtin.cactus.method:CactusProtoNet",
    summary="A prototypical network on tasks whose classes are k-means clusters of an unsupervised embedding.",
    citation=_CITATION,
    Settings=CactusProtoNetSettings,
    presets=merge_presets(
        PROTOTYPE_PRESETS,
        _CLUSTER_PRESETS,
        {
            "characters": {"train_ways": 20},
            "characters/cpu": {"train_ways": 20},
            "quick": {"steps": 400},
            "small": {"steps": 1000},
        },
    ),
    departures=_DEPARTURES,
)
