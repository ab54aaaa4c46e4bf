"""MAML against learn2learn's, and CAMeLU against a forward pass that shares nothing."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import learn2learn
import numpy as np
import torch
from timing import Race, in_turns
from torch import Tensor, nn
from torch.nn import functional

from fsbench.evaluate import shared_features
from fsbench.loaded import LoadedModel
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.maml import Adaptation
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.tasks.drawn import LabelledTasks
from fsbench.methods.toolkit.training import optimiser_for
from fsbench.options import Options
from fsbench.plan.jobs import plan_jobs
from fsbench.training import load

CPU = torch.device("cpu")
WAYS = 5
MAML_STEPS = 10


def maml(data: str, work: Path) -> list[Race]:
    """The MAML paper's Omniglot recipe: 32 one-shot tasks a step, one inner step, a strided Conv4 of 64 filters.

    Both start from the same weights and take the same tasks. The peer has torch's own batch norm, which is faster.
    """
    keywords = {"dataset": "omniglot", "data": data, "preset": "paper", "set": ["adapt_norms=true", "head_init=xavier"]}
    model = plan_jobs(Options.parse(method="maml", **keywords))[0].model
    method, labelled = LoadedModel.build(model, 0, CPU).method, model.training.view(model.spec, model.traits)[0]
    settings, pixels = method.settings, PixelSource.for_training(labelled.images, model.image_size, CPU)
    tasks = LabelledTasks(labelled.sizes, lambda positions: method.prepare(pixels(positions)))
    shape = WAYS, settings.train_shots, WAYS * settings.train_queries
    with seeded(0):
        batches = [tasks.draw(settings.tasks_per_step, *shape) for _ in range(MAML_STEPS)]

    def train(network: nn.Module, logits_with_gradient: Callable[[TaskBatch], Tensor]) -> float:
        optimiser, hits = optimiser_for(network, settings), []
        for batch in batches:
            hits.append(logits_with_gradient(batch).argmax(dim=-1) == batch.query_labels)
            optimiser.step()
            optimiser.zero_grad()
        return 100 * torch.cat(hits).float().mean().item()

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return WAYS * functional.cross_entropy(logits, labels)

    def ours() -> float:
        network = copy.deepcopy(method.network)

        def step(batch: TaskBatch) -> Tensor:
            logits = Adaptation(network, settings, WAYS, 1)(batch.support, batch.support_labels, batch.query)
            loss(logits.flatten(0, 1), batch.query_labels.flatten()).backward()
            return logits

        return train(network, step)

    def theirs() -> float:
        network = learn2learn.algorithms.MAML(_in_torchs_layers(method.network), settings.inner_rate, allow_nograd=True)

        def step(batch: TaskBatch) -> Tensor:
            logits = []
            for support, labels, query, query_labels in zip(*vars(batch).values(), strict=True):
                learner = network.clone()
                learner.adapt(loss(learner(support), labels))
                logits.append(learner(query))
                (loss(logits[-1], query_labels) / settings.tasks_per_step).backward()
            return torch.stack(logits)

        return train(network, step)

    seconds, mine, peers = in_turns(ours, theirs, 5)
    return [Race(f"maml, {MAML_STEPS * settings.tasks_per_step} tasks", seconds, (mine, peers), abs(mine - peers) < 1)]


def _in_torchs_layers(network: Any) -> nn.Module:
    layers: list[nn.Module] = []
    for convolution in copy.deepcopy(network.convolutions):
        norm = nn.BatchNorm2d(convolution.out_channels, eps=1e-3, track_running_stats=False)
        norm.weight.requires_grad_(False)
        layers += [convolution, norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), copy.deepcopy(network.head))


@torch.no_grad()
def camelu(data: str, work: Path) -> list[Race]:
    """The `small` transformer on CUB's cached features. Its speed does not depend on how long it was trained."""
    keywords = {"dataset": "cub", "data": data, "preset": "small", "train_on": "mini-imagenet", "episodes": 100}
    jobs = plan_jobs(Options.parse(method="camelu", no_control=True, set=["steps=100", "bank_images=100"], **keywords))
    with torch.enable_grad():
        instance = load(jobs[0].model, 0, CPU)
    return [_camelu_on(instance, job.episode_set.episodes) for job in jobs]


def _camelu_on(instance: LoadedModel, episodes: Any) -> Race:
    (batch,), used = episodes.batches(), episodes.used_images
    features = shared_features(instance, episodes.data.images, used)
    support, query = (features[np.searchsorted(used, positions)] for positions in (batch.support, batch.query))
    labels, network = torch.tensor(batch.support_labels), instance.method.network

    def plain(episode: int) -> Tensor:
        """An episode's queries are one batch of whole sequences, through torch's own attention."""
        one = slice(episode, episode + 1)
        queries, supports = network.tokens(network.reduced(support[one]), labels[one], network.reduced(query[one]))
        tokens = torch.cat([queries.transpose(0, 1), supports.expand(queries.shape[1], -1, -1)], dim=1)
        for block in network.encoder.layers.values():
            normed = block.ln_1(tokens)
            tokens = tokens + block.self_attention(normed, normed, normed, need_weights=False)[0]
            tokens = tokens + block.mlp(block.ln_2(tokens))
        return network.output_proj(network.encoder.ln(tokens[:, 0]))

    seconds, *logits = in_turns(
        lambda: instance.method.classify(support, labels, query),
        lambda: torch.stack([*map(plain, range(len(batch)))]),
        5,
    )
    mine, peers = (100 * float((found.argmax(dim=-1).numpy() == batch.query_labels).mean()) for found in logits)
    return Race(f"camelu, {episodes.sampler.shots} shots", seconds, (mine, peers), torch.allclose(*logits, atol=1e-3))
