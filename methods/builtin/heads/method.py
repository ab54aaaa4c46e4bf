"""The controls, and ridge regression."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.heads import spec
from fsbench.methods.toolkit.centred import CentredMethod
from fsbench.methods.toolkit.heads import (
    class_means,
    episodes_per_piece,
    kernel_ridge,
    linear_probe,
    nearest_centroid,
    one_hot,
)


@implements(spec.CENTROID)
class Centroid(Method):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_centroid(support, labels, query)


@implements(spec.SIMPLESHOT)
class SimpleShot(CentredMethod):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        return nearest_centroid(support, labels, query)


@implements(spec.RIDGE)
class Ridge(Method):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = (functional.normalize(part, dim=-1) for part in (support, query))
        return kernel_ridge(support @ support.mT, labels, query @ support.mT, self.settings.penalty)


@implements(spec.LINEAR_PROBE)
class LinearProbe(Method):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return linear_probe(support, labels, query, self.settings)


@implements(spec.FINETUNE)
class Finetune(Method):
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
