"""Training CNAPs' adaptation networks around a frozen backbone."""

from torch import Tensor
from torch.nn import functional

from fsbench.core import distributed
from fsbench.methods.base import FitContext
from fsbench.methods.cnaps import CNAPsSettings
from fsbench.methods.networks.cnaps_network import CNAPsNetwork
from fsbench.methods.runtime.distributed import own_share
from fsbench.methods.runtime.training import adam, train
from fsbench.methods.tasks.batch import TaskBatch
from fsbench.methods.tasks.variable import VariableTasks

# The paper's tasks in a step. It stays with any other number, so that the penalty keeps its weight.
_LOSS_DIVISOR = 16


def task_loss(network: CNAPsNetwork, task: TaskBatch, settings: CNAPsSettings) -> Tensor:
    adaptation, support = network.read_support(task.support[0])
    query = network.features(task.query[0], adaptation)
    logits = network.classifier(support[None], task.support_labels, query[None])[0]
    summed = functional.cross_entropy(settings.logit_scale * logits, task.query_labels[0], reduction="sum")
    return summed / _LOSS_DIVISOR + settings.penalty * network.penalty()


def fit_cnaps(network: CNAPsNetwork, tasks: VariableTasks, settings: CNAPsSettings, context: FitContext) -> None:
    def loss_at(step: int) -> Tensor:
        """Gradients of all but the last task are taken here, so that memory holds one task at a time."""
        choices = [tasks.choose() for _ in range(settings.tasks_per_step)]
        own = own_share(len(choices))
        weight = 1 if len(own) == len(choices) else distributed.world_size()  # the processes' gradients are averaged

        def loss_of(number: int) -> Tensor:
            return weight * task_loss(network, tasks.make(*choices[number]).to(context.device), settings)

        earlier = 0.0
        for number in own[:-1]:
            loss = loss_of(number)
            loss.backward()
            earlier += loss.item()
        return loss_of(own[-1]) + earlier

    train(network, loss_at, adam(network), settings, context)
