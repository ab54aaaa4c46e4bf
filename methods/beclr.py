"""BECLR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import CHARACTER_NETWORK, CPU_PHOTO_NETWORK, EncoderSettings
from fsbench.methods.families.self_supervised import (
    CPU_CHARACTER_VIEWS,
    NO_COLOUR,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    BatchSize,
    TwoViewMethod,
    ViewSettings,
)
from fsbench.methods.families.trainable import Fraction

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images

_ONE_SHOT_PASSES = 5


@dataclass(frozen=True)
class BECLRSettings(ViewSettings, EncoderSettings):
    steps: NonNegativeInt = 60_000
    optimiser: Literal["adam", "sgd"] = "sgd"
    learning_rate: PositiveFloat = 0.3
    final_rate: Fraction = 1e-6 / 0.3
    weight_decay: NonNegativeFloat = 1e-4
    batch_size: BatchSize = 256
    projection_width: PositiveInt = 512
    teacher_momentum: Fraction = 0.995  # at the start; it rises to 1
    heavy_views: bool = True  # blur, RandAugment and vertical flips
    mask_share: Fraction = 0.3
    repulsion: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 2.0
    memory_size: PositiveInt = 8192
    clusters: PositiveInt = 200
    neighbours: PositiveInt = 5
    enhancement_start: Fraction = 0.125  # the share of training that runs before DyCE adds neighbours
    opta: bool = True
    opta_keep: Fraction = 0.0  # the unmoved prototype's share above one shot; the authors' code has 0.3


class BECLR(TwoViewMethod):
    """Contrastive learning with a clustered memory of positives, and optimal transport at test time."""

    title = "BECLR"
    citation = "Poulakakis-Daktylidis and Jamali-Rad, BECLR: Batch Enhanced Contrastive Few-Shot Learning (2024)"
    departures = (
        "DyCE and OpTA follow the paper. The authors' code assigns to far clusters and fetches neighbours "
        "from outside the cluster; neither is reproduced.",
        "SGD's momentum and the chance of jitter are the code's (the paper: 0.995 and 0.1).",
        "Masked patches are drawn one by one, not in blocks. Test images are squashed, not centre-cropped.",
        "The paper has no configuration for characters; theirs here is the other methods' network.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    )
    Settings = BECLRSettings
    presets = {
        "photos": {"image_size": 224, "network": "resnet18", "jitter": (0.4, 0.4, 0.2, 0.1)},
        "characters": CHARACTER_NETWORK | NO_COLOUR | {"heavy_views": False},
        "cpu": {"optimiser": "adam", "learning_rate": 3e-3, "warmup_steps": 20, "weight_decay": 0.0}
        | {"batch_size": 64, "projection_width": 256, "teacher_momentum": 0.95, "heavy_views": False}
        | {
            "mask_share": 0.05,
            "memory_size": 2048,
            "clusters": 100,
            "neighbours": 3,
            "repulsion": 1.0,
            "temperature": 0.2,
        },
        "photos/cpu": CPU_PHOTO_NETWORK,
        "characters/cpu": CPU_CHARACTER_VIEWS,
        "smoke": {"steps": 10, "warmup_steps": 2, "batch_size": 16, "memory_size": 96, "clusters": 8},
        "quick": {"steps": 400},
        "small": {"steps": 1000},
    }
    test_settings = ("opta", "opta_keep")
    settings: BECLRSettings

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.beclr import BECLRLearner
        from fsbench.methods.learners.contrastive import fit_on_batches

        fit_on_batches(BECLRLearner(self.encoder, self.settings), self._pixels(data), self.settings, context)

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import class_means
        from fsbench.methods.learners.opta import logistic_scores, standardise, transport

        prototypes, query = class_means(standardise(support)[None], labels[None])[0], standardise(query)
        if self.settings.opta and len(support) == len(prototypes):
            prototypes = transport(prototypes, query, _ONE_SHOT_PASSES)
        elif self.settings.opta:
            prototypes = transport(prototypes, query, 1).lerp(prototypes, self.settings.opta_keep)
        return logistic_scores(prototypes, query)

    @classmethod
    def _is_transductive(cls, settings: Any) -> bool:
        return bool(settings.opta)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.memory_size < settings.clusters * settings.neighbours:
            raise InputError("memory_size must be at least clusters × neighbours.")
