"""Cross-entropy on negative squared distances to the class means."""

from torch import Tensor
from torch.nn import functional

from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext, TaskMaker
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.protonet import spec
from fsbench.methods.toolkit.encoders import EncoderMethod
from fsbench.methods.toolkit.heads import nearest_centroid


@implements(spec.PROTONET)
class ProtoNet(EncoderMethod):
    settings: spec.ProtoNetSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        self.fit_on(None, context)

    def fit_on(self, maker: TaskMaker | None, context: FitContext) -> None:
        """Without a `maker`, the tasks are of the true classes."""
        settings = self.settings
        tasks = context.tasks(settings.train_ways, settings.train_shots, settings.train_queries, maker=maker)

        def loss(step: int) -> Tensor:
            batch = tasks.draw(settings.tasks_per_step).embedded(self.encoder)
            logits = self.classify(batch.support, batch.support_labels, batch.query)
            return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

        context.train(self.encoder, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_centroid(support, labels, query)
