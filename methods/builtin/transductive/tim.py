"""TIM and Alpha-TIM, by gradient descent."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.transductive import spec
from fsbench.methods.toolkit.heads import class_means, in_cpu_sized_pieces, one_hot, squared_distances


@implements(spec.TIM)
class TIM(Method):
    settings: spec.TIMSettings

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


@implements(spec.ALPHA_TIM)
class AlphaTIM(TIM):
    settings: spec.AlphaTIMSettings

    def alpha(self, shots: float) -> float:
        return self.settings.alpha or (2 if shots < 2 else 5 if shots < 5 else 7)


def _negentropy_slope(shares: Tensor, alpha: float) -> Tensor:
    """The derivative of minus the entropy, but for a constant, which softmax ignores."""
    return (shares + 1e-12).log_() if alpha == 1 else shares.pow(alpha - 1).mul_(alpha / (alpha - 1))
