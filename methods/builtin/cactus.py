"""CACTUs (Hsu et al., 2019): embed the training images, partition them many times, and train on the clusters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.images import Images
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext, TaskMaker
from fsbench.methods.api.method import Method
from fsbench.methods.api.settings import Fraction, MethodSettings, Traits
from fsbench.methods.builtin.contrastive import learn_features
from fsbench.methods.builtin.from_scratch import DividedEncoder
from fsbench.methods.builtin.maml import MAML, MAMLSettings
from fsbench.methods.builtin.supervised import ProtoNet, ProtoNetSettings
from fsbench.methods.toolkit.features import backbone_features, shared_tensor
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.settings import (
    SPARE_IMAGES_FACTOR,
    Architecture,
    BatchSize,
    Each,
    check_image_size,
    scaled_down,
)
from fsbench.methods.toolkit.tasks.combining import MadeAhead
from fsbench.methods.toolkit.tasks.drawn import clustered_tasks, partition

_CITATION = "Hsu et al., Unsupervised Learning via Meta-Learning (2019), https://arxiv.org/abs/1810.02334"
_DEPARTURES = (
    "The clustered embedding is learned here by SimCLR, or is a frozen --backbone's (embedding=backbone). "
    "The paper uses ACAI on Omniglot and DeepCluster on miniImageNet, so scores are not comparable with its own.",
    "A small dataset gets fewer clusters, so that they average three times the images that a task's class needs.",
)
_EMBEDDING_WIDTH = 256


def _cluster_tasks(method: Method, data: Images, context: FitContext) -> TaskMaker:
    """The embedding and each partition are kept in the run's folder, so a resumed run starts after them."""
    settings = method.settings
    # Unlabelled images are in hash order, so the first ones are a fair sample.
    data = data.select(range(min(settings.clustered_images or len(data), len(data))))
    pixels = PixelSource.for_training(data, method.image_size, method.device)
    embeddings = shared_tensor(context.folder / "embedding", partial(_embed, method, pixels, context)).numpy()
    clusters = min(settings.clusters, len(data) // (SPARE_IMAGES_FACTOR * settings.images_per_class))
    over_share = min(clusters, math.floor(settings.usable_share * clusters) + 1)

    def make(number: int) -> Tensor:
        labels = partition(
            embeddings,
            number,
            clusters=clusters,
            min_size=settings.images_per_class,
            min_usable=max(over_share, settings.ways_in_training(method.ways)),
            seed=context.seed,
            minibatch=settings.minibatch_kmeans,
        )
        return torch.from_numpy(labels)

    partitions = [
        shared_tensor(context.folder / f"partition-{number}", partial(make, number)).numpy()
        for number in progress(range(settings.partitions), "Clustering", "partitions")
    ]
    return MadeAhead(clustered_tasks(partitions, settings.images_per_class, pixels.read_share), method.device)


def _embed(method: Method, pixels: PixelSource, context: FitContext) -> Tensor:
    """Unit vectors [len,D], with D at most 256."""
    settings = method.settings
    if settings.embedding == "backbone":
        features = backbone_features(method.backbone, pixels.images)
    else:
        encoder = DividedEncoder(settings.embedding_network, method.image_size)
        features = learn_features(
            encoder, pixels, settings.embedding_views, settings.embedding_steps, settings.embedding_batch_size, context
        )
    if features.shape[1] > _EMBEDDING_WIDTH:
        features = whiten(features, _EMBEDDING_WIDTH)
    return functional.normalize(features, dim=1)


def whiten(features: Tensor, width: int) -> Tensor:
    """[len,D] -> the first `width` principal components, each with unit variance."""
    variances, axes = torch.linalg.eigh(features.T.cov().double())
    variances, axes = variances[-width:], axes[:, -width:]
    scaled_axes = axes / variances.clamp(min=1e-6 * variances[-1]).sqrt()
    return (features - features.mean(dim=0)) @ scaled_axes.to(features.dtype)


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


class CactusMAML(MAML):
    """MAML on tasks whose classes are k-means clusters of an unsupervised embedding."""

    title = "CACTUs-MAML"
    citation = _CITATION
    Settings = CactusMAMLSettings
    departures = _DEPARTURES
    supervised = False

    def task_maker(self, data: Images, context: FitContext) -> TaskMaker:
        return _cluster_tasks(self, data, context)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 400, 1000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        tasks_per_step=Each(2, 4, 4),
        train_queries=2,
        inner_steps=1,
        test_steps=Each(2, 5, 5),
        embedding_network="conv4",
        embedding_steps=Each(4, 120, 400),
        embedding_batch_size=Each(32, 128, 128),
        clustered_images=Each(0, 20_000, 40_000),
        partitions=Each(2, 4, 10),
        clusters=Each(20, 500, 500),
        usable_share=Each(0.5, 0.75, 0.75),
        minibatch_kmeans=True,
    )
    character_presets = scaled_down(
        image_size=28,
        tasks_per_step=Each(2, 8, 8),
        clip_value=0.0,
        network="conv4-strided",
        ink=True,
        inner_rate=0.1,
        embedding_network="conv4-grey-ceil",
        embedding_views="characters",
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 30_000,
            "train_ways": 20,
            "clip_value": 0.0,
            "network": "conv4-strided",
            "head_init": "normal",
            "ink": True,
            "embedding_network": "conv4-grey-ceil",
            "embedding_views": "characters",
            "partitions": 100,
        }
    }


@dataclass(frozen=True)
class CactusProtoNetSettings(ClusterSettings, ProtoNetSettings):
    final_rate: Fraction = 1.0
    train_ways: Annotated[int, Field(ge=2)] = 5
    usable_share: Fraction = 0.8


class CactusProtoNet(ProtoNet):
    """A prototypical network on tasks whose classes are k-means clusters of an unsupervised embedding."""

    title = "CACTUs-ProtoNet"
    citation = _CITATION
    Settings = CactusProtoNetSettings
    departures = _DEPARTURES
    supervised = False

    def fit(self, data: Any, context: FitContext) -> None:
        self.fit_on(_cluster_tasks(self, data, context), context)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 400, 1000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        train_ways=Each(5, 10, 10),
        train_queries=3,
        embedding_network="conv4",
        embedding_steps=Each(4, 120, 400),
        embedding_batch_size=Each(32, 128, 128),
        clustered_images=Each(0, 20_000, 40_000),
        partitions=Each(2, 4, 10),
        clusters=Each(20, 500, 500),
        usable_share=Each(0.5, 0.8, 0.8),
        minibatch_kmeans=True,
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey",
        train_ways=Each(5, 20, 20),
        train_queries=2,
        embedding_network="conv4-grey-ceil",
        embedding_views="characters",
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 30_000,
            "network": "conv4-grey",
            "train_ways": 20,
            "embedding_network": "conv4-grey-ceil",
            "embedding_views": "characters",
            "partitions": 100,
        }
    }
