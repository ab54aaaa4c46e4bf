"""Logistic regression, for many episodes at once."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.heads import spec
from fsbench.methods.toolkit.heads import in_cpu_sized_pieces, one_hot

_MOST_STEPS = 5000
_TOLERANCE = 1e-6  # it stops once no entry of a step is larger


@implements(spec.LOGISTIC)
class Logistic(Method):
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
