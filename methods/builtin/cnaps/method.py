"""Training the adaptation networks around a frozen backbone, and scoring with them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.core import distributed
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext, TaskBatch
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.cnaps import spec
from fsbench.methods.builtin.cnaps.authors import describe_authors_checkpoint
from fsbench.methods.builtin.cnaps.network import Adaptation, CNAPsNetwork, StrippedNetwork
from fsbench.methods.toolkit.loading import to_unit_range
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.tasks.variable import VariableTasks
from fsbench.methods.toolkit.workers import ahead

# The paper's 16 tasks a step. It is fixed whatever `tasks_per_step` is, so that the penalty keeps its weight.
_LOSS_DIVISOR = 16


def task_loss(network: CNAPsNetwork, task: TaskBatch, settings: spec.CNAPsSettings) -> Tensor:
    adaptation, support = network.read_support(task.support[0])
    query = network.features(task.query[0], adaptation)
    logits = network.classifier(support[None], task.support_labels, query[None])[0]
    summed = functional.cross_entropy(settings.logit_scale * logits, task.query_labels[0], reduction="sum")
    return summed / _LOSS_DIVISOR + settings.penalty * network.penalty()


@implements(spec.CNAPS)
class CNAPs(NetworkMethod):
    settings: spec.CNAPsSettings
    authors_layout = staticmethod(describe_authors_checkpoint)

    def build(self) -> None:
        self.network = CNAPsNetwork(self.settings)
        if self.backbone:  # a checkpoint brings its own
            _, pretrained = self.backbone.extractor().get_submodule("network").children()
            own = self.network.backbone
            own.load_state_dict(own.state_dict() | pretrained.state_dict())

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        settings, network = self.settings, self.network
        tasks = VariableTasks.of(
            data, settings, PixelSource.for_training(data.images, self.image_size, self.device).read
        )

        def loss_at(step: int) -> Tensor:
            """Gradients of all but the last task are taken here, so that the device holds one task at a time."""
            own = ahead(tasks.draw_share, settings.tasks_per_step)
            # The processes' gradients are averaged.
            weight = 1 if len(own) == settings.tasks_per_step else distributed.world_size()

            def loss_of(task: TaskBatch) -> Tensor:
                on_device = task.changed(partial(to_unit_range, device=self.device)).to(self.device)
                return weight * task_loss(network, on_device, settings)

            earlier = 0.0
            for task in own[:-1]:
                loss = loss_of(task)
                loss.backward()
                earlier += loss.item()
            return loss_of(own[-1]) + earlier

        context.train(network, loss_at)

    @torch.no_grad()
    def adapt(self, images: Tensor) -> Adaptation:
        return self.network.adapt(images, self.settings.film)

    def embed(self, images: Tensor, state: Adaptation | None) -> Tensor:
        return self.network.features(images, state or self.network.default_adaptation())

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.network.classifier(support, labels, query)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if "film" in state:
            self.strip_to(self.network.default_adaptation())
        super().load_state_dict(state)

    def strip_to(self, state: Adaptation) -> None:
        self.network = StrippedNetwork(self.network, state)


@implements(spec.CNAP_CMF)
class CNAPCMF(CNAPs):
    """The gates come from its settings."""
