"""Classifiers of frozen features that read all of an episode's queries together. The defaults are their authors'."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.settings import Fraction, MethodSettings, Traits
from fsbench.methods.builtin.heads import CentredHead, FrozenHead
from fsbench.methods.toolkit.heads import (
    as_float64,
    class_means,
    in_cpu_sized_pieces,
    nearest_centroid,
    one_hot,
    signed_power,
    squared_distances,
)
from fsbench.methods.toolkit.settings import CentringSettings

_RECTIFYING_DEPARTURES = (
    "With neither --train-on nor train classes, features are centred on the support's mean, and the result says so.",
    "A class to which no image is assigned keeps its first prototype, and a lone query is not shifted.",
)
_SHARPNESS = 10
_ENERGY_TOLERANCE = 1e-6  # of the energy, relatively; float32 would decide it by rounding
_SINKHORN_ROUNDS, _ROUNDS_BETWEEN_CHECKS, _TOLERANCE = 1000, 10, 1e-6


class BDCSPN(CentredHead):
    """Queries are shifted onto the support, and prototypes move to the images nearest to them."""

    title = "BD-CSPN"
    citation = "Liu et al., Prototype Rectification for Few-Shot Learning (2020), https://arxiv.org/abs/1911.10713"
    departures = (
        "It is the version in LaplacianShot's code, which uses every query and divides by each class's count.",
        *_RECTIFYING_DEPARTURES,
    )
    Settings = CentringSettings
    transductive = assumes_balance = True  # it moves the queries' mean to the support's

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        return -rectified_distances(support, labels, query).mT


def rectified_distances(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Squared distances [E,N,Q] from the new prototypes to the shifted queries. It shifts `query` in place."""
    if query.shape[1] > 1:
        query += _mean(support) - _mean(query)
    prototypes = class_means(support, labels)
    directions = functional.normalize(prototypes, dim=-1)
    sums, counts = torch.zeros_like(prototypes), torch.zeros_like(prototypes[..., :1])
    lengths = query.norm(dim=-1)[:, None].clamp_(min=1e-12)
    for points, length in ((support, 1), (query, lengths)):
        cosines = (directions @ points.mT).div_(length)  # [E,N,points]
        assigned = torch.zeros_like(cosines).scatter_(1, cosines.max(dim=1, keepdim=True).indices, 1)
        sums.baddbmm_(assigned * (_SHARPNESS * cosines).softmax(dim=1), points)
        counts += assigned.sum(dim=-1, keepdim=True)
    prototypes = sums.div_(counts.clamp(min=1)).addcmul_(prototypes, (counts == 0).to(sums.dtype))
    squares = prototypes.norm(dim=-1, keepdim=True).square() + lengths.square()
    return squares.baddbmm_(prototypes, query.mT, alpha=-2)


def _mean(points: Tensor) -> Tensor:
    """[E,1,D], as a product, which is faster than `mean`."""
    return points.new_full((len(points), 1, points.shape[1]), 1 / points.shape[1]) @ points


@dataclass(frozen=True)
class LaplacianShotSettings(CentringSettings):
    laplacian_weight: NonNegativeFloat = 1.0  # λ
    neighbours: PositiveInt = 2  # other queries; the authors' knn=3 counts the query itself
    rounds: NonNegativeInt = 20
    rectify: bool = True  # start from BD-CSPN's prototypes and shifted queries

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), assumes_balance=self.rectify)


class LaplacianShot(CentredHead):
    """A query takes the nearest prototype's class, unless its nearest other queries disagree."""

    title = "LaplacianShot"
    citation = "Ziko et al., Laplacian Regularized Few-Shot Learning (2020), https://arxiv.org/abs/2006.15486"
    departures = (
        "laplacian_weight is untuned. The authors choose it on validation classes, for each number of shots.",
        *_RECTIFYING_DEPARTURES,
    )
    Settings = LaplacianShotSettings
    transductive = True
    settings: LaplacianShotSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        if self.settings.rectify:
            distances = as_float64(rectified_distances(support, labels, query))
        else:
            distances = as_float64(squared_distances(class_means(support, labels), query))
        neighbours = _nearest_others(query, self.settings.neighbours).to(distances.device)
        return self._smoothed(distances, neighbours).mT.float().to(support.device)

    def _smoothed(self, distances: Tensor, neighbours: Tensor) -> Tensor:
        """distances [E,N,Q] and neighbours [k,E,1,Q] -> the logarithms of the assignments [E,N,Q]."""

        def logits_from(shares: Tensor) -> Tensor:
            logits = -distances
            for places in neighbours:
                logits.add_(shares.gather(2, places.expand_as(shares)), alpha=self.settings.laplacian_weight)
            return logits

        found = (-distances).log_softmax(dim=1)
        running, logits = torch.arange(len(found), device=found.device), logits_from(found.exp())
        energy = torch.zeros_like(found[:, 0, 0])
        for number in range(self.settings.rounds):
            found[running] = logs = logits.log_softmax(dim=1)
            shares = logs.exp()
            logits = logits_from(shares)
            before, energy = energy, torch.linalg.vecdot(shares.flatten(1), (logs - logits).flatten(1))
            goes_on = (energy - before).abs() > _ENERGY_TOLERANCE * before.abs()
            if number >= 2 and not goes_on.all():
                kept = goes_on.nonzero()[:, 0]
                if not len(kept):
                    break
                running, logits, energy, distances = (part[kept] for part in (running, logits, energy, distances))
                neighbours = neighbours[:, kept]
        return found


def _nearest_others(query: Tensor, count: int) -> Tensor:
    """-> [k,E,1,Q]. For so few, repeated maxima are faster than topk."""
    nearness = query @ query.mT
    own = nearness.diagonal(dim1=1, dim2=2)
    nearness -= own[:, None] / 2
    own.fill_(-torch.inf)
    nearest = own.new_empty(min(count, query.shape[1] - 1), *own.shape, 1, dtype=torch.int64)
    for places in nearest:
        places.copy_(nearness.max(dim=-1, keepdim=True).indices)
        nearness.scatter_(2, places, -torch.inf)
    return nearest.mT


@dataclass(frozen=True)
class TIMSettings(MethodSettings):
    tuning_steps: NonNegativeInt = 1000
    tuning_rate: PositiveFloat = 1e-4
    sharpness: PositiveFloat = 15.0  # τ
    support_weight: NonNegativeFloat = 0.1  # of the cross-entropy
    marginal_weight: NonNegativeFloat = 1.0  # of the entropy of the queries' mean prediction
    conditional_weight: NonNegativeFloat = 0.1  # of the queries' mean entropy

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, assumes_balance=self.marginal_weight > 0)


class TIM(FrozenHead):
    """Prototypes are tuned to make predictions on the queries confident and balanced."""

    title = "TIM"
    citation = (
        "Boudiaf et al., Transductive Information Maximization for Few-Shot Learning (2020), its TIM-GD, "
        "https://arxiv.org/abs/2008.11297"
    )
    Settings = TIMSettings
    transductive = True
    settings: TIMSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return in_cpu_sized_pieces(self._logits, support, labels, query)

    def alpha(self, shots: float) -> float:
        """The order of the queries' entropies. Shannon's is 1."""
        return 1

    def _logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Adam treats each number apart, so one optimiser serves many episodes.

        The gradient is written out, since autograd would take longer than the arithmetic.
        """
        settings, sizes = self.settings, [support.shape[1], query.shape[1]]
        points, targets = functional.normalize(torch.cat([support, query], dim=1), dim=-1), one_hot(labels, support).mT
        prototypes = class_means(points[:, : sizes[0]], labels)
        columns, alpha = points.mT.contiguous(), self.alpha(sizes[0] / targets.shape[1])
        optimiser = torch.optim.Adam([prototypes], settings.tuning_rate, fused=True)
        for _ in range(settings.tuning_steps):
            lengths = prototypes.norm(dim=-1, keepdim=True).square_()
            logits = torch.baddbmm(lengths, prototypes, columns, beta=-settings.sharpness / 2, alpha=settings.sharpness)
            on_support, shares = logits.softmax(dim=1).split(sizes, dim=2)  # [E,N,S] and [E,N,Q]
            slopes = settings.marginal_weight * _negentropy_slope(shares.mean(dim=2, keepdim=True), alpha)
            slopes = shares * slopes.sub(_negentropy_slope(shares, alpha), alpha=settings.conditional_weight)
            by_logit = [
                (on_support - targets) * (settings.sharpness * settings.support_weight / sizes[0]),
                slopes.addcmul(shares, slopes.sum(dim=1, keepdim=True), value=-1) * (settings.sharpness / sizes[1]),
            ]
            errors = torch.cat(by_logit, dim=2)
            prototypes.grad = (errors @ points).addcmul_(prototypes, errors.sum(dim=2, keepdim=True), value=-1)
            optimiser.step()
        return -settings.sharpness / 2 * squared_distances(points[:, sizes[0] :], prototypes)


@dataclass(frozen=True)
class AlphaTIMSettings(TIMSettings):
    support_weight: NonNegativeFloat = 1.0
    conditional_weight: NonNegativeFloat = 1.0
    alpha: Annotated[float, Field(ge=1)] | None = None  # by default 2 at one shot, 7 from five, and 5 between

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, assumes_balance=self.marginal_weight > 0 and self.alpha == 1)  # which is TIM's entropy


class AlphaTIM(TIM):
    """TIM with Tsallis entropies, which tolerate unbalanced queries."""

    title = "Alpha-TIM"
    citation = (
        "Veilleux et al., Realistic Evaluation of Transductive Few-Shot Learning (2021), "
        "https://arxiv.org/abs/2204.11181"
    )
    departures = ("Where classes have unequal shots, their mean chooses alpha.",)
    Settings = AlphaTIMSettings
    settings: AlphaTIMSettings

    def alpha(self, shots: float) -> float:
        return self.settings.alpha or (2 if shots < 2 else 5 if shots < 5 else 7)


def _negentropy_slope(shares: Tensor, alpha: float) -> Tensor:
    """The derivative of minus the entropy, but for a constant, which softmax ignores."""
    return (shares + 1e-12).log_() if alpha == 1 else shares.pow(alpha - 1).mul_(alpha / (alpha - 1))


@dataclass(frozen=True)
class PTMAPSettings:
    feature_power: Annotated[float, Field(gt=0, le=1)] = 0.5  # β
    sharpness: PositiveFloat = 10.0  # λ
    rounds: NonNegativeInt = 20
    prototype_step: Fraction = 0.2  # α


class PTMAP(FrozenHead):
    """After a power transform, optimal transport shares the queries equally among moving prototypes."""

    title = "PT-MAP"
    citation = (
        "Hu et al., Leveraging the Feature Distribution in Transfer-based Few-Shot Learning (2021), "
        "https://arxiv.org/abs/2006.03806"
    )
    departures = (
        "Negative features, such as a ViT's, would give NaN. They take the power of their size and keep their sign.",
        "Each run of Sinkhorn's iteration starts where the last ended. It has the same limit, and comes nearer to it.",
        "A lone query cannot be centred or shared out, so it takes the nearest prototype.",
    )
    Settings = PTMAPSettings
    transductive = assumes_balance = True
    settings: PTMAPSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        power = self.settings.feature_power
        support, query = (functional.normalize(signed_power(part, power), dim=-1) for part in (support, query))
        if query.shape[1] == 1:
            return self.settings.sharpness * nearest_centroid(support, labels, query)
        support, query = (functional.normalize(part - part.mean(1, keepdim=True), dim=-1) for part in (support, query))
        return self.transported(support, labels, query)

    def transported(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """From transformed features to the logarithm of the last plan [E,Q,N]."""
        members, prototypes = one_hot(labels, support).mT, class_means(support, labels)
        sums, shots = members @ support, members.sum(dim=-1, keepdim=True)
        plan, scales = self._plan(query, prototypes, torch.ones_like(shots))
        for _ in range(self.settings.rounds):
            means = torch.baddbmm(sums, plan, query) / (shots + plan.sum(dim=-1, keepdim=True))
            prototypes = prototypes.lerp(means, self.settings.prototype_step)
            plan, scales = self._plan(query, prototypes, scales)
        return plan.log().mT

    def _plan(self, query: Tensor, prototypes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Sinkhorn's plan [E,N,Q], and the classes' `scales` [E,N,1], from which the next one converges sooner."""
        logits = torch.baddbmm(prototypes.square().sum(dim=-1, keepdim=True), prototypes, query.mT, beta=-1, alpha=2)
        kernel = (self.settings.sharpness * logits).softmax(dim=1).clamp_(min=torch.finfo(query.dtype).tiny ** 0.5)
        share = query.shape[1] / prototypes.shape[1]
        for number in range(_SINKHORN_ROUNDS):
            before, scales = scales, share / ((scales.mT @ kernel).reciprocal_() @ kernel.mT).mT
            if number % _ROUNDS_BETWEEN_CHECKS == 0 and (scales / before - 1).abs().max() <= _TOLERANCE:
                break
        return scales * kernel / (scales.mT @ kernel), scales
