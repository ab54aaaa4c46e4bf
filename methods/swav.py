"""SwAV."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.self_supervised import (
    CONTRASTIVE_PRESETS,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ProbedMethod,
    ProbedSettings,
)
from fsbench.methods.simclr import PROBED_DEPARTURE

if TYPE_CHECKING:
    from fsbench.datasets.images import Images


@dataclass(frozen=True)
class SwAVSettings(ProbedSettings):
    temperature: PositiveFloat = 0.1
    prototypes: PositiveInt = 3000
    frozen_prototype_steps: NonNegativeInt = 150
    sinkhorn_epsilon: PositiveFloat = 0.05
    sinkhorn_rounds: PositiveInt = 3
    queue_size: NonNegativeInt = 3840
    queue_start: NonNegativeInt = 2250  # the first step whose projections are used again


class SwAV(ProbedMethod):
    """Each view of an image predicts the other's balanced assignment to learned prototypes."""

    title = "SwAV"
    citation = "Caron et al., Unsupervised Learning of Visual Features by Contrasting Cluster Assignments (2020)"
    departures = (PROBED_DEPARTURE, "Two full-size views, without multi-crop.", VIEWS_DEPARTURE, STEPS_DEPARTURE)
    Settings = SwAVSettings
    presets = CONTRASTIVE_PRESETS | {
        "cpu": CONTRASTIVE_PRESETS["cpu"] | {"prototypes": 512, "frozen_prototype_steps": 50, "queue_size": 0}
    }
    settings: SwAVSettings

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.contrastive import SwAVLearner, fit_on_batches

        fit_on_batches(SwAVLearner(self.encoder, self.settings), self._pixels(data), self.settings, context)
