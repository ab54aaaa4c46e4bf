"""PsCo (Jang et al., 2023): pseudo-tasks from a momentum queue, the classifier, and test-time adaptation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.datasets.resizing import centre_crop
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.settings import Fraction, Traits
from fsbench.methods.api.weights import ForeignLayout, under
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.backbones.files import resnet_name
from fsbench.methods.builtin.from_scratch import (
    EncoderMethod,
    fit_on_batches,
    follow,
    frozen_copy,
    mlp_head,
    pushed,
    sinkhorn,
)
from fsbench.methods.toolkit.heads import class_means, in_pieces
from fsbench.methods.toolkit.settings import STEPS_DEPARTURE, VIEWS_DEPARTURE, ContrastiveSettings, Each, scaled_down
from fsbench.methods.toolkit.views import strong_view, weak_view

_SINKHORN_EPSILON, _SINKHORN_ROUNDS = 0.05, 3
_ADAPTATION_SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-3}


def pseudo_task_loss(queries: Tensor, supports: Tensor, temperature: float) -> Tensor:
    """queries [B,P] against every row's supports [B,K,P], of which their own K are the positives."""
    everyone = (queries @ supports.flatten(0, 1).T / temperature).logsumexp(dim=1)
    return (everyone - (queries * supports.mean(dim=1)).sum(dim=1) / temperature).mean()


class PsCoLearner(nn.Module):
    queue: Tensor  # [L,P]

    def __init__(self, encoder: Encoder, heads: "PsCoHeads", settings: "PsCoSettings") -> None:
        super().__init__()
        self.encoder, self.heads, self.settings = encoder, heads, settings
        self.slow = frozen_copy(nn.Sequential(encoder, heads.projector))
        self.register_buffer("queue", functional.normalize(torch.randn(settings.queue_size, settings.projection_width)))

    def forward(self, images: Tensor, step: int) -> Tensor:
        settings = self.settings
        follow(self.slow, nn.Sequential(self.encoder, self.heads.projector), settings.network_momentum)
        queries = self.heads(self.encoder(strong_view(images, settings)))[1]
        with torch.no_grad():
            keys = functional.normalize(self.slow(weak_view(images, settings)), dim=1)
            assignment = sinkhorn(keys @ self.queue.T, _SINKHORN_EPSILON, _SINKHORN_ROUNDS)
            supports = self.queue[assignment.topk(settings.pseudo_shots, dim=1).indices]

        moco_logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ self.queue.T], dim=1)
        moco_loss = -(moco_logits / settings.moco_temperature).log_softmax(dim=1)[:, 0].mean()
        self.queue = pushed(self.queue, keys)
        return pseudo_task_loss(queries, supports, settings.task_temperature) + moco_loss


class PsCoHeads(nn.Module):
    """Supports pass through the projector g alone, and queries through the predictor h as well."""

    def __init__(self, feature_width: int, settings: "PsCoSettings") -> None:
        super().__init__()
        hidden, width = settings.head_width, settings.projection_width
        self.projector = mlp_head(feature_width, hidden, width, last_norm=True, last_affine=False)
        self.predictor = mlp_head(width, hidden, width)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """features [B,D] -> their unit vectors [B,P] as supports, and as queries."""
        projected = self.projector(features)
        return functional.normalize(projected, dim=1), functional.normalize(self.predictor(projected), dim=1)

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Cosines [E,Q,N] to the class means."""
        supports = self(support.flatten(0, 1))[0].unflatten(0, support.shape[:2])
        queries = self(query.flatten(0, 1))[1].unflatten(0, query.shape[:2])
        return queries @ functional.normalize(class_means(supports, labels), dim=-1).mT

    def adapted(self, support: Tensor, labels: Tensor, steps: int) -> "PsCoHeads":
        """A copy, tuned on one episode's support [S,D] with each support image also acting as a query."""
        heads = copy.deepcopy(self).train()
        optimiser = torch.optim.SGD(heads.parameters(), **_ADAPTATION_SGD)  # type: ignore[arg-type]
        same_class = (labels[:, None] == labels).float()
        with torch.enable_grad():
            for _ in range(steps):
                supports, queries = heads(support)
                optimiser.zero_grad()
                functional.cross_entropy(queries @ supports.T, same_class / same_class.sum(1, keepdim=True)).backward()
                optimiser.step()
        return heads.eval()


@dataclass(frozen=True)
class PsCoSettings(ContrastiveSettings):
    network_momentum: Fraction = 0.99
    queue_size: PositiveInt = 16_384
    pseudo_shots: PositiveInt = 4
    task_temperature: PositiveFloat = 1.0
    moco_temperature: PositiveFloat = 0.2
    adaptation: Literal["cross-domain", "always", "never"] = "cross-domain"  # when to tune the heads
    adaptation_steps: PositiveInt = 50
    centre_crop: bool = True  # of test images, after a bicubic resize; otherwise they are squashed

    def traits(self, declared: Traits, ways: int) -> Traits:
        # The authors' ResNets see seven eighths of the shorter side, and their small networks all of it.
        resizing = (
            centre_crop(0.875 if self.network.startswith("resnet") else 1, "bicubic") if self.centre_crop else None
        )
        return replace(
            super().traits(declared, ways), reads_domain=self.adaptation == "cross-domain", resizing=resizing
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.pseudo_shots > self.queue_size:
            raise InputError("pseudo_shots cannot exceed queue_size.")


class PsCo(EncoderMethod):
    """Contrastive learning on pseudo-tasks whose supports come from a momentum network's queue."""

    title = "PsCo"
    citation = (
        "Jang et al., Unsupervised Meta-Learning via Few-Shot Pseudo-Supervised Contrastive Learning (2023), "
        "https://arxiv.org/abs/2303.00996"
    )
    departures = (
        "Head widths and the chance of jitter are those of the authors' code; their paper has 2048, 128 and 0.1.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    )
    adapts_with_labels = True
    Settings = PsCoSettings
    test_settings = ("adaptation", "adaptation_steps", "centre_crop")
    settings: PsCoSettings

    def build(self) -> None:
        super().build()
        self.heads = self.network["heads"] = PsCoHeads(self.encoder.width, self.settings)

    def fit(self, data: Images, context: FitContext) -> None:
        fit_on_batches(PsCoLearner(self.encoder, self.heads, self.settings), self.pixels(data), self.settings, context)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        if self.settings.adaptation != "always" and not self.cross_domain:
            return self.heads.classify(support, labels, query)

        def adapted(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
            return self.heads.adapted(support[0], labels[0], self.settings.adaptation_steps).classify(
                support, labels, query
            )

        return in_pieces(adapted, 1, support, labels, query)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 400, 1200),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        optimiser="adam",
        weight_decay=0.0,
        network="conv4",
        batch_size=Each(32, 128, 128),
        head_width=512,
        projection_width=128,
        network_momentum=0.95,
        queue_size=Each(128, 4096, 4096),
        task_temperature=0.2,
        moco_temperature=0.1,
        adaptation_steps=Each(2, 50, 50),
        centre_crop=False,
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey-ceil",
        min_crop=0.7,
        flip=False,
        distortion=1.0,
        jitter_chance=0.0,
        grey_chance=0.0,
        pseudo_shots=1,
    ) | {
        "paper": {
            "image_size": 28,
            "steps": 128_400,
            "network": "conv4-grey-ceil",
            "jitter_chance": 0.0,
            "grey_chance": 0.0,
            "pseudo_shots": 1,
            "centre_crop": False,
        }
    }

    @staticmethod
    def networks_in(shapes: Mapping[str, Sequence[int]]) -> list[str]:
        return [""] if "predictor.0.weight" in shapes else []

    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """Their `last.pth`. They evaluate the online networks, and not the momentum copies."""
        prefix = "module." if "module.projector.0.weight" in shapes else ""  # if it was trained on several GPUs
        shapes = under(prefix, shapes)
        for key in ("projector.0.weight", "predictor.0.weight", "predictor.3.weight"):
            if len(shapes.get(key, ())) != 2:
                raise InputError(f"it lacks the key {key}")
        network, image_size = resnet_name(shapes, "backbone."), 224
        if network is None:
            is_grey = list(shapes.get("backbone.0.0.weight", ()))[1:2] == [1]
            network = "conv4-grey-ceil" if is_grey else "conv5" if "backbone.4.0.weight" in shapes else "conv4"
            image_size = 28 if is_grey else 84
        settings = {"network": network, "centre_crop": image_size > 28}
        settings |= {"head_width": shapes["predictor.0.weight"][0], "projection_width": shapes["predictor.0.weight"][1]}
        return ForeignLayout(
            prefix=prefix,
            settings=settings,
            image_size=image_size,
            ignored=("ema_", "queue"),
            translate=lambda key: (
                key.replace("backbone.", "encoder.body.") if key.startswith("backbone.") else f"heads.{key}"
            ),
        )

    def step_image_maker(self, data: Images) -> Callable[[], object]:
        pixels, settings = self.pixels(data), self.settings

        def two_views() -> object:
            images = pixels.random_batch(min(settings.batch_size, len(pixels)))
            return strong_view(images, settings), weak_view(images, settings)

        return two_views
