"""CAMeLU: mixed pseudo-tasks with the in-context learner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from fsbench.core.errors import InputError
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
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.methods.tasks.batch import TaskBatch


@dataclass(frozen=True)
class CAMeLUSettings(InContextSettings):
    augmentations_per_view: Annotated[int, Field(ge=0, le=7)] = 3
    bank_images: NonNegativeInt = 0  # anchors whose views are embedded once; 0 makes every task afresh
    bank_views: PositiveInt = 6  # support views of each anchor
    bank_queries: PositiveInt = 4  # mixed queries of each anchor


class CAMeLU(InContextMethod):
    """A transformer learns in-context classification from pseudo-tasks made of unlabelled images."""

    title = "CAMeLU"
    citation = "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025)"
    departures = (
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
        "Scaled-down presets draw tasks from a bank of views and mixed queries that is embedded once (bank_images).",
        "One model serves every number of shots, and its last weights are used.",
    )
    Settings = CAMeLUSettings
    presets = {
        "smoke": LEARNER_PRESETS["smoke"] | {"bank_images": 48, "bank_views": 3, "bank_queries": 2},
        "quick": LEARNER_PRESETS["quick"] | {"bank_images": 2000, "bank_views": 3, "bank_queries": 2},
        "small": LEARNER_PRESETS["small"] | {"bank_images": 2000, "bank_views": 8, "bank_queries": 8},
    }
    settings: CAMeLUSettings

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.in_context import fit_transformer
        from fsbench.methods.tasks.mixed import MixedBank, MixedTasks, paper_augmentations

        settings = self.settings
        tasks = MixedTasks(data, self.image_size, paper_augmentations(self.image_size), settings.augmentations_per_view)

        def embed(images: Tensor) -> Tensor:
            return self.embed(images.to(self.device), None)

        def draw_fresh(count: int, ways: int, shots: int, queries: int) -> TaskBatch:
            return tasks.draw(count, ways, shots, queries).embedded(embed)

        if not settings.bank_images:
            fit_transformer(self.network, draw_fresh, settings, context)
            return
        sizes = (settings.bank_images, settings.bank_views, settings.bank_queries)
        bank = MixedBank.embed(tasks, embed, *sizes, context.seed, f"{self.version}/{self.backbone.features_key}")
        if settings.standardise_features:
            self.network.feature_mean.copy_(bank.mean())
        fit_transformer(self.network, bank.draw, settings, context)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if not settings.bank_images:
            if settings.standardise_features:
                raise InputError("standardise_features takes its mean from the bank. Turn it off, or set bank_images.")
        elif settings.bank_images < ways or settings.bank_views < max(settings.train_shots):
            raise InputError(
                f"The bank is too small for its tasks: set bank_images={ways} or more, and "
                f"bank_views={max(settings.train_shots)} or more."
            )

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        require_enough(images, ways + 1, "images", f"{ways} anchors and one image to mix in")
