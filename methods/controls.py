"""Classifiers on a frozen backbone, with no meta-training: what a trained method has to beat."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fsbench.methods.base import Method
from fsbench.methods.families.trainable import Fraction

if TYPE_CHECKING:
    from torch import Tensor


class Control(Method):
    frozen_backbone = True
    pretrained_on = ()


class Centroid(Control):
    """The nearest class mean of raw features, by Euclidean distance."""

    title = "Centroid"
    citation = "Mensink et al., Distance-Based Image Classification (2013)"

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import nearest_centroid

        return nearest_centroid(support, labels, query)


class SimpleShot(Control):
    """The nearest class mean of unit-length features."""

    title = "SimpleShot"
    citation = "Wang et al., SimpleShot (2019), its L2N variant"

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import nearest_unit_centroid

        return nearest_unit_centroid(support, labels, query)


@dataclass(frozen=True)
class ProbeSettings:
    probe_steps: PositiveInt = 100
    probe_rate: PositiveFloat = 0.01
    probe_momentum: Fraction = 0.9
    probe_weight_decay: NonNegativeFloat = 1e-4

    def probe(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import linear_probe

        return linear_probe(
            support, labels, query, self.probe_steps, self.probe_rate, self.probe_momentum, self.probe_weight_decay
        )


class LinearProbe(Control):
    """A new linear layer for each episode, trained on the support's raw features."""

    title = "Linear probe"
    citation = "The protocol of Vettoruzzo et al. (2025), section 4.6"
    departures = ("The layer starts at zero, so scores depend on no seed and no class numbering.",)
    Settings = ProbeSettings
    settings: ProbeSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.settings.probe(support, labels, query)


@dataclass(frozen=True)
class FinetuneSettings:
    tuning_steps: PositiveInt = 200
    tuning_rate: PositiveFloat = 1e-4
    tuning_temperature: PositiveFloat = 1.0  # multiplies the cosines in the loss


class Finetune(Control):
    """A cosine classifier for each episode, started at the class means and tuned on the support."""

    title = "Fine-tuned head"
    citation = "Chen et al., A Closer Look at Few-shot Classification (2019), its Baseline++ head as easyfsl has it"
    departures = ("The start at the class means, the optimiser and its settings are easyfsl's, not the paper's.",)
    Settings = FinetuneSettings
    settings: FinetuneSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import tuned_cosine_head

        settings = self.settings
        return tuned_cosine_head(
            support, labels, query, settings.tuning_steps, settings.tuning_rate, settings.tuning_temperature
        )
