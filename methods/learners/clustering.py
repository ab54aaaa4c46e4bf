"""CACTUs's preparation: embed the training images, and partition them many times."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsbench.core.log import progress
from fsbench.datasets.images import Images
from fsbench.methods.base import FitContext, Method
from fsbench.methods.cactus import cluster_count
from fsbench.methods.learners.embedding import learn_features
from fsbench.methods.networks.encoders import build_encoder
from fsbench.methods.runtime.features import embed_images, shared_tensor
from fsbench.methods.runtime.pixels import PixelSource
from fsbench.methods.tasks.clustered import ClusteredTasks, partition
from fsbench.methods.tasks.labelled import Fetch

_EMBEDDING_WIDTH = 256


def cluster_tasks(method: Method, data: Images, fetch: Fetch, context: FitContext) -> ClusteredTasks:
    """The embedding and each partition are kept in the run's folder, so a resumed run starts after them."""
    settings = method.settings
    embeddings = shared_tensor(context.folder / "embedding", partial(_embed, method, data, context)).numpy()
    clusters = cluster_count(settings, len(data))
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
    return ClusteredTasks.from_labels(partitions, settings.images_per_class, fetch)


def _embed(method: Method, data: Images, context: FitContext) -> Tensor:
    """Unit vectors [len,D], with D at most 256."""
    settings, backbone, device = method.settings, method.backbone, context.device
    if backbone:
        extractor = backbone.extractor(device)
        features = embed_images(
            extractor, data, np.arange(len(data)), backbone.image_size, device, backbone.features_key
        )
    else:
        encoder = build_encoder(settings.embedding_network, method.image_size)
        pixels = PixelSource.for_training(data, method.image_size, device)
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
