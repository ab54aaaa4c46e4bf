"""PsCo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext
from fsbench.methods.families.self_supervised import (
    CONTRASTIVE_PRESETS,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ContrastiveSettings,
    TwoViewMethod,
)
from fsbench.methods.families.trainable import Fraction

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images


@dataclass(frozen=True)
class PsCoSettings(ContrastiveSettings):
    network_momentum: Fraction = 0.99
    queue_size: PositiveInt = 16_384
    pseudo_shots: PositiveInt = 4
    task_temperature: PositiveFloat = 1.0
    moco_temperature: PositiveFloat = 0.2
    adaptation: Literal["cross-domain", "always", "never"] = "cross-domain"  # when to tune the heads
    adaptation_steps: PositiveInt = 50


class PsCo(TwoViewMethod):
    """Contrastive learning on pseudo-tasks whose supports come from a momentum network's queue."""

    title = "PsCo"
    citation = "Jang et al., Unsupervised Meta-Learning via Few-Shot Pseudo-Supervised Contrastive Learning (2023)"
    departures = (
        "Head widths and the chance of jitter are those of the authors' code; their paper has 2048, 128 and 0.1.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    )
    adapts_with_labels = True
    Settings = PsCoSettings
    presets = CONTRASTIVE_PRESETS | {
        "characters": CONTRASTIVE_PRESETS["characters"] | {"pseudo_shots": 1},
        "cpu": CONTRASTIVE_PRESETS["cpu"]
        | {"queue_size": 4096, "network_momentum": 0.95, "task_temperature": 0.2, "moco_temperature": 0.1},
        "smoke": CONTRASTIVE_PRESETS["smoke"] | {"queue_size": 128, "adaptation_steps": 2},
        "quick": {"steps": 400},
        "small": {"steps": 1200},
    }
    test_settings = ("adaptation", "adaptation_steps")
    settings: PsCoSettings

    def build(self) -> None:
        from fsbench.methods.learners.psco import PsCoHeads

        super().build()
        self.heads = self.network["heads"] = PsCoHeads(self.encoder.width, self.settings).to(self.device)

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.contrastive import fit_on_batches
        from fsbench.methods.learners.psco import PsCoLearner

        fit_on_batches(PsCoLearner(self.encoder, self.heads, self.settings), self._pixels(data), self.settings, context)

    def _make_step_images(self, data: Images) -> Callable[[], object]:
        from fsbench.methods.tasks.views import strong_view, weak_view

        pixels, settings = self._pixels(data), self.settings

        def two_views() -> object:
            images = pixels.random_batch(min(settings.batch_size, len(pixels)))
            return strong_view(images, settings), weak_view(images, settings)

        return two_views

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        when = self.settings.adaptation
        if when == "always" or (when == "cross-domain" and self._cross_domain):
            return super().classify(support, labels, query)
        return self.heads.classify(support, labels, query)

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        heads = self.heads.adapted(support, labels, self.settings.adaptation_steps)
        return heads.classify(support[None], labels[None], query[None])[0]

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.pseudo_shots > settings.queue_size:
            raise InputError("pseudo_shots cannot exceed queue_size.")
