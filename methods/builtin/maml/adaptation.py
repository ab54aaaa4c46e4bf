"""MAML's inner loop, batched over tasks with torch.func."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.maml.spec import MAMLSettings
from fsbench.methods.toolkit.parallel import divided

Weights = dict[str, Tensor]


def task_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy summed over classes and averaged over their examples, as the published rates assume."""
    return logits.shape[-1] * functional.cross_entropy(logits, labels)


@dataclass(frozen=True)
class Adaptation:
    """Gradient steps on a task's support, then logits for its queries. Only the first `ways` logits count."""

    network: nn.Module
    settings: MAMLSettings
    ways: int
    steps: int

    def __call__(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Images [E,S,C,H,W], labels [E,S] and images [E,Q,C,H,W] -> logits [E,Q,ways]."""
        return vmap(self._one_task)(support, labels, query)

    def meta_loss(self, batch: TaskBatch) -> Tensor:
        logits = divided(self, batch.support, batch.support_labels, batch.query)
        return task_loss(logits.flatten(0, 1), batch.query_labels.flatten())

    def _one_task(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        def support_loss(weights: Weights) -> Tensor:
            return task_loss(self._logits(weights, support), labels)

        weights: Weights = {
            name: value
            for name, value in self.network.named_parameters()
            if self.settings.adapt_norms or not name.startswith("norms.")
        }
        for _ in range(self.steps):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.settings.first_order):
                gradients = grad(support_loss)(weights)
            weights = {
                name: value.sub(gradients[name], alpha=self.settings.inner_rate) for name, value in weights.items()
            }
        if self.settings.norm == "query-batch":
            return self._logits(weights, query)
        return self._logits(weights, torch.cat([support, query]), len(support))[len(support) :]

    def _logits(self, weights: Weights, images: Tensor, reference: int | None = None) -> Tensor:
        return functional_call(self.network, weights, (images, reference))[:, : self.ways]
