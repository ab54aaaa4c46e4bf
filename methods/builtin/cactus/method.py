"""Embed the training images, partition them many times, and train on the clusters."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.core.log import progress
from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext, TaskMaker
from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.cactus import spec
from fsbench.methods.builtin.contrastive.first_stage import learn_features
from fsbench.methods.builtin.maml.method import MAML
from fsbench.methods.builtin.protonet.method import ProtoNet
from fsbench.methods.toolkit.encoders import DividedEncoder
from fsbench.methods.toolkit.features import backbone_features, shared_tensor
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.task_settings import SPARE_IMAGES_FACTOR
from fsbench.methods.toolkit.tasks.clustered import clustered_tasks, partition
from fsbench.methods.toolkit.tasks.combining import MadeAhead

_EMBEDDING_WIDTH = 256


@implements(spec.CACTUS_MAML)
class CactusMAML(MAML):
    def task_maker(self, data: Images, context: FitContext) -> TaskMaker:
        return _cluster_tasks(self, data, context)


@implements(spec.CACTUS_PROTONET)
class CactusProtoNet(ProtoNet):
    def fit(self, data: Any, context: FitContext) -> None:
        self.fit_on(_cluster_tasks(self, data, context), context)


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
