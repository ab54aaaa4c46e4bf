"""Matching Networks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import NonNegativeInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import CPU_PHOTO_NETWORK, Architecture, EncoderMethod, EncoderSettings
from fsbench.methods.families.episodic import Limits, VariableEpisodes, VariableTaskShape

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.labelled import LabelledImages


@dataclass(frozen=True)
class MatchingSettings(VariableTaskShape, EncoderSettings):
    steps: NonNegativeInt = 75_000
    network: Architecture = "resnet18"
    train_limits: Limits = (50, 500, 10)
    unit_query: bool = False  # true gives Vinyals's cosine; false lets a query's length sharpen its attention


class MatchingNet(VariableEpisodes, EncoderMethod):
    """A query attends to the support images, and takes their labels in proportion."""

    title = "MatchingNet"
    citation = "Vinyals et al., Matching Networks for One Shot Learning (2016), as Triantafillou et al. (2020) run it"
    departures = (
        "As in Meta-Dataset, there are no full-context embeddings, and only the support is scaled to unit length.",
        "The encoder starts at random, where Meta-Dataset's starts from an ImageNet classifier. The schedule is "
        "not Meta-Dataset's tuned one.",
    )
    Settings = MatchingSettings
    presets = {
        "cpu": {"learning_rate": 3e-3, "warmup_steps": 20, "final_rate": 0.0}
        | {"train_limits": (20, 40, 3), "validation_limits": (10, 50, 5)},
        "photos/cpu": CPU_PHOTO_NETWORK,
        "characters": {"image_size": 28, "network": "conv4-grey"},
        "smoke": {"steps": 10, "warmup_steps": 2, "train_limits": (5, 10, 2)},
        "quick": {"steps": 600},
        "small": {"steps": 2000},
    }
    settings: MatchingSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        from torch.nn import functional

        from fsbench.methods.runtime.training import optimiser_for, train

        tasks = self._variable_tasks(data)

        def loss_at(step: int) -> Tensor:
            task = tasks.draw().to(self.device).embedded(self.encoder)
            return functional.nll_loss(
                self.classify(task.support, task.support_labels, task.query)[0], task.query_labels[0]
            )

        train(self.encoder, loss_at, optimiser_for(self.encoder, self.settings), self.settings, context)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.heads import matching_attention

        return matching_attention(support, labels, query, self.settings.unit_query)
