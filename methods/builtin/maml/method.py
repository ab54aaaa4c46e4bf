"""One learner, on three kinds of task."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.maml import spec
from fsbench.methods.builtin.maml.adaptation import Adaptation
from fsbench.methods.builtin.maml.network import MAMLNetwork, as_ink
from fsbench.methods.builtin.maml.umtra_tasks import AugmentedTasks
from fsbench.methods.builtin.maml.umtra_views import auto_augment_and_shift, drop_and_shift
from fsbench.methods.toolkit.heads import in_pieces
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.tasks.combining import MadeAhead
from fsbench.methods.toolkit.tasks.mixed import MixedTasks

_IMAGE_VALUES_PER_PASS = 2**17


@implements(spec.MAML)
class MAML(NetworkMethod):
    def build(self) -> None:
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

    def fit(self, data: Any, context: FitContext) -> None:
        settings, ways = self.settings, self.settings.ways_in_training(self.ways)
        tasks = context.tasks(ways, settings.train_shots, settings.train_queries, maker=self.task_maker(data, context))
        adaptation = Adaptation(self.network, settings, ways, settings.inner_steps)

        def loss(step: int) -> Tensor:
            return adaptation.meta_loss(tasks.draw(settings.tasks_per_step).changed(self.prepare))

        clip = partial(nn.utils.clip_grad_value_, clip_value=settings.clip_value) if settings.clip_value else None
        context.train(self.network, loss, clip=clip)

    def task_maker(self, data: Images, context: FitContext) -> TaskMaker | None:
        """None gives tasks of the true classes."""
        return None

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.prepare(support), self.prepare(query)
        adaptation = Adaptation(self.network, self.settings, int(labels.max()) + 1, self.settings.test_steps)
        step = max(1, _IMAGE_VALUES_PER_PASS // support[0].numel())
        return in_pieces(adaptation, step, support, labels, query)

    def prepare(self, images: Tensor) -> Tensor:
        """[...,C,H,W] -> the network's channels. Images that have them already are left alone."""
        return as_ink(images) if self.settings.ink and images.shape[-3] == 3 else images


@implements(spec.UMTRA)
class UMTRA(MAML):
    def task_maker(self, data: Images, context: FitContext | None = None) -> TaskMaker:
        augment = partial(auto_augment_and_shift, shift_share=self.settings.shift)
        if self.settings.ink:
            augment = partial(drop_and_shift, drop_chance=self.settings.drop_chance, shift_share=self.settings.shift)
        pixels = PixelSource.for_training(data, self.image_size, self.device)
        return AugmentedTasks(lambda count, ways: self.prepare(pixels.random_rows(count, ways)[1]), augment)

    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        return self.task_maker(data).draw(1, self.ways, 1, queries)


@implements(spec.CAMELU_MAML)
class CAMeLUMAML(MAML):
    def task_maker(self, data: Images, context: FitContext | None = None) -> TaskMaker:
        return MadeAhead(MixedTasks.of(data, self.image_size, self.settings), self.device)

    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        return self.task_maker(data).draw(1, self.ways, shots, queries)
