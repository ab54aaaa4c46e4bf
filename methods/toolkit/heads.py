"""Classifiers on fixed features. Each takes support [E,S,D], labels [E,S] and query [E,Q,D] to [E,Q,N]."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.toolkit.settings import ProbeSettings


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """labels [E,S] -> [E,S,N]."""
    return functional.one_hot(labels).to(like.dtype)


def class_means(support: Tensor, labels: Tensor) -> Tensor:
    """-> [E,N,D]."""
    members = one_hot(labels, support).mT
    return members @ support / members.sum(dim=-1, keepdim=True)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """[E,A,D] and [E,B,D] -> [E,A,B]."""
    # Written so that nothing as large as `rows` is made.
    return rows.norm(dim=-1, keepdim=True).square() - 2 * (rows @ columns.mT) + columns.square().sum(-1)[:, None]


def nearest_centroid(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    return -squared_distances(query, class_means(support, labels))


def nearest_unit_centroid(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    return nearest_centroid(functional.normalize(support, dim=-1), labels, functional.normalize(query, dim=-1))


def linear_probe(support: Tensor, labels: Tensor, query: Tensor, settings: ProbeSettings) -> Tensor:
    """A linear layer for each episode, trained from zero by full-batch SGD on the mean cross-entropy.

    Weights and bias stay a combination of the support vectors, so SGD runs on its [S,N] coefficients
    and the result is the same as on the [D,N] weights.
    """
    targets = one_hot(labels, support)
    gram = support @ support.mT + 1  # the 1 is the bias's constant input
    coefficients, velocity = torch.zeros_like(targets), torch.zeros_like(targets)
    for _ in range(settings.probe_steps):
        errors = ((gram @ coefficients).softmax(dim=-1) - targets) / support.shape[1]
        velocity = settings.probe_momentum * velocity + errors + settings.probe_weight_decay * coefficients
        coefficients = coefficients - settings.probe_rate * velocity
    return (query @ support.mT + 1) @ coefficients


def cosine_knn(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Votes of the k most similar support images, k being the fewest shots. Their similarity breaks ties."""
    classes = one_hot(labels, support)
    k = int(classes.sum(dim=1).min())
    similarity = functional.normalize(query, dim=-1) @ functional.normalize(support, dim=-1).mT
    nearest = similarity.topk(k, dim=-1)
    votes = torch.zeros_like(similarity).scatter(-1, nearest.indices, 1 + nearest.values / (4 * k))
    return votes @ classes
