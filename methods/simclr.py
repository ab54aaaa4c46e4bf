"""SimCLR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from fsbench.methods.base import FitContext
from fsbench.methods.families.self_supervised import (
    CONTRASTIVE_PRESETS,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ProbedMethod,
    ProbedSettings,
)

if TYPE_CHECKING:
    from fsbench.datasets.images import Images

PROBED_DEPARTURE = (
    "Trained here, it has the PsCo paper's networks and schedule. The CAMeLU paper scores an ImageNet "
    "ResNet-50 instead; pass such weights with --checkpoint."
)


@dataclass(frozen=True)
class SimCLRSettings(ProbedSettings):
    temperature: PositiveFloat = 0.5


class SimCLR(ProbedMethod):
    """Two views of an image are drawn together, and apart from the rest of the batch."""

    title = "SimCLR"
    citation = "Chen et al., A Simple Framework for Contrastive Learning of Visual Representations (2020)"
    departures = (PROBED_DEPARTURE, VIEWS_DEPARTURE, STEPS_DEPARTURE)
    Settings = SimCLRSettings
    presets = CONTRASTIVE_PRESETS | {"cpu": CONTRASTIVE_PRESETS["cpu"] | {"temperature": 0.2}}
    settings: SimCLRSettings

    def fit(self, data: Images, context: FitContext) -> None:
        from fsbench.methods.learners.contrastive import SimCLRLearner, fit_on_batches

        fit_on_batches(SimCLRLearner(self.encoder, self.settings), self._pixels(data), self.settings, context)
