"""Directions in which an image's views differ say little about its class, so the metric shrinks them.

docs/measurements.md has the evidence for the values.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import Fraction, TrainingSettings, Traits
from fsbench.methods.builtin.camelu import MixedTasks
from fsbench.methods.toolkit.heads import kernel_ridge, signed_power
from fsbench.methods.toolkit.settings import Each, MixSettings, scaled_down
from fsbench.methods.toolkit.tasks.combining import by_dataset

_FIRST_SHARPNESS = 10
_SIGNED_SHARE = 0.25  # of negative values


class MetricRidge(nn.Module):
    """Positive numbers are held as their logarithms."""

    mean: Tensor
    directions: Tensor

    def __init__(self, settings: "CAMeLURidgeSettings", width: int) -> None:
        super().__init__()
        self.settings = settings
        starts = settings.feature_power, settings.kernel_gain, settings.penalty, _FIRST_SHARPNESS
        self.power, self.gain, self.penalty, self.sharpness = (nn.Parameter(torch.tensor(math.log(v))) for v in starts)
        self.scales = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("directions", torch.eye(width))

    @torch.no_grad()
    def start_from(self, views: Tensor) -> None:
        """The closed-form metric of `views` [anchors,V,D]."""
        if views.lt(0).float().mean() > _SIGNED_SHARE:  # the power is for skewed features, as after a ReLU
            self.power.zero_()
        units = self._units(views.to(self.mean.device)).cpu().double()
        deviations = (units - units.mean(dim=1, keepdim=True)).flatten(0, 1)
        variances, directions = torch.linalg.eigh(deviations.T @ deviations)
        relative = variances.clamp(min=0) / variances.mean().clamp(min=1e-12)
        self.mean.copy_(self.settings.centring * units.mean(dim=(0, 1)).float())
        self.directions.copy_(directions.float())
        self.scales.copy_(-(relative / self.settings.shrinkage).log1p().float() / 2)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """[E,S,D], [E,S] and [E,Q,D] -> logits [E,Q,N]."""
        metric, gain = self.directions * self.scales.exp(), self.gain.exp()
        support, query = (functional.normalize((self._units(p) - self.mean) @ metric, dim=-1) for p in (support, query))
        gram, across = ((gain * (part @ support.mT - 1)).expm1() / gain for part in (support, query))
        return self.sharpness.exp() * kernel_ridge(gram, labels, across, self.penalty.exp())

    def _units(self, features: Tensor) -> Tensor:
        return functional.normalize(signed_power(features, self.power.exp()), dim=-1)


@dataclass(frozen=True)
class CAMeLURidgeSettings(MixSettings, TrainingSettings):
    steps: NonNegativeInt = 200
    learning_rate: PositiveFloat = 1e-3
    final_rate: Fraction = 0.0
    tasks_per_step: PositiveInt = 8
    queries_per_task: PositiveInt = 32
    most_train_ways: Annotated[int, Field(ge=2)] = 15
    bank_images: NonNegativeInt = 10_000  # anchors whose views are embedded once; 0 for all
    bank_views: Annotated[int, Field(ge=2)] = 4
    bank_queries: PositiveInt = 2
    # Where training starts.
    feature_power: Annotated[float, Field(gt=0, le=1)] = 0.55  # signed features start at 1
    centring: Fraction = 0.75  # the share of the bank's mean that is subtracted
    shrinkage: PositiveFloat = 2.0  # a direction whose views vary this many times the average is scaled by 1/√2
    kernel_gain: PositiveFloat = 1.0
    penalty: Annotated[float, Field(ge=1e-4)] = 0.1

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            fit_reads_ways=self.validate_every > 0,
            draws_by_dataset=True,
            makes_views=True,
            least_images=self.most_train_ways + 1,
            needed_for=f"most_train_ways={self.most_train_ways} anchors and one image to mix in",
        )


class CAMeLURidge(NetworkMethod):
    """fsbench's own: a metric learned on CAMeLU's pseudo-tasks, and kernel ridge regression in each episode."""

    title = "fsbench's CAMeLU-Ridge"
    citation = (
        "This project's own method, from no paper. Its tasks are those of Vettoruzzo et al., Unsupervised "
        "Meta-Learning via In-Context Learning (ICLR 2025), https://arxiv.org/abs/2405.16124"
    )
    departures = ("It is not CAMeLU: it has no transformer, and its scores are not that paper's.",)
    Settings = CAMeLURidgeSettings
    frozen_backbone = True
    pretrained_on = ()
    settings: CAMeLURidgeSettings
    network: MetricRidge

    def build(self) -> None:
        self.network = MetricRidge(self.settings, self.backbone.width)

    def fit(self, data: Images, context: FitContext) -> None:
        settings = self.settings
        anchors = settings.bank_images // len(data.parts) if settings.bank_images else len(data)
        sizes = max(anchors, settings.most_train_ways), settings.bank_views, settings.bank_queries
        makers = [MixedTasks.of(part, self.image_size, settings) for part in data.parts]
        banks = [maker.banked(self.backbone, *sizes, context.seed) for maker in makers]
        self.network.start_from(torch.cat([bank.views for bank in banks]))

        def loss(step: int) -> Tensor:
            ways, shots = 2 + int(torch.randint(settings.most_train_ways - 1, ())), 1 + step % settings.bank_views
            tasks = context.tasks(ways, shots, total_queries=settings.queries_per_task, maker=by_dataset(banks))
            batch = tasks.draw(settings.tasks_per_step)
            logits = self.network(batch.support, batch.support_labels, batch.query)
            return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

        context.train(self.network, loss)

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.network(support, labels, query)

    # The banks of smoke and quick are CAMeLU's, so the two share their embedding.
    presets = scaled_down(
        steps=Each(10, 200, 200),
        most_train_ways=Each(5, 15, 15),
        bank_images=Each(48, 640, 2000),
        bank_views=Each(3, 3, 4),
    )
