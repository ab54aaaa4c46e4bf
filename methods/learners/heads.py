"""Classifiers on fixed features. Each takes support [E,S,D], labels [E,S] and query [E,Q,D] to [E,Q,N]."""

import torch
from torch import Tensor
from torch.nn import functional

_VALUES_IN_CACHE = 2**19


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


def linear_probe(
    support: Tensor, labels: Tensor, query: Tensor, steps: int, rate: float, momentum: float, weight_decay: float
) -> Tensor:
    """A linear layer for each episode, trained from zero by full-batch SGD on the mean cross-entropy.

    Weights and bias stay a combination of the support vectors, so SGD runs on its [S,N] coefficients
    and the result is the same as on the [D,N] weights.
    """
    targets = one_hot(labels, support)
    gram = support @ support.mT + 1  # the 1 is the bias's constant input
    coefficients, velocity = torch.zeros_like(targets), torch.zeros_like(targets)
    for _ in range(steps):
        errors = ((gram @ coefficients).softmax(dim=-1) - targets) / support.shape[1]
        velocity = momentum * velocity + errors + weight_decay * coefficients
        coefficients = coefficients - rate * velocity
    return (query @ support.mT + 1) @ coefficients


def tuned_cosine_head(
    support: Tensor, labels: Tensor, query: Tensor, steps: int, rate: float, temperature: float
) -> Tensor:
    """Cosines to a vector for each class, which starts at its mean and is tuned by Adam on the support.

    Adam treats each number apart, so one optimiser serves many episodes. The gradient is written out, since
    autograd would take longer than the arithmetic.
    """
    heads = class_means(support, labels)
    units, targets = functional.normalize(support, dim=-1), one_hot(labels, support).mT
    count = max(1, _VALUES_IN_CACHE // support[0].numel()) if support.is_cpu else len(support)
    for head, unit, target in zip(heads.split(count), units.split(count), targets.split(count), strict=True):
        optimiser = torch.optim.Adam([head], rate, fused=True)
        for _ in range(steps):
            lengths = head.norm(dim=-1, keepdim=True).clamp_(min=1e-12)
            cosines = head @ unit.mT / lengths  # [E,N,S]
            errors = ((temperature * cosines).softmax(dim=1) - target) * (temperature / unit.shape[1] / lengths)
            along_head = (errors * cosines).sum(dim=-1, keepdim=True) / lengths
            head.grad = (errors @ unit).addcmul_(head, along_head, value=-1)
            optimiser.step()
    return functional.normalize(query, dim=-1) @ functional.normalize(heads, dim=-1).mT


def cosine_knn(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Votes of the k most similar support images, k being the fewest shots. Their similarity breaks ties."""
    classes = one_hot(labels, support)
    k = int(classes.sum(dim=1).min())
    similarity = functional.normalize(query, dim=-1) @ functional.normalize(support, dim=-1).mT
    nearest = similarity.topk(k, dim=-1)
    votes = torch.zeros_like(similarity).scatter(-1, nearest.indices, 1 + nearest.values / (4 * k))
    return votes @ classes


def matching_attention(support: Tensor, labels: Tensor, query: Tensor, unit_query: bool) -> Tensor:
    """The log of each class's share of a softmax over the similarities to the support images."""
    query = functional.normalize(query, dim=-1) if unit_query else query
    attention = (query @ functional.normalize(support, dim=-1).mT).log_softmax(dim=-1)
    return (attention[..., None] + one_hot(labels, support).log()[:, None]).logsumexp(dim=2)
