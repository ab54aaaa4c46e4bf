"""Classifiers of a frozen backbone's features, which train nothing and treat each query alone."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.toolkit.heads import (
    as_float64,
    by_rows,
    class_means,
    episodes_per_piece,
    in_cpu_sized_pieces,
    kernel_ridge,
    linear_probe,
    nearest_centroid,
    one_hot,
    squared_distances,
)
from fsbench.methods.toolkit.settings import CentringSettings, ProbeSettings

_MOST_STEPS = 5000
_TOLERANCE = 1e-6  # it stops once no entry of a step is larger


class FrozenHead(Method):
    frozen_backbone = True
    pretrained_on = ()


class CentredHead(FrozenHead):
    """On SimpleShot's centred unit-length features (CL2N)."""

    settings: CentringSettings

    def centred_units(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """New tensors."""
        if self.settings.centre_on == "nothing":
            return functional.normalize(support, dim=-1), functional.normalize(query, dim=-1)
        centre = support.mean(dim=1, keepdim=True) if self.training_mean is None else self.training_mean
        support, query = support - centre, query - centre
        return functional.normalize(support, dim=-1, out=support), functional.normalize(query, dim=-1, out=query)


class Centroid(FrozenHead):
    """The nearest class mean of raw features, by Euclidean distance."""

    title = "Centroid"
    citation = "Mensink et al., Distance-Based Image Classification (2013), https://doi.org/10.1109/TPAMI.2013.83"

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_centroid(support, labels, query)


@dataclass(frozen=True)
class SimpleShotSettings(CentringSettings):
    centre_on: Literal["nothing", "training", "support"] = "nothing"


class SimpleShot(CentredHead):
    """The nearest class mean of unit-length features."""

    title = "SimpleShot"
    citation = "Wang et al., SimpleShot (2019), https://arxiv.org/abs/1911.04623"
    departures = ("The default is the paper's L2N variant. centre_on=training gives CL2N.",)
    Settings = SimpleShotSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        return nearest_centroid(support, labels, query)


@dataclass(frozen=True)
class RidgeSettings:
    penalty: Annotated[float, Field(ge=1e-4)] = 0.3  # less would drown in the features' rounding


class Ridge(FrozenHead):
    """Ridge regression on unit-length features, centred on the support's mean."""

    title = "Ridge"
    citation = (
        "Bertinetto et al., Meta-learning with differentiable closed-form solvers (2019), its R2-D2 head, "
        "https://arxiv.org/abs/1805.08136"
    )
    departures = (
        "R2-D2 trains its encoder through the head, on raw features with a penalised bias and a penalty of 50 for each "
        "support image. On frozen features that swamps the data, so here they have unit length, the bias is free and "
        "the penalty is 0.3.",
    )
    Settings = RidgeSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = (functional.normalize(part, dim=-1) for part in (support, query))
        if support.shape[1] <= support.shape[2]:
            return kernel_ridge(support @ support.mT, labels, query @ support.mT, self.settings.penalty)
        # With more images than features, the same regression is solved in the features.
        centre, sizes = support.mean(dim=1, keepdim=True), torch.stack([row.bincount() for row in labels])[..., None]
        centred = support - centre
        scatter, sums = as_float64(centred.mT @ centred), as_float64(sizes * class_means(centred, labels))
        scatter.diagonal(dim1=1, dim2=2).add_(self.settings.penalty)
        weights = torch.linalg.solve(scatter, sums.mT).to(support.dtype).to(support.device)
        return torch.baddbmm(sizes.mT / support.shape[1] - centre @ weights, query, weights)


class LinearProbe(FrozenHead):
    """A new linear layer for each episode, trained on the support's raw features."""

    title = "Linear probe"
    citation = "The protocol of Vettoruzzo et al. (2025), section 4.6, https://arxiv.org/abs/2405.16124"
    departures = ("The layer starts at zero, so scores depend on no seed and no class numbering.",)
    Settings = ProbeSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return linear_probe(support, labels, query, self.settings)


@dataclass(frozen=True)
class FinetuneSettings:
    tuning_steps: PositiveInt = 200
    tuning_rate: PositiveFloat = 1e-4
    tuning_temperature: PositiveFloat = 1.0  # multiplies the cosines in the loss


class Finetune(FrozenHead):
    """A cosine classifier for each episode, started at the class means and tuned on the support."""

    title = "Fine-tuned head"
    citation = (
        "Chen et al., A Closer Look at Few-shot Classification (2019), its Baseline++ head as easyfsl has it,"
        " https://arxiv.org/abs/1904.04232"
    )
    departures = ("The start at the class means, the optimiser and its settings are easyfsl's, not the paper's.",)
    Settings = FinetuneSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Cosines to a vector for each class, which starts at its mean and is tuned by Adam on the support.

        Adam treats each number apart, so one optimiser serves many episodes. The gradient is written out, since
        autograd would take longer than the arithmetic.
        """
        rate, temperature = self.settings.tuning_rate, self.settings.tuning_temperature
        heads = class_means(support, labels)
        units, targets = functional.normalize(support, dim=-1), one_hot(labels, support).mT
        count = episodes_per_piece(support)
        for head, unit, target in zip(heads.split(count), units.split(count), targets.split(count), strict=True):
            optimiser = torch.optim.Adam([head], rate, fused=True)
            for _ in range(self.settings.tuning_steps):
                lengths = head.norm(dim=-1, keepdim=True).clamp_(min=1e-12)
                cosines = head @ unit.mT / lengths  # [E,N,S]
                errors = ((temperature * cosines).softmax(dim=1) - target) * (temperature / unit.shape[1] / lengths)
                along_head = (errors * cosines).sum(dim=-1, keepdim=True) / lengths
                head.grad = (errors @ unit).addcmul_(head, along_head, value=-1)
                optimiser.step()
        return functional.normalize(query, dim=-1) @ functional.normalize(heads, dim=-1).mT


@dataclass(frozen=True)
class LogisticSettings:
    loss_weight: PositiveFloat = 1.0  # C, which multiplies the summed cross-entropy


class Logistic(FrozenHead):
    """Multinomial logistic regression on unit-length features."""

    title = "Logistic regression"
    citation = (
        "Tian et al., Rethinking Few-Shot Image Classification (2020), its RFS head, https://arxiv.org/abs/2003.11539"
    )
    departures = (
        "The published scores add five augmented copies of each support image, and this adds none.",
        "Accelerated gradient descent finds the same optimum as the authors' L-BFGS.",
    )
    Settings = LogisticSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return in_cpu_sized_pieces(self._logits, support, labels, query)

    def _logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Nesterov's descent, whose momentum restarts when it points uphill (O'Donoghue and Candès, 2015)."""
        support, query = (functional.normalize(part, dim=-1) for part in (support, query))
        # The bias is free, so centring changes no logit. It does remove the direction that would slow descent.
        centre = support.mean(dim=1, keepdim=True)
        inputs, query = (functional.pad(part - centre, (0, 1), value=1) for part in (support, query))  # [E,·,D+1]
        targets, weight = one_hot(labels, support).mT, self.settings.loss_weight
        centred = inputs[..., :-1]
        gram = centred @ centred.mT if centred.shape[1] < centred.shape[2] else centred.mT @ centred
        is_weight = functional.pad(torch.ones_like(centre), (0, 1))
        # Softmax curves by at most a half, which bounds the curvature in the weights and in the bias.
        in_weights, in_bias = 1 + weight / 2 * gram.norm(dim=(1, 2), keepdim=True), weight / 2 * inputs.shape[1]
        rates = is_weight / in_weights + (1 - is_weight) / in_bias

        heads = ahead = inputs.new_zeros(*targets.shape[:2], inputs.shape[2])
        age = torch.zeros_like(in_weights)
        for _ in range(_MOST_STEPS):
            errors = (ahead @ inputs.mT).softmax(dim=1) - targets
            gradient = torch.baddbmm(ahead * is_weight, errors, inputs, alpha=weight)
            step = rates * gradient
            heads, moved = ahead - step, ahead - step - heads
            if step.abs().max() < _TOLERANCE:
                break
            age = (age + 1) * ((gradient * moved).sum(dim=(1, 2), keepdim=True) < 0)
            ahead = heads + age / (age + 3) * moved
        return query @ heads.mT


class Mahalanobis(FrozenHead):
    """The nearest class mean of raw features, under a blend of the class's and the task's covariance."""

    title = "Mahalanobis"
    citation = (
        "Bateni et al., Improved Few-Shot Visual Classification (2020), its Simple CNAPS head, "
        "https://arxiv.org/abs/1912.03432"
    )
    departures = (
        "The backbone is not adapted to the task.",
        "A class of one image has no covariance. The authors' code fills it with its features' variance.",
    )

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Scores relative to a query's best, since float32 would lose the differences between large distances.

        Outside the support's span every class has the same mean and covariance, so only [R,R] with R ≤ S is solved.
        """
        support, query = as_float64(support), as_float64(query)
        labels, centre = labels.to(support.device), support.mean(dim=1, keepdim=True)
        support, query = support - centre, query - centre
        if support.shape[1] < support.shape[2]:
            basis = torch.linalg.qr(support.mT).Q  # [E,D,R]
            support, query = support @ basis, query @ basis
        means, shots = class_means(support, labels), torch.stack([row.bincount() for row in labels])
        of_task, firsts = support.mT @ support / (support.shape[1] - 1), shots.cumsum(dim=1) - shots
        by_class = support.take_along_dim(labels.argsort(stable=True)[..., None], dim=1)
        found = query.new_zeros(*query.shape[:2], shots.shape[1])
        for count in shots.unique().tolist():
            classes = (shots == count).any(dim=0).nonzero()[:, 0]
            places = (firsts[:, classes, None] + torch.arange(count, device=labels.device)).clamp(
                max=labels.shape[1] - 1
            )
            members = by_class.take_along_dim(places.flatten(1)[..., None], dim=1).unflatten(1, (-1, count))
            distances = _blended_distances(members, means[:, classes], of_task, query)
            found[..., classes] += distances.mul_(shots[:, None, classes] == count)
        return found.sub_(found.amin(dim=-1, keepdim=True)).neg_().float().to(self.device)


def _blended_distances(members: Tensor, means: Tensor, of_task: Tensor, query: Tensor) -> Tensor:
    """members [E,N,K,R], means [E,N,R], of_task [E,R,R] and query [E,Q,R] -> squared distances [E,Q,N].

    The covariance is (K·the class's + the task's)/(K + 1) + I. Classes of K images share all but their own term,
    whose rank is below K, so Woodbury's identity gives every inverse from one.
    """
    shots = members.shape[2]

    def whitened(rows: Tensor, matrix: Tensor) -> Tensor:
        root = torch.linalg.cholesky(matrix + torch.eye(matrix.shape[-1], device=matrix.device))
        return torch.linalg.solve_triangular(root.mT, rows, upper=True, left=False)

    parts = (members - means[:, :, None]).flatten(1, 2), means, query
    own, means, query = (whitened(part, of_task / (shots + 1)) for part in parts)
    own = own.unflatten(1, (-1, shots)) * (shots / (shots + 1) / max(shots - 1, 1)) ** 0.5
    own = whitened(own.mT, own @ own.mT).mT.contiguous()  # [E,N,K,R]
    offsets = (own @ means[..., None]).flatten(1)[:, None]

    def distances(rows: Tensor) -> Tensor:
        along = (rows @ own.flatten(1, 2).mT).sub_(offsets).square_().unflatten(2, (-1, shots))
        return squared_distances(rows, means).sub_(along.sum(dim=-1))

    return by_rows(distances, query, offsets.shape[2])
