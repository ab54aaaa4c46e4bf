"""MAML (Finn et al., 2017), with its inner loop batched over tasks, and MAML on CAMeLU's pseudo-tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import Traits, Width
from fsbench.methods.builtin.camelu import MixedTasks
from fsbench.methods.toolkit.heads import in_pieces
from fsbench.methods.toolkit.parallel import divided
from fsbench.methods.toolkit.settings import Each, LoopSettings, MixSettings, TaskShape, check_image_size, scaled_down
from fsbench.methods.toolkit.tasks.combining import MadeAhead

_IMAGE_VALUES_PER_PASS = 2**17
Weights = dict[str, Tensor]
_EPSILON = 1e-3  # TensorFlow's, in which the published models were trained


def task_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy summed over classes and averaged over their examples, as the published rates assume."""
    return logits.shape[-1] * functional.cross_entropy(logits, labels)


@dataclass(frozen=True)
class Adaptation:
    """Gradient steps on a task's support, then logits for its queries. Only the first `ways` logits count."""

    network: nn.Module
    settings: "MAMLSettings"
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


def as_ink(images: Tensor) -> Tensor:
    """[...,3,H,W] -> [...,1,H,W]: strokes near 1 on a background of 0, whichever way round they were stored."""
    grey = images.mean(dim=-3, keepdim=True)
    return torch.where(grey.mean(dim=(-1, -2), keepdim=True) > 0.5, 1 - grey, grey)


class ShiftNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, values: Tensor, reference: int | None) -> Tensor:
        """values [B,C,...]. The statistics are those of the first `reference` rows, or of all."""
        axes = (0, *range(2, values.dim()))
        counted = values[:reference] if reference else values
        share = values.shape[1] / counted.numel()
        # mean, square and subtraction would each add passes over the maps to the first and second derivatives.
        centred = values + counted.sum(axes, keepdim=True) * -share
        counted = centred[:reference] if reference else centred
        scale = ((counted * counted).sum(axes, keepdim=True) * share + _EPSILON).rsqrt()
        return torch.addcmul(self.shift.view(-1, *[1] * (values.dim() - 2)), centred, scale)


def _pool(maps: Tensor) -> Tensor:
    """[B,C,H,W] -> [B,C,H/2,W/2]. On MPS, max_pool2d may lack a second derivative."""
    if maps.device.type == "mps":
        _, places = functional.max_pool2d(maps.detach(), 2, return_indices=True)
        return maps.flatten(2).gather(2, places.flatten(2)).view_as(places)
    return functional.max_pool2d(maps, 2)


class MAMLNetwork(nn.Module):
    """Strided layers end in a spatial mean; pooled ones are flattened."""

    def __init__(
        self, *, channels: int, image_size: int, blocks: int, filters: int, strided: bool, hidden: int, ways: int
    ) -> None:
        super().__init__()
        self.strided = strided
        # Batch norm would cancel a bias in these layers.
        self.convolutions = nn.ModuleList(
            nn.Conv2d(filters if i else channels, filters, 3, 2 if strided else 1, padding=1, bias=False)
            for i in range(blocks)
        )
        width = filters if strided else filters * (image_size // 2**blocks) ** 2
        self.hidden = nn.Linear(width, hidden, bias=False) if hidden else None
        self.norms = nn.ModuleList(ShiftNorm(size) for size in [filters] * blocks + ([hidden] if hidden else []))
        self.head = nn.Linear(hidden or width, ways)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor, reference: int | None = None) -> Tensor:
        """images [B,C,H,W] -> logits [B,ways], normalised by the first `reference` images or by all."""
        values = images
        for convolution, norm in zip(self.convolutions, self.norms, strict=False):
            values = norm(convolution(values), reference)
            values = (values if self.strided else _pool(values)).relu()
        values = values.mean(dim=(2, 3)) if self.strided else values.flatten(1)
        if self.hidden:
            values = self.norms[-1](self.hidden(values), reference).relu()
        return self.head(values)


@dataclass(frozen=True)
class MAMLSettings(TaskShape, LoopSettings):
    steps: NonNegativeInt = 60_000
    tasks_per_step: PositiveInt = 4
    clip_value: NonNegativeFloat = 10.0  # bound on each gradient entry; 0 for none
    network: Literal["conv4", "conv5", "conv4-strided"] = "conv4"
    filters: Width = 32
    hidden_width: NonNegativeInt = 0  # a layer before the head; 0 for none
    head_init: Literal["xavier", "normal"] = "xavier"
    ink: bool = False  # read one channel, with strokes light on dark
    inner_steps: PositiveInt = 5
    inner_rate: PositiveFloat = 0.01
    first_order: bool = False
    adapt_norms: bool = False  # whether inner steps move the batch norms' shifts
    norm: Literal["query-batch", "support"] = "query-batch"  # whose statistics normalise the queries
    test_steps: NonNegativeInt = 10

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), transductive=self.norm == "query-batch")

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        check_image_size(self.network, image_size)


class MAML(NetworkMethod):
    """Initial weights are trained on labelled tasks so that a few gradient steps solve a new one."""

    title = "MAML"
    citation = (
        "Finn et al., Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks (2017), "
        "https://arxiv.org/abs/1703.03400"
    )
    departures: ClassVar[Sequence[str]] = ("One model, trained on `train_shots`, serves every number of shots.",)
    Settings: ClassVar[type] = MAMLSettings
    supervised = True
    fixed_ways = adapts_with_labels = True
    test_settings = ("test_steps",)
    pretrained_on = ()

    def build(self) -> None:
        settings = self.settings
        self.network = MAMLNetwork(
            channels=1 if settings.ink else 3,
            image_size=self.image_size,
            blocks=5 if settings.network == "conv5" else 4,
            filters=settings.filters,
            strided=settings.network == "conv4-strided",
            hidden=settings.hidden_width,
            ways=settings.ways_in_training(self.ways),
        )
        if settings.head_init == "normal":
            nn.init.normal_(self.network.head.weight)

    def fit(self, data: Any, context: FitContext) -> None:
        settings, ways = self.settings, self.settings.ways_in_training(self.ways)
        tasks = context.tasks(ways, settings.train_shots, settings.train_queries, maker=self.task_maker(data, context))
        adaptation = Adaptation(self.network, settings, ways, settings.inner_steps)

        def loss(step: int) -> Tensor:
            return adaptation.meta_loss(tasks.draw(settings.tasks_per_step).changed(self.prepare))

        clip = partial(nn.utils.clip_grad_value_, clip_value=settings.clip_value) if settings.clip_value else None
        context.train(self.network, loss, clip=clip)

    def task_maker(self, data: Images, context: FitContext) -> TaskMaker | None:
        """None gives tasks of the true classes."""
        return None

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.prepare(support), self.prepare(query)
        adaptation = Adaptation(self.network, self.settings, int(labels.max()) + 1, self.settings.test_steps)
        step = max(1, _IMAGE_VALUES_PER_PASS // support[0].numel())
        return in_pieces(adaptation, step, support, labels, query)

    def prepare(self, images: Tensor) -> Tensor:
        """[...,C,H,W] -> the network's channels. Images that have them already are left alone."""
        return as_ink(images) if self.settings.ink and images.shape[-3] == 3 else images

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 800, 1500),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        tasks_per_step=Each(2, 4, 4),
        train_queries=3,
        inner_steps=1,
        inner_rate=0.05,
        test_steps=Each(2, 5, 5),
    )
    character_presets = scaled_down(
        image_size=28,
        tasks_per_step=Each(2, 8, 8),
        train_queries=1,
        clip_value=0.0,
        network="conv4-strided",
        filters=64,
        ink=True,
        inner_rate=0.1,
        test_steps=Each(2, 3, 3),
    ) | {
        "paper": {
            "image_size": 28,
            "tasks_per_step": 32,
            "train_queries": 1,
            "clip_value": 0.0,
            "network": "conv4-strided",
            "filters": 64,
            "head_init": "normal",
            "ink": True,
            "inner_steps": 1,
            "inner_rate": 0.4,
            "test_steps": 3,
        }
    }


@dataclass(frozen=True)
class CAMeLUMAMLSettings(MixSettings, MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_queries: PositiveInt = 5
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50

    def traits(self, declared: Traits, ways: int) -> Traits:
        needed_for = "a task's anchors and one image to mix in"
        return replace(
            super().traits(declared, ways), least_images=self.ways_in_training(ways) + 1, needed_for=needed_for
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.ink:
            raise InputError("Its tasks are in colour, so ink must stay false.")


class CAMeLUMAML(MAML):
    """MAML on CAMeLU's pseudo-tasks, which shows what the tasks give without the transformer."""

    title = "CAMeLU tasks + MAML"
    citation = (
        "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025), Table 8, "
        "https://arxiv.org/abs/2405.16124"
    )
    departures = ("The paper gives no MAML settings for this row, so they are CACTUs-MAML's for photos.",)
    Settings = CAMeLUMAMLSettings
    supervised = False

    def task_maker(self, data: Images, context: FitContext | None = None) -> TaskMaker:
        return MadeAhead(MixedTasks.of(data, self.image_size, self.settings), self.device)

    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        return self.task_maker(data).draw(1, self.ways, shots, queries)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 500, 3000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        tasks_per_step=Each(2, 4, 4),
        train_queries=2,
        inner_steps=1,
        test_steps=Each(2, 5, 5),
    )
    character_presets = {}
