"""What the examples say of a classifier, when each is held out from the others."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.core.log import progress
from fsbench.storage.classifiers import HeldOut

GROUPS = 20  # in which examples are held out, where one at a time would be too slow
_TEMPERATURES = torch.logspace(-3, 2, 101)  # as multiples of the scores' own spread
Classify = Callable[[Tensor, Tensor, Tensor], Tensor]  # support [S,...], labels [S], query [Q,...] -> [Q,N]


def hold_out(
    classify: Classify, support: Tensor, labels: Tensor, *, one_at_a_time: bool, has_features: bool
) -> HeldOut:
    """`labels` are sorted. Without features, an image's likeness is its best score."""
    sizes = labels.bincount()
    places = torch.arange(len(labels), device=labels.device)
    can_spare = sizes[labels] > 1
    turn = places if one_at_a_time else (places - (sizes.cumsum(0) - sizes)[labels]) % GROUPS
    scores = torch.zeros(len(labels), len(sizes), device=labels.device)
    for number in progress(turn[can_spare].unique().tolist(), "Holding out examples", "turns"):
        held = can_spare & (turn == number)
        scores[held] = classify(support[~held], labels[~held], support[held])
    alike = _likeness_to_others(support, labels) if has_features else scores.amax(dim=1).nan_to_num()
    return HeldOut(
        tuple((scores.argmax(dim=1) == labels)[can_spare].tolist()), tuple(alike[can_spare].tolist()), one_at_a_time
    )


def likeness(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """[Q]: the cosine to the nearest class mean of unit-length features.

    Unlike a softmax, it is low for an image that is far from every class.
    """
    return (_units(query) @ _units(_class_sums(support, labels)).T).amax(dim=1)


def _likeness_to_others(support: Tensor, labels: Tensor) -> Tensor:
    """[S]: each example's, once it is taken out of its own class's mean."""
    units, sums = _units(support), _class_sums(support, labels)
    own = (units * _units(sums[labels] - units)).sum(dim=1, keepdim=True)
    return (units @ _units(sums).T).scatter(1, labels[:, None], own).amax(dim=1)


def _class_sums(support: Tensor, labels: Tensor) -> Tensor:
    return functional.one_hot(labels).float().T @ _units(support)


def _units(features: Tensor) -> Tensor:
    return functional.normalize(features.flatten(1).float(), dim=1)


def fit_temperature(classify: Classify, support: Tensor, labels: Tensor) -> float | None:
    """The softmax temperature that best predicts examples held out from the support; None if none can be spared."""
    members = [torch.nonzero(labels == label)[:, 0] for label in labels.unique()]
    spared = [places for places in members if len(places) > 1]
    rounds = []
    for turn in range(min(GROUPS, max(map(len, spared), default=0))):
        held = torch.zeros_like(labels, dtype=torch.bool)
        held[torch.stack([places[turn] for places in spared if turn < len(places)])] = True
        rounds.append((classify(support[~held], labels[~held], support[held]), labels[held]))
    if not rounds:
        return None
    scores, true = (torch.cat(parts).cpu() for parts in zip(*rounds, strict=True))
    scores = scores.clamp(min=scores[scores.isfinite()].min())
    # Laplace's rule of succession, so that a few right answers do not pass for certainty.
    smoothing = len(members) / (len(members) - 1) / (len(true) + 2)
    candidates = _TEMPERATURES * (scores.std(dim=1).mean().item() or 1)
    losses = [functional.cross_entropy(scores / value, true, label_smoothing=smoothing) for value in candidates]
    return candidates[torch.stack(losses).argmin()].item()
