"""A masked student follows a teacher, on batches that DyCE has enlarged."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.spec import implements
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.beclr import spec
from fsbench.methods.builtin.beclr.dyce import ClusteredMemory
from fsbench.methods.builtin.beclr.opta import logistic_scores, standardise, transport
from fsbench.methods.builtin.beclr.rand_augment import timm_rand_augment
from fsbench.methods.toolkit.encoders import EncoderMethod, fit_on_batches, mlp_head
from fsbench.methods.toolkit.heads import class_means
from fsbench.methods.toolkit.image_ops import blur, on_some
from fsbench.methods.toolkit.momentum import follow, frozen_copy
from fsbench.methods.toolkit.policies import rand_augment, with_chance
from fsbench.methods.toolkit.views import mask_patches, strong_view

_ONE_SHOT_PASSES = 5
_PATCHES_A_SIDE = 14  # 16 pixels at 224


def beclr_loss(predictions: Tensor, targets: Tensor, projections: Tensor, weight: float, temperature: float) -> Tensor:
    """Unit vectors [2L,P], in which rows i and i+L are counterparts from the two views."""
    half = len(predictions) // 2
    alignment = (predictions * targets.roll(half, dims=0)).sum(dim=1).mean()
    matching = torch.eye(half, dtype=torch.bool, device=projections.device).repeat(2, 2)
    similarities = (projections @ projections.T / temperature).masked_fill(matching, -torch.inf)
    crowding = similarities.flatten().logsumexp(dim=0) - math.log(2 * half * (2 * half - 2))
    return weight * crowding - alignment


class BECLRLearner(nn.Module):
    mean_colour: Tensor  # what the encoder's standardisation turns into zero

    def __init__(self, encoder: Encoder, settings: spec.BECLRSettings) -> None:
        super().__init__()
        width = settings.projection_width
        self.settings = settings
        self.student = nn.Sequential(encoder, mlp_head(encoder.width, width, width, width, last_norm=True))
        self.predictor = mlp_head(width, max(1, width // 4), width)
        self.teacher = frozen_copy(self.student)
        self.memories = nn.ModuleList(ClusteredMemory(settings.memory_size, width, settings.clusters) for _ in range(3))
        self.register_buffer("mean_colour", encoder.standardise.mean, persistent=False)

    def forward(self, images: Tensor, step: int) -> Tensor:
        settings = self.settings
        remaining = (1 + math.cos(math.pi * step / settings.steps)) / 2
        follow(self.teacher, self.student, 1 - (1 - settings.teacher_momentum) * remaining)
        views = self._views(images.repeat(2, 1, 1, 1))
        patch = max(1, round(views.shape[-1] / _PATCHES_A_SIDE))
        fill = self.mean_colour if settings.mask_fill == "mean" else 0.0
        projections = self.student(mask_patches(views, patch, settings.mask_share, settings.mask_spread, fill))
        with torch.no_grad():
            targets = self.teacher(views)

        batches = []
        for memory, outputs in zip(self.memories, (self.predictor(projections), targets, projections), strict=True):
            assert isinstance(memory, ClusteredMemory)
            batch = functional.normalize(outputs, dim=1)
            if memory.full and self._reclusters_at(step):
                memory.cluster()
            enhancing = memory.full and step >= settings.enhancement_start * settings.steps
            batches.append(memory.enhance(batch, settings.neighbours) if enhancing else batch)
            memory.remember(batch)
        return beclr_loss(batches[0], batches[1], batches[2], settings.repulsion, settings.temperature)

    def _reclusters_at(self, step: int) -> bool:
        share = self.settings.recluster_every
        return share > 0 and step % max(1, round(share * self.settings.steps)) == 0

    def _views(self, images: Tensor) -> Tensor:
        settings = self.settings
        views = strong_view(images, settings)
        if settings.heavy_views:
            count, kernel = len(views), 2 * (views.shape[-1] // 20) + 1
            views = on_some(
                views, with_chance(count, 0.5), partial(blur, size=kernel), torch.empty(count).uniform_(0.1, 2)
            )
            views = timm_rand_augment(views) if settings.rand_augment == "timm" else rand_augment(views)
            views = on_some(views, with_chance(count, 0.5), lambda group: group.flip(2))
        return views


@implements(spec.BECLR)
class BECLR(EncoderMethod):
    settings: spec.BECLRSettings
    authors_crop = True

    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(BECLRLearner(self.encoder, self.settings), self.pixels(data), self.settings, context)

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        prototypes, query = class_means(standardise(support)[None], labels[None])[0], standardise(query)
        if self.settings.opta and len(support) == len(prototypes):
            prototypes = transport(prototypes, query, _ONE_SHOT_PASSES)
        elif self.settings.opta:
            prototypes = transport(prototypes, query, 1).lerp(prototypes, self.settings.opta_keep)
        return logistic_scores(prototypes, query)
