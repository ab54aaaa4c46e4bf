"""PT-MAP's power transform and its optimal transport."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.transductive import spec
from fsbench.methods.toolkit.heads import class_means, nearest_centroid, one_hot, signed_power

_SINKHORN_ROUNDS, _ROUNDS_BETWEEN_CHECKS, _TOLERANCE = 1000, 10, 1e-6


@implements(spec.PT_MAP)
class PTMAP(Method):
    settings: spec.PTMAPSettings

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
