"""BECLR: a masked student follows a teacher, on batches that DyCE has enlarged. OpTA then moves the prototypes."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.settings import Fraction, Traits, Width
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.from_scratch import (
    EncoderMethod,
    fit_on_batches,
    follow,
    frozen_copy,
    mlp_head,
    pushed,
    sinkhorn,
)
from fsbench.methods.toolkit.heads import class_means, squared_distances
from fsbench.methods.toolkit.image_ops import blur, on_some
from fsbench.methods.toolkit.policies import rand_augment, timm_rand_augment, with_chance
from fsbench.methods.toolkit.settings import (
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    Architecture,
    Each,
    Jitter,
    TwoViewSettings,
    scaled_down,
)
from fsbench.methods.toolkit.tasks.drawn import k_means
from fsbench.methods.toolkit.views import mask_patches, strong_view

_ONE_SHOT_PASSES = 5
_PATCHES_A_SIDE = 14  # 16 pixels at 224
_SINKHORN_EPSILON, _SINKHORN_ROUNDS = 0.05, 10
_OPTA_EPSILON, _OPTA_ROUNDS, _OPTA_TOLERANCE = 0.05, 1000, 1e-4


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

    def __init__(self, encoder: Encoder, settings: "BECLRSettings") -> None:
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


class ClusteredMemory(nn.Module):
    """A first-in, first-out memory of unit vectors. k-means clusters it when it is first full."""

    vectors: Tensor  # [L,P]
    clusters: Tensor  # [L]
    prototypes: Tensor  # [C,P]
    seen: Tensor

    def __init__(self, size: int, width: int, clusters: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(size, width))
        self.register_buffer("clusters", torch.zeros(size, dtype=torch.long))
        self.register_buffer("prototypes", torch.zeros(clusters, width))
        self.register_buffer("seen", torch.tensor(0))

    @property
    def full(self) -> bool:
        return int(self.seen) >= len(self.vectors)

    @torch.no_grad()
    def remember(self, batch: Tensor) -> None:
        """Spread the batch [B,P] evenly over its nearest clusters, and move the prototypes."""
        was_full = self.full
        self.vectors, self.seen = pushed(self.vectors, batch), self.seen + len(batch)
        if was_full:
            plan = sinkhorn(-self._distances(batch), _SINKHORN_EPSILON, _SINKHORN_ROUNDS)
            self.clusters = pushed(self.clusters, plan.argmax(dim=1))
            self._move_prototypes()
        elif self.full:
            self.cluster()

    @torch.no_grad()
    def cluster(self) -> None:
        """Replace the clusters of a full memory by those of k-means."""
        if self.vectors.isfinite().all():  # otherwise the training loop reports the divergence
            labels = k_means(self.vectors.cpu().numpy(), len(self.prototypes), int(torch.randint(2**31, ())))
            self.clusters = torch.from_numpy(labels).to(self.vectors.device)
        self._move_prototypes()

    @torch.no_grad()
    def neighbours(self, batch: Tensor, count: int) -> Tensor:
        """[B,count]: each row's closest members of its nearest cluster, among clusters that have so many."""
        nearest = self._distances(batch).masked_fill(self._sizes() < count, torch.inf).argmin(dim=1)
        similarity = (batch @ self.vectors.T).masked_fill(self.clusters != nearest[:, None], -torch.inf)
        return similarity.topk(count, dim=1).indices

    def enhance(self, batch: Tensor, count: int) -> Tensor:
        """[B,P] -> [B*(count+1),P]: each row, followed by its neighbours."""
        return torch.cat([batch[:, None], self.vectors[self.neighbours(batch, count)]], dim=1).flatten(0, 1)

    def _move_prototypes(self) -> None:
        sizes = self._sizes()[:, None]
        sums = torch.zeros_like(self.prototypes).index_add_(0, self.clusters, self.vectors)
        self.prototypes = torch.where(sizes > 0, sums / sizes.clamp(min=1), self.prototypes)

    def _distances(self, batch: Tensor) -> Tensor:
        return squared_distances(batch[None], self.prototypes[None])[0]

    def _sizes(self) -> Tensor:
        return torch.bincount(self.clusters, minlength=len(self.prototypes))


def standardise(features: Tensor) -> Tensor:
    """Each vector across its own dimensions."""
    return (features - features.mean(dim=-1, keepdim=True)) / features.std(dim=-1, keepdim=True).clamp(min=1e-12)


def transport_plan(prototypes: Tensor, query: Tensor) -> Tensor:
    """prototypes [N,D] and query [Q,D] -> a plan [N,Q] whose rows sum to 1/N and columns to 1/Q."""
    cost = squared_distances(prototypes[None], query[None])[0]
    return sinkhorn(-cost / cost.max().clamp(min=1e-12), _OPTA_EPSILON, _OPTA_ROUNDS, _OPTA_TOLERANCE) / len(prototypes)


def transport(prototypes: Tensor, query: Tensor, passes: int) -> Tensor:
    """Each prototype becomes the average of the queries that the plan gives it."""
    for _ in range(passes):
        prototypes = len(prototypes) * transport_plan(prototypes, query) @ query
    return prototypes


def logistic_scores(prototypes: Tensor, query: Tensor) -> Tensor:
    """Probabilities [Q,N] from a logistic regression with one example, its prototype, for each class."""
    # The optimum lies in the prototypes' span, so fitting there gives the same scores far sooner.
    prototypes, query = prototypes.cpu().double(), query.cpu().double()  # MPS has no float64
    basis = torch.linalg.qr(prototypes.T).Q
    model = LogisticRegression(C=1.0, solver="newton-cholesky", tol=1e-8)
    model.fit((prototypes @ basis).numpy(), np.arange(len(prototypes)))
    return torch.from_numpy(model.predict_proba((query @ basis).numpy()))


@dataclass(frozen=True)
class BECLRSettings(TwoViewSettings):
    network: Architecture = "resnet18"
    jitter: Jitter = (0.4, 0.4, 0.2, 0.1)
    learning_rate: PositiveFloat = 0.3
    final_rate: Fraction = 1e-6 / 0.3
    weight_decay: NonNegativeFloat = 1e-4
    projection_width: Width = 512
    teacher_momentum: Fraction = 0.995  # at the start; it rises to 1
    heavy_views: bool = True  # blur, RandAugment and vertical flips
    # torchvision's: magnitude 10 of 30, always. timm's, as the authors have it: 10 of 10, each with chance 0.5.
    rand_augment: Literal["torchvision", "timm"] = "timm"
    mask_share: Fraction = 0.15
    mask_spread: Annotated[float, Field(ge=0, le=0.5)] = 0.1  # a view's share is uniform in mask_share ± this
    mask_fill: Literal["black", "mean"] = "mean"  # "mean" is zero once the image is standardised
    repulsion: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 2.0
    memory_size: PositiveInt = 8192
    clusters: PositiveInt = 200
    neighbours: PositiveInt = 5
    enhancement_start: Fraction = 60 / 400  # the share of training that runs before DyCE adds neighbours
    # The share of training between runs of k-means; 0 for only one run.
    recluster_every: Annotated[float, Field(ge=0, le=1)] = 60 / 400
    opta: bool = True
    opta_keep: Fraction = 0.0  # the unmoved prototype's share above one shot; the authors' code has 0.3

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), transductive=self.opta, assumes_balance=self.opta)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.memory_size < self.clusters * self.neighbours:
            raise InputError("memory_size must be at least clusters × neighbours.")
        if self.mask_spread > self.mask_share or self.mask_share + self.mask_spread > 1:
            raise InputError("mask_share ± mask_spread must lie between 0 and 1. Lower mask_spread with --set.")


class BECLR(EncoderMethod):
    """Contrastive learning with a clustered memory of positives, and optimal transport at test time."""

    title = "BECLR"
    citation = (
        "Poulakakis-Daktylidis and Jamali-Rad, BECLR: Batch Enhanced Contrastive Few-Shot Learning (2024), "
        "https://arxiv.org/abs/2402.02444"
    )
    departures = (
        "`fsbench predict` leaves out OpTA, which would spread any images evenly over the classes.",
        "OpTA and DyCE's assignments and neighbours follow the paper. The authors' code assigns to far clusters and "
        "fetches neighbours from outside the cluster; neither is reproduced.",
        "SGD's momentum and the chance of jitter are the code's (the paper: 0.995 and 0.1).",
        "In `paper`, the masked share, the start of enhancement and the repeated k-means are those of the code's "
        "miniImageNet configuration, on any data (the paper masks 0.3 and clusters once).",
        "k-means takes one start; the code keeps the best of ten.",
        "Masked patches are drawn one by one, not in blocks. Test images are squashed, as the training images are; "
        "the authors' checkpoints get their centre crop.",
        "The paper has no configuration for characters; theirs here is the other methods' network.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    )
    Settings = BECLRSettings
    test_settings = ("opta", "opta_keep")
    prediction_settings = {"opta": False}
    image_size = 224
    settings: BECLRSettings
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

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 400, 1000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        optimiser="adam",
        weight_decay=0.0,
        network="conv4",
        batch_size=Each(16, 64, 64),
        projection_width=256,
        teacher_momentum=0.95,
        heavy_views=False,
        rand_augment="torchvision",
        mask_share=0.05,
        mask_spread=0.0,
        mask_fill="black",
        repulsion=1.0,
        temperature=0.2,
        memory_size=Each(96, 2048, 2048),
        clusters=Each(8, 100, 100),
        neighbours=3,
        enhancement_start=0.125,
        recluster_every=0.0,
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey-ceil",
        min_crop=0.7,
        flip=False,
        distortion=1.0,
        jitter=(0.4, 0.4, 0.4, 0.1),
        jitter_chance=0.0,
        grey_chance=0.0,
    ) | {
        "paper": {
            "image_size": 28,
            "network": "conv4-grey-ceil",
            "jitter": (0.4, 0.4, 0.4, 0.1),
            "jitter_chance": 0.0,
            "grey_chance": 0.0,
            "heavy_views": False,
            "rand_augment": "torchvision",
        }
    }
