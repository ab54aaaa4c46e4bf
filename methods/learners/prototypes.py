"""The ProtoNet learner: cross-entropy on negative squared distances to the class means."""

from torch import Tensor, nn
from torch.nn import functional

from fsbench.methods.base import FitContext
from fsbench.methods.learners.heads import nearest_centroid
from fsbench.methods.protonet import ProtoNetSettings
from fsbench.methods.runtime.training import optimiser_for, train
from fsbench.methods.tasks.batch import Tasks


def fit_prototypes(encoder: nn.Module, tasks: Tasks, settings: ProtoNetSettings, context: FitContext) -> None:
    def loss_at(step: int) -> Tensor:
        batch = tasks.draw(*settings.draw_arguments(settings.train_ways)).to(context.device).embedded(encoder)
        logits = nearest_centroid(batch.support, batch.support_labels, batch.query)
        return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

    train(encoder, loss_at, optimiser_for(encoder, settings), settings, context)
