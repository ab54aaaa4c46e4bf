"""CAML: labelled tasks with the in-context learner."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt

from fsbench.methods.base import FitContext
from fsbench.methods.in_context import (
    BACKBONE_DEPARTURE,
    CPU_DEPARTURE,
    LEARNER_PRESETS,
    InContextMethod,
    InContextSettings,
)
from fsbench.methods.trainable import require_enough

if TYPE_CHECKING:
    from fsbench.datasets.labelled import LabelledImages


@dataclass(frozen=True)
class CAMLSettings(InContextSettings):
    bank_images: NonNegativeInt = 0  # train on about this many images, spread over the classes; 0 for all


class CAML(InContextMethod):
    """CAMeLU's learner, trained on labelled tasks."""

    title = "CAML"
    citation = "Fifty et al., Context-Aware Meta-Learning (ICLR 2024)"
    supervised = True
    departures = (
        "The defaults are the CAML of the CAMeLU paper: its sizes, its schedule and a learned class table. "
        "class_table=elmes gives the original frozen table; the original also has 24 layers on CLIP features.",
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
    )
    Settings = CAMLSettings
    presets = {
        "smoke": LEARNER_PRESETS["smoke"] | {"bank_images": 256},
        "quick": LEARNER_PRESETS["quick"] | {"bank_images": 10_000},
        "small": LEARNER_PRESETS["small"] | {"bank_images": 64_000},
    }
    settings: CAMLSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        import numpy as np

        from fsbench.methods.features import embed_images
        from fsbench.methods.learners.in_context import fit_transformer
        from fsbench.methods.tasks.labelled import LabelledTasks

        settings = self.settings
        share = settings.bank_images // len(data.sizes) if settings.bank_images else len(data)
        sizes = np.minimum(data.sizes, max(share, self._images_per_training_class(settings, self.ways)))
        # A class's images are in hash order, so its first ones are a fair sample.
        positions = np.concatenate([start + np.arange(size) for start, size in zip(data.starts, sizes, strict=True)])
        embed = partial(self.embed, state=None)
        features = embed_images(embed, data.images, positions, self.image_size, self.device, self.backbone.features_key)
        if settings.standardise_features:
            self.network.feature_mean.copy_(features.mean(dim=0))
        fit_transformer(self.network, LabelledTasks(sizes, features.__getitem__).draw, settings, context)

    @classmethod
    def _images_per_training_class(cls, settings: Any, ways: int) -> int:
        return int(max(settings.train_shots) + math.ceil(settings.queries_per_task / ways))

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        needed = cls._images_per_training_class(settings, ways)
        require_enough(classes, ways, f"classes of {needed} images or more", f"{ways}-way tasks")
