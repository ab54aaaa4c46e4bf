"""Classifiers on fixed features. Each takes support [E,S,D], labels [E,S] and query [E,Q,D] to [E,Q,N]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.toolkit.settings import ProbeSettings

Head = Callable[[Tensor, Tensor, Tensor], Tensor]

_VALUES_IN_CACHE = 2**19
_VALUES_AT_ONCE = 2**22


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """labels [E,S] -> [E,S,N]."""
    return functional.one_hot(labels).to(like.dtype)


def as_float64(values: Tensor) -> Tensor:
    """In float64. MPS has none, so its values move to the CPU."""
    return (values.cpu() if values.device.type == "mps" else values).double()


def signed_power(features: Tensor, power: float | Tensor) -> Tensor:
    """PT-MAP's transform, which evens out skewed features. Negative ones keep their sign."""
    return (features.abs() + 1e-6).pow(power).copysign(features + 0)  # adding 0 turns -0.0 into 0.0


def class_sums(rows: Tensor, labels: Tensor, ways: int) -> Tensor:
    """Of one episode: rows [S,D] and labels [S] -> [N,D]."""
    return rows.new_zeros(ways, rows.shape[1]).index_add(0, labels, rows)


def by_rows(score: Callable[[Tensor], Tensor], query: Tensor, width: int) -> Tensor:
    """query [...,Q,D] -> scores [...,Q,N], a few queries at a time, since each takes `width` values on the way."""
    step = max(1, _VALUES_AT_ONCE // (width * query.shape[:-2].numel()))
    return torch.cat([*map(score, query.split(step, dim=-2))], dim=-2)


def class_means(support: Tensor, labels: Tensor) -> Tensor:
    """-> [E,N,D]."""
    if len(support) == 1 and labels.shape[1] * (ways := int(labels.max()) + 1) > _VALUES_AT_ONCE:
        return (class_sums(support[0], labels[0], ways) / labels[0].bincount()[:, None])[None]
    members = one_hot(labels, support).mT
    return members @ support / members.sum(dim=-1, keepdim=True)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """[E,A,D] and [E,B,D] -> [E,A,B]."""
    # Written so that nothing as large as `rows`, or as the result, is made on the way.
    products = rows @ (-2 * columns).mT
    return products.add_(rows.norm(dim=-1, keepdim=True).square()).add_(columns.square().sum(-1)[:, None])


def nearest_centroid(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    return squared_distances(query, class_means(support, labels)).neg_()


def nearest_unit_centroid(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    return nearest_centroid(functional.normalize(support, dim=-1), labels, functional.normalize(query, dim=-1))


def episodes_per_piece(*parts: Tensor) -> int:
    """How many episodes of these `parts` [E,...] a CPU's cache holds. Another device takes them all."""
    return max(1, _VALUES_IN_CACHE // sum(part[0].numel() for part in parts)) if parts[0].is_cpu else len(parts[0])


def in_cpu_sized_pieces(head: Head, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """For a head that reads its features many times."""
    return in_pieces(head, episodes_per_piece(support, query), support, labels, query)


def in_pieces(head: Head, count: int, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """`head` on `count` episodes at a time."""
    return torch.cat([*map(head, support.split(count), labels.split(count), query.split(count))])


def kernel_ridge(gram: Tensor, labels: Tensor, across: Tensor, penalty: float | Tensor) -> Tensor:
    """Regression on one-hot labels with a free intercept, from a kernel's `gram` [E,S,S] and `across` [E,Q,S]."""
    exact = as_float64(gram)
    targets, means = as_float64(one_hot(labels, gram)), exact.mean(dim=1, keepdim=True)
    exact, rows = (part - part.mean(dim=-1, keepdim=True) for part in (exact - means, as_float64(across) - means))
    shares, ridge = (
        targets.mean(dim=1, keepdim=True),
        as_float64(penalty * torch.eye(gram.shape[1], device=gram.device)),
    )
    return (rows @ torch.linalg.solve(exact + ridge, targets - shares) + shares).to(gram.dtype).to(gram.device)


def linear_probe(support: Tensor, labels: Tensor, query: Tensor, settings: ProbeSettings) -> Tensor:
    """A linear layer for each episode, trained from zero by full-batch SGD on the mean cross-entropy.

    Weights and bias stay a combination of the support vectors, so SGD runs on its [S,N] coefficients
    and the result is the same as on the [D,N] weights.
    """
    targets, is_large = one_hot(labels, support), support.shape[1] > 2 * support.shape[2]
    # The 1 is the bias's constant input. A large support's [S,S] products are never made.
    gram = None if is_large else support @ support.mT + 1

    def logits(rows: Tensor, products: Tensor | None) -> Tensor:
        if products is None:
            return torch.baddbmm(coefficients.sum(dim=1, keepdim=True), rows, support.mT @ coefficients)
        return products @ coefficients

    coefficients, velocity = torch.zeros_like(targets), torch.zeros_like(targets)
    for _ in range(settings.probe_steps):
        errors = (logits(support, gram).softmax(dim=-1) - targets) / support.shape[1]
        velocity = settings.probe_momentum * velocity + errors + settings.probe_weight_decay * coefficients
        coefficients = coefficients - settings.probe_rate * velocity
    return logits(query, None if is_large else query @ support.mT + 1)


def cosine_knn(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Votes of the k most similar support images, k being the fewest shots. Their similarity breaks ties."""
    classes = one_hot(labels, support)
    k = int(classes.sum(dim=1).min())
    similarity = functional.normalize(query, dim=-1) @ functional.normalize(support, dim=-1).mT
    nearest = similarity.topk(k, dim=-1)
    votes = torch.zeros_like(similarity).scatter(-1, nearest.indices, 1 + nearest.values / (4 * k))
    return votes @ classes
