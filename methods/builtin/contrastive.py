"""SimCLR and SwAV, and SimCLR as the first stage of CACTUs and Meta-GMVAE.

A learner here is a module from a batch of images [B,3,H,W] to its loss.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.images import Images
from fsbench.methods.api import registry
from fsbench.methods.api.context import FitContext
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.from_scratch import EncoderMethod, fit_on_batches, mlp_head, pushed, sinkhorn
from fsbench.methods.toolkit.heads import cosine_knn, linear_probe
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.settings import (
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ContrastiveSettings,
    Each,
    ProbeSettings,
    scaled_down,
)
from fsbench.methods.toolkit.views import strong_view

PROBED_DEPARTURE = (
    "Trained here, it has the PsCo paper's networks and schedule. The CAMeLU paper scores an ImageNet "
    "ResNet-50 instead; pass such weights with --checkpoint."
)
_TEST_SETTINGS = ("classifier", *(field.name for field in fields(ProbeSettings)))
_META_GMVAE_RECIPE: dict[str, Any] = {
    "optimiser": "adam",
    "learning_rate": 1e-3,
    "final_rate": 1.0,
    "weight_decay": 0.0,
    "head_width": 256,
    "projection_width": 128,
    "min_crop": 0.08,
    "jitter": (0.8, 0.8, 0.8, 0.2),
}
# The authors advance their cosine once an epoch, but give it an epoch's 75 batches as its length. So it cycles.
_EPOCHS, _LAST_EPOCH_AT_PEAK, _EPOCHS_TO_ZERO = 400, 10, 75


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
    settings: "SimCLRSettings"

    def forward(self, images: Tensor, step: int) -> Tensor:
        return nt_xent(self.project_views(images), self.settings.temperature)


class SwAVLearner(_TwoViews):
    """Each view predicts the other's balanced assignment to learned prototypes."""

    settings: "SwAVSettings"
    queue: Tensor  # [L,2,P]: past projections of both views, which make a small batch easier to balance

    def __init__(self, encoder: Encoder, settings: "SwAVSettings") -> None:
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


@dataclass(frozen=True)
class ProbedSettings(ProbeSettings, ContrastiveSettings):
    classifier: Literal["linear", "knn"] = "linear"  # the 100-step probe, or cosine k-NN with k = shots


@dataclass(frozen=True)
class SimCLRSettings(ProbedSettings):
    temperature: PositiveFloat = 0.5


@dataclass(frozen=True)
class SwAVSettings(ProbedSettings):
    temperature: PositiveFloat = 0.1
    prototypes: PositiveInt = 3000
    frozen_prototype_steps: NonNegativeInt = 150
    sinkhorn_epsilon: PositiveFloat = 0.05
    sinkhorn_rounds: PositiveInt = 3
    queue_size: NonNegativeInt = 3840
    queue_start: NonNegativeInt = 2250  # the first step whose projections are used again


class _Probed(EncoderMethod):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        if self.settings.classifier == "knn":
            return cosine_knn(support, labels, query)
        return linear_probe(support, labels, query, self.settings)


class SimCLR(_Probed):
    """Two views of an image are drawn together, and apart from the rest of the batch."""

    title = "SimCLR"
    citation = (
        "Chen et al., A Simple Framework for Contrastive Learning of Visual Representations (2020), "
        "https://arxiv.org/abs/2002.05709"
    )
    departures = (PROBED_DEPARTURE, VIEWS_DEPARTURE, STEPS_DEPARTURE)
    Settings = SimCLRSettings
    test_settings = _TEST_SETTINGS

    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(SimCLRLearner(self.encoder, self.settings), self.pixels(data), self.settings, context)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 300, 1000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        optimiser="adam",
        weight_decay=0.0,
        network="conv4",
        batch_size=Each(32, 128, 128),
        head_width=512,
        projection_width=128,
        temperature=0.2,
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey-ceil",
        min_crop=0.7,
        flip=False,
        distortion=1.0,
        jitter_chance=0.0,
        grey_chance=0.0,
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 128_400,
            "network": "conv4-grey-ceil",
            "jitter_chance": 0.0,
            "grey_chance": 0.0,
        }
    }


class SwAV(_Probed):
    """Each view of an image predicts the other's balanced assignment to learned prototypes."""

    title = "SwAV"
    citation = (
        "Caron et al., Unsupervised Learning of Visual Features by Contrasting Cluster Assignments (2020), "
        "https://arxiv.org/abs/2006.09882"
    )
    departures = (PROBED_DEPARTURE, "Two full-size views, without multi-crop.", VIEWS_DEPARTURE, STEPS_DEPARTURE)
    Settings = SwAVSettings
    test_settings = _TEST_SETTINGS

    authors_crop = True

    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(SwAVLearner(self.encoder, self.settings), self.pixels(data), self.settings, context)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 300, 1000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        optimiser="adam",
        weight_decay=0.0,
        network="conv4",
        batch_size=Each(32, 128, 128),
        head_width=512,
        projection_width=128,
        prototypes=512,
        frozen_prototype_steps=50,
        queue_size=0,
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey-ceil",
        min_crop=0.7,
        flip=False,
        distortion=1.0,
        jitter_chance=0.0,
        grey_chance=0.0,
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 128_400,
            "network": "conv4-grey-ceil",
            "jitter_chance": 0.0,
            "grey_chance": 0.0,
        }
    }


class _Cycling(SimCLRSettings):
    """The rates of Meta-GMVAE's 400 epochs on miniImageNet, stretched over `steps`."""

    def rate_share(self, step: int) -> float:
        advances = max(0, step * _EPOCHS // self.steps - _LAST_EPOCH_AT_PEAK)
        return (1 + math.cos(math.pi * advances / _EPOCHS_TO_ZERO)) / 2


def learn_features(
    encoder: Encoder,
    pixels: PixelSource,
    recipe: Literal["meta-gmvae", "photos", "characters"],
    steps: int,
    batch_size: int,
    context: FitContext,
    *,
    cycling: bool = False,
) -> Tensor:
    """Train `encoder` by SimCLR, and return every image's features [len,D].

    The recipe is the Meta-GMVAE paper's, or that of SimCLR's `small` preset for a kind of data.
    With `cycling`, the rate follows the Meta-GMVAE code's cosine in place of the recipe's schedule.
    """
    values = _META_GMVAE_RECIPE if recipe == "meta-gmvae" else registry.find("simclr").preset_values("small", recipe)[0]
    kind: type = _Cycling if cycling else SimCLRSettings
    settings = kind(**values | {"steps": steps, "batch_size": batch_size})
    fit_on_batches(SimCLRLearner(encoder, settings), pixels, settings, context, stage="Learning features")
    return pixels.embedded(encoder)
