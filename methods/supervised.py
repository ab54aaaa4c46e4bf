"""Ordinary supervised training of an encoder: the way to make a backbone that has seen no test class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import CHARACTER_NETWORK, CPU_PHOTO_NETWORK, EncoderMethod, EncoderSettings
from fsbench.methods.families.self_supervised import (
    CPU_CHARACTER_VIEWS,
    NO_COLOUR,
    VIEWS_DEPARTURE,
    BatchSize,
    ViewSettings,
)
from fsbench.methods.families.trainable import require_enough

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.labelled import LabelledImages


@dataclass(frozen=True)
class SupervisedSettings(ViewSettings, EncoderSettings):
    batch_size: BatchSize = 256


class Supervised(EncoderMethod):
    """An ordinary classifier of the training classes, scored as SimpleShot on its features."""

    title = "Pretraining"
    citation = "He et al., Deep Residual Learning for Image Recognition (2016), for the `paper` recipe"
    departures = (
        "The rate follows a cosine, not steps on plateaus; crops and colour jitter are those of the other methods.",
        VIEWS_DEPARTURE,
    )
    supervised = True
    Settings = SupervisedSettings
    presets = {
        "photos": {"final_rate": 0.0},
        "characters": CHARACTER_NETWORK | NO_COLOUR | CPU_CHARACTER_VIEWS | {"final_rate": 0.0},
        "paper": {"steps": 600_000, "optimiser": "sgd", "learning_rate": 0.1, "weight_decay": 1e-4},
        "photos/paper": {"image_size": 224, "network": "resnet50"},
        "cpu": {"learning_rate": 3e-3, "warmup_steps": 20, "batch_size": 128},
        "photos/cpu": CPU_PHOTO_NETWORK | {"min_crop": 0.5, "jitter_chance": 0.2, "grey_chance": 0.05},
        "smoke": {"steps": 10, "warmup_steps": 2, "batch_size": 32},
        "quick": {"steps": 600},
        "small": {"steps": 1500},
    }
    settings: SupervisedSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        import torch
        from torch import nn

        from fsbench.methods.runtime.pixels import distinct_rows
        from fsbench.methods.runtime.training import optimiser_for, train
        from fsbench.methods.tasks.views import strong_view

        pixels, labels = self._pixels(data.images), torch.from_numpy(data.labels)
        classifier = nn.Sequential(self.encoder, nn.Linear(self.encoder.width, len(data.sizes))).to(self.device)

        def loss_at(step: int) -> Tensor:
            batch = distinct_rows(1, min(self.settings.batch_size, len(pixels)), len(pixels))[0]
            logits = classifier(strong_view(pixels(batch), self.settings))
            return nn.functional.cross_entropy(logits, labels[batch].to(self.device))

        train(classifier, loss_at, optimiser_for(classifier, self.settings), self.settings, context)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import nearest_unit_centroid

        return nearest_unit_centroid(support, labels, query)

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        require_enough(classes, 2, "classes", "a classifier")
