"""The in-context learner: a transformer that reads the support set and names the query's class."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.methods.base import FitContext
from fsbench.methods.families.in_context import InContextSettings
from fsbench.methods.networks.context_transformer import ContextTransformer
from fsbench.methods.runtime.distributed import divided
from fsbench.methods.runtime.training import adam, train
from fsbench.methods.tasks.batch import TaskBatch

_TOKEN_VALUES_PER_PASS = 2**21


def build_transformer(settings: InContextSettings, ways: int, feature_width: int) -> ContextTransformer:
    return ContextTransformer(
        ways=ways,
        feature_width=feature_width,
        label_width=settings.label_width,
        layers=settings.layers,
        heads=settings.heads,
        mlp_width=settings.mlp_width,
        elmes=settings.class_table == "elmes",
        label_first=settings.label_first,
        standardise=settings.standardise_features,
        attention_gain=settings.attention_gain,
        label_gain=settings.label_gain,
    )


def fit_transformer(
    network: ContextTransformer,
    draw: Callable[[int, int, int, int], TaskBatch],
    settings: InContextSettings,
    context: FitContext,
) -> None:
    """`draw` is a task maker's, in features."""

    def loss_at(step: int) -> Tensor:
        shots = settings.train_shots[step % len(settings.train_shots)]
        ways = network.output_proj.out_features
        batch = draw(settings.tasks_per_step, ways, shots, settings.queries_per_task).to(context.device)
        logits = _divided_logits(network, batch)
        return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

    clip = partial(nn.utils.clip_grad_norm_, max_norm=settings.clip_norm) if settings.clip_norm else None
    train(network, loss_at, adam(network), settings, context, clip=clip)


def _divided_logits(network: ContextTransformer, batch: TaskBatch) -> Tensor:
    """[E,Q,N]. Each query is a sequence of its own, so processes can divide the tasks or their queries."""
    if len(batch.query) >= batch.query.shape[1]:
        return divided(network, batch.support, batch.support_labels, batch.query)

    def by_query(query: Tensor) -> Tensor:
        return network(batch.support, batch.support_labels, query.transpose(0, 1)).transpose(0, 1)

    return divided(by_query, batch.query.transpose(0, 1)).transpose(0, 1)


@torch.no_grad()
def classify(network: ContextTransformer, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Every query repeats its support set, so episodes go through a few at a time."""
    per_episode = query.shape[1] * (support.shape[1] + 1) * network.output_proj.in_features
    step = max(1, _TOKEN_VALUES_PER_PASS // per_episode)
    passes = zip(support.split(step), labels.split(step), query.split(step), strict=True)
    return torch.cat([network(*episodes) for episodes in passes])
