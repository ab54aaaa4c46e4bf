"""CAML: labelled tasks with the in-context learner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.in_context import (
    BACKBONE_DEPARTURE,
    CPU_DEPARTURE,
    LEARNER_PRESETS,
    InContextMethod,
    InContextSettings,
)
from fsbench.methods.families.trainable import require_enough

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

        from fsbench.methods.tasks.labelled import LabelledTasks

        settings, banks, makers = self.settings, [], []
        for part in data.parts:
            share = settings.bank_images // len(data.parts) // len(part.sizes) if settings.bank_images else len(part)
            sizes = np.minimum(part.sizes, max(share, self._images_per_training_class(settings, self.ways)))
            # A class's images are in hash order, so its first ones are a fair sample.
            firsts = [start + np.arange(size) for start, size in zip(part.starts, sizes, strict=True)]
            banks.append(self._features(part.images.select(np.concatenate(firsts))))
            makers.append(LabelledTasks(sizes, banks[-1].__getitem__))
        self._fit_on(makers, [bank.mean(dim=0) for bank in banks], context)

    @classmethod
    def _images_per_training_class(cls, settings: Any, ways: int) -> int:
        return int(settings.images_per_class(ways))

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        needed = cls._images_per_training_class(settings, ways)
        require_enough(classes, ways, f"classes of {needed} images or more", f"{ways}-way tasks")
