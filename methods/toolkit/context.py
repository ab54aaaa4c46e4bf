"""The `FitContext` that the harness gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import LAST_STAGE, FitContext, TaskMaker, Tasks
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.toolkit import training
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.task_settings import MixSettings
from fsbench.methods.toolkit.tasks.combining import MadeAhead, Shuffled, by_dataset, embedded_afresh
from fsbench.methods.toolkit.tasks.labelled import LabelledTasks
from fsbench.methods.toolkit.tasks.mixed import MixedTasks

# The images in the bank of pseudo-tasks that `context.tasks` makes. With 0, every task is embedded afresh.
_BANK_IMAGES = {"smoke": 48, "quick": 2000, "small": 2000, "paper": 0}
_FEWEST_BANK_VIEWS, _BANK_QUERIES = 3, 4


@dataclass(frozen=True, kw_only=True)
class TrainingContext(FitContext):
    data: Images | LabelledImages
    settings: Any
    preset: str
    ways: int
    image_size: int
    frozen_backbone: Backbone | None
    draws_by_dataset: bool
    validate_each: training.Validate
    workers: int = 0

    # What happened, for the training report.
    stages: list[str] = field(default_factory=list)
    curve: list[tuple[int, float]] = field(default_factory=list)
    classes_left_out: set[str] = field(default_factory=set)
    _makers: dict[tuple[int, int, int], TaskMaker] = field(default_factory=dict)

    def validate(self) -> float:
        return fmean(self.validate_each(0, True))

    def tasks(
        self,
        ways: int | None = None,
        shots: int = 1,
        queries: int = 5,
        *,
        total_queries: int | None = None,
        maker: TaskMaker | None = None,
    ) -> Tasks:
        ways = self.ways if ways is None else ways
        total = ways * queries if total_queries is None else total_queries
        if ways < 2 or shots < 1 or total < 1:
            raise InputError("context.tasks needs at least 2 ways, 1 shot and 1 query.")
        shape = ways, shots, math.ceil(total / ways)
        if maker is None and shape not in self._makers:
            self._makers[shape] = self._maker(*shape)
        return Tasks(maker or self._makers[shape], ways, shots, total, self.device)

    def train(
        self,
        network: nn.Module,
        loss: Callable[[int], Tensor],
        *,
        optimiser: torch.optim.Optimizer | None = None,
        clip: Callable[[list[nn.Parameter]], Any] | None = None,
        settings: TrainingSettings | None = None,
        stage: str = LAST_STAGE,
    ) -> None:
        settings = settings or self.settings
        if not isinstance(settings, TrainingSettings):
            raise InputError("context.train needs the method's Settings to extend fsbench.TrainingSettings.")
        self.stages.append(stage)
        if self.stages.count(stage) > 1:  # or it would resume from the earlier stage's snapshot
            stage = f"{stage} {self.stages.count(stage)}"
        optimiser = optimiser or training.optimiser_for(network.to(self.device), settings)
        earlier = self.curve[-1][0] if self.curve else 0

        def validate(step: int, selects: bool) -> list[float]:
            return self.validate_each(earlier + step, selects)

        curve = training.train(
            network.to(self.device), loss, optimiser, clip, settings, stage, self, validate, self.workers
        )
        self.curve.extend((earlier + step, accuracy) for step, accuracy in curve)

    def leave_out(self, classes: Sequence[str]) -> None:
        if new := sorted(set(classes) - self.classes_left_out):
            logger.warning(f"Leaving out {len(new)} training classes that are too small for a task: {some(new)}.")
            self.classes_left_out.update(new)

    def _maker(self, ways: int, shots: int, queries: int) -> TaskMaker:
        parts: Any = self.data.parts if self.draws_by_dataset else [self.data]
        is_labelled = isinstance(self.data, LabelledImages)
        maker = by_dataset(
            [(self._labelled if is_labelled else self._mixed)(part, ways, shots, queries) for part in parts]
        )
        if self.frozen_backbone is None:
            return MadeAhead(maker, self.device)
        return maker if is_labelled or _BANK_IMAGES[self.preset] else embedded_afresh(maker, self.frozen_backbone)

    def _labelled(self, data: Any, ways: int, shots: int, queries: int) -> TaskMaker:
        usable = data.with_at_least(shots + queries)
        if len(usable.sizes) < ways:
            raise InputError(
                f"The training data has {len(usable.sizes)} classes of {shots + queries} images or more, but {ways} "
                "are needed for a task. Ask context.tasks for less, or train on other data."
            )
        self.leave_out(np.array(data.class_names)[data.sizes < shots + queries].tolist())
        if self.frozen_backbone:
            return LabelledTasks(usable.sizes, backbone_features(self.frozen_backbone, usable.images).__getitem__)
        pixels = PixelSource.for_training(usable.images, self.image_size, self.device)
        return LabelledTasks(usable.sizes, pixels.read_share)

    def _mixed(self, data: Any, ways: int, shots: int, queries: int) -> TaskMaker:
        if len(data) <= ways:
            raise InputError(f"The training data has {len(data)} images, but {ways + 1} are needed for a pseudo-task.")
        tasks = MixedTasks.of(data, self.image_size, MixSettings(), balanced=True)
        if self.frozen_backbone is None or not _BANK_IMAGES[self.preset]:
            return Shuffled(tasks)
        anchors, views = max(_BANK_IMAGES[self.preset], ways), max(shots, _FEWEST_BANK_VIEWS)
        return Shuffled(tasks.banked(self.frozen_backbone, anchors, views, _BANK_QUERIES, self.seed))
