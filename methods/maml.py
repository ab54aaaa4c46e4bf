"""MAML, and the parts that UMTRA and CACTUs-MAML share with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.base import FitContext
from fsbench.methods.families.encoder_method import check_image_size
from fsbench.methods.families.episodic import LabelledEpisodes, TaskShape
from fsbench.methods.families.trainable import NetworkMethod, TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.datasets.labelled import LabelledImages
    from fsbench.methods.tasks.batch import Tasks
    from fsbench.methods.tasks.labelled import Fetch


@dataclass(frozen=True)
class MAMLSettings(TaskShape, TrainingSettings):
    steps: NonNegativeInt = 60_000
    tasks_per_step: PositiveInt = 4
    clip_value: NonNegativeFloat = 10.0  # bound on each gradient entry; 0 for none
    network: Literal["conv4", "conv5", "conv4-strided"] = "conv4"
    filters: PositiveInt = 32
    hidden_width: NonNegativeInt = 0  # a layer before the head; 0 for none
    head_init: Literal["xavier", "normal"] = "xavier"
    ink: bool = False  # read one channel, with strokes light on dark
    inner_steps: PositiveInt = 5
    inner_rate: PositiveFloat = 0.01
    first_order: bool = False
    adapt_norms: bool = False  # whether inner steps move the batch norms' shifts
    norm: Literal["query-batch", "support"] = "query-batch"  # whose statistics normalise the queries
    test_steps: NonNegativeInt = 10


CHARACTER_MAML = {"image_size": 28, "network": "conv4-strided", "ink": True, "clip_value": 0.0}
CPU_MAML = {"learning_rate": 3e-3, "warmup_steps": 20, "final_rate": 0.0}
SMOKE_MAML = {"steps": 10, "warmup_steps": 2, "tasks_per_step": 2, "test_steps": 2}


class MAMLMethod(NetworkMethod):
    fixed_ways = True
    adapts_with_labels = True
    test_settings = ("test_steps",)
    settings: Any

    def build(self) -> None:
        from torch import nn

        from fsbench.methods.networks.maml_network import MAMLNetwork

        settings = self.settings
        self.network = MAMLNetwork(
            channels=1 if settings.ink else 3,
            image_size=self.image_size,
            blocks=5 if settings.network == "conv5" else 4,
            filters=settings.filters,
            strided=settings.network == "conv4-strided",
            hidden=settings.hidden_width,
            ways=settings.ways_in_training(self.ways),
        )
        if settings.head_init == "normal":
            nn.init.normal_(self.network.head.weight)
        self.network.to(self.device)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.maml import classify

        return classify(self.network, self.settings, self._prepare(support), labels, self._prepare(query))

    def _prepare(self, images: Tensor) -> Tensor:
        from fsbench.methods.networks.maml_network import as_ink

        return as_ink(images) if self.settings.ink else images

    def _inputs(self, images: Images) -> Fetch:
        from fsbench.methods.runtime.pixels import PixelSource

        pixels = PixelSource.for_training(images, self.image_size, self.device)
        return lambda positions: self._prepare(pixels(positions))

    def _fit_on(self, tasks: Tasks, context: FitContext) -> None:
        from fsbench.methods.learners.maml import fit_maml

        fit_maml(self.network, tasks, self.settings, self.ways, context)

    @classmethod
    def _is_transductive(cls, settings: Any) -> bool:
        return bool(settings.norm == "query-batch")

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        check_image_size(settings.network, image_size)


class MAML(LabelledEpisodes, MAMLMethod):
    """Initial weights are trained on labelled tasks so that a few gradient steps solve a new one."""

    title = "MAML"
    citation = "Finn et al., Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks (2017)"
    departures = ("One model, trained on `train_shots`, serves every number of shots.",)
    Settings = MAMLSettings
    presets = {
        "characters": CHARACTER_MAML
        | {"filters": 64, "head_init": "normal", "tasks_per_step": 32, "train_queries": 1}
        | {"inner_steps": 1, "inner_rate": 0.4, "test_steps": 3},
        "cpu": CPU_MAML,
        "photos/cpu": {"image_size": 32, "train_queries": 3, "inner_steps": 1, "inner_rate": 0.05, "test_steps": 5},
        "characters/cpu": {"tasks_per_step": 8, "head_init": "xavier", "inner_rate": 0.1},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 800},
        "small": {"steps": 1500},
    }

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        from fsbench.methods.tasks.labelled import LabelledTasks

        self._fit_on(LabelledTasks(data.sizes, self._inputs(data.images)), context)
