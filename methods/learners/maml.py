"""The MAML learner, batched over tasks with torch.func."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fsbench.methods.base import FitContext
from fsbench.methods.maml import MAMLSettings
from fsbench.methods.runtime.distributed import divided
from fsbench.methods.runtime.training import adam, train
from fsbench.methods.tasks.batch import TaskBatch, Tasks

Weights = dict[str, Tensor]

_IMAGE_VALUES_PER_PASS = 2**17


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


def fit_maml(network: nn.Module, tasks: Tasks, settings: MAMLSettings, ways: int, context: FitContext) -> None:
    adaptation = Adaptation(network, settings, settings.ways_in_training(ways), settings.inner_steps)

    def loss_at(step: int) -> Tensor:
        return adaptation.meta_loss(tasks.draw(*settings.draw_arguments(ways)).to(context.device))

    clip = partial(nn.utils.clip_grad_value_, clip_value=settings.clip_value) if settings.clip_value else None
    train(network, loss_at, adam(network), settings, context, clip=clip)


@torch.no_grad()
def classify(network: nn.Module, settings: MAMLSettings, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    adaptation = Adaptation(network, settings, int(labels.max()) + 1, settings.test_steps)
    step = max(1, _IMAGE_VALUES_PER_PASS // support[0].numel())
    passes = zip(support.split(step), labels.split(step), query.split(step), strict=True)
    return torch.cat([adaptation(*episodes) for episodes in passes])
