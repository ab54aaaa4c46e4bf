"""A learner here is a module from a batch of images [B,3,H,W] to its loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.spec import implements
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.contrastive import spec
from fsbench.methods.toolkit.encoders import EncoderMethod, fit_on_batches, mlp_head
from fsbench.methods.toolkit.heads import cosine_knn, linear_probe
from fsbench.methods.toolkit.momentum import pushed
from fsbench.methods.toolkit.sinkhorn import sinkhorn
from fsbench.methods.toolkit.views import strong_view


def nt_xent(projections: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss on unit vectors [2B,P], where rows i and i+B are views of one image."""
    count = len(projections)
    itself = torch.eye(count, dtype=torch.bool, device=projections.device)
    logits = (projections @ projections.T / temperature).masked_fill(itself, -torch.inf)
    return functional.cross_entropy(logits, torch.arange(count, device=logits.device).roll(count // 2))


class _TwoViews(nn.Module):
    def __init__(self, encoder: Encoder, settings: Any) -> None:
        super().__init__()
        self.encoder, self.settings = encoder, settings
        self.projector = mlp_head(encoder.width, settings.head_width, settings.projection_width)

    def project_views(self, images: Tensor) -> Tensor:
        """-> unit vectors [2B,P]."""
        views = strong_view(images.repeat(2, 1, 1, 1), self.settings)
        return functional.normalize(self.projector(self.encoder(views)), dim=1)


class SimCLRLearner(_TwoViews):
    settings: spec.SimCLRSettings

    def forward(self, images: Tensor, step: int) -> Tensor:
        return nt_xent(self.project_views(images), self.settings.temperature)


class SwAVLearner(_TwoViews):
    """Each view predicts the other's balanced assignment to learned prototypes."""

    settings: spec.SwAVSettings
    queue: Tensor  # [L,2,P]: past projections of both views, which make a small batch easier to balance

    def __init__(self, encoder: Encoder, settings: spec.SwAVSettings) -> None:
        super().__init__(encoder, settings)
        self.prototypes = nn.Linear(settings.projection_width, settings.prototypes, bias=False)
        self.register_buffer("queue", torch.zeros(settings.queue_size, 2, settings.projection_width))

    def forward(self, images: Tensor, step: int) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            self.prototypes.weight.copy_(functional.normalize(self.prototypes.weight, dim=1))
        prototypes = (
            self.prototypes.weight.detach() if step < settings.frozen_prototype_steps else self.prototypes.weight
        )
        views = self.project_views(images).unflatten(0, (2, -1))  # [2,B,P]

        with torch.no_grad():
            queued = self.queue[: max(0, step - settings.queue_start) * len(images)].transpose(0, 1)
            scores = torch.cat([views, queued], dim=1) @ prototypes.T
            codes = sinkhorn(scores, settings.sinkhorn_epsilon, settings.sinkhorn_rounds)[:, : len(images)]
            self.queue = pushed(self.queue, views.transpose(0, 1))
        logits = views @ prototypes.T / settings.temperature
        return functional.cross_entropy(logits.flatten(0, 1), codes.flip(0).flatten(0, 1))


class _Probed(EncoderMethod):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        if self.settings.classifier == "knn":
            return cosine_knn(support, labels, query)
        return linear_probe(support, labels, query, self.settings)


@implements(spec.SIMCLR)
class SimCLR(_Probed):
    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(SimCLRLearner(self.encoder, self.settings), self.pixels(data), self.settings, context)


@implements(spec.SWAV)
class SwAV(_Probed):
    authors_crop = True

    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(SwAVLearner(self.encoder, self.settings), self.pixels(data), self.settings, context)
