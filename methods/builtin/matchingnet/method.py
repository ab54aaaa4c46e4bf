"""Attention over the support, trained on Meta-Dataset's tasks."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.matchingnet import spec
from fsbench.methods.toolkit.encoders import EncoderMethod
from fsbench.methods.toolkit.heads import one_hot
from fsbench.methods.toolkit.loading import from_shares
from fsbench.methods.toolkit.tasks.variable import VariableTasks
from fsbench.methods.toolkit.workers import ahead


@implements(spec.MATCHINGNET)
class MatchingNet(EncoderMethod):
    settings: spec.MatchingSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        tasks = VariableTasks.of(data, self.settings, self.pixels(data.images).read_share)

        def loss(step: int) -> Tensor:
            task = ahead(tasks.draw).changed(partial(from_shares, device=self.device))
            task = task.to(self.device).embedded(self.encoder)
            log_shares = self.classify(task.support, task.support_labels, task.query)
            return functional.nll_loss(log_shares[0], task.query_labels[0])

        context.train(self.encoder, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """The log of each class's share of a softmax over the similarities to the support images."""
        query = functional.normalize(query, dim=-1) if self.settings.unit_query else query
        attention = (query @ functional.normalize(support, dim=-1).mT).log_softmax(dim=-1)
        return (attention[..., None] + one_hot(labels, support).log()[:, None]).logsumexp(dim=2)
