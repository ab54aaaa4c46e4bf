"""Gaussian mixtures over a set's latents, fitted by EM."""

import math

import torch
from torch import Tensor

from fsbench.methods.toolkit.heads import class_means, one_hot, squared_distances
from fsbench.methods.toolkit.seeding import distinct_rows

_SMALLEST = 1e-6  # keeps an emptied component's mean and a collapsed variance finite


def sample_latents(posterior: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """Means and log-variances [E,M,2L] -> latents [E,M*samples,L] and their log-densities [E,M*samples]."""
    mean, log_variance = posterior.repeat_interleave(samples, dim=1).chunk(2, dim=-1)
    noise = torch.randn_like(mean)
    log_density = -(noise.square() + log_variance + math.log(2 * math.pi)).sum(dim=-1) / 2
    return mean + noise * (log_variance / 2).exp(), log_density


def log_joint(latents: Tensor, means: Tensor, log_weights: Tensor) -> Tensor:
    """log p(latent, component) [E,M,N] under unit-variance Gaussians with means [E,N,L] and weights [E,1,N]."""
    return log_weights - (squared_distances(latents, means) + latents.shape[-1] * math.log(2 * math.pi)) / 2


@torch.no_grad()
def fit_mixture(latents: Tensor, components: int, rounds: int) -> tuple[Tensor, Tensor]:
    """EM on each set of latents [E,M,L], started from random members -> means and log-weights."""
    sets, size, _ = latents.shape
    means = latents[torch.arange(sets)[:, None], distinct_rows(sets, components, size)]
    log_weights = latents.new_full((sets, 1, components), -math.log(components))
    for _ in range(rounds):
        shares = log_joint(latents, means, log_weights).softmax(dim=-1)
        counts = shares.sum(dim=1, keepdim=True).clamp(min=_SMALLEST)
        means, log_weights = shares.mT @ latents / counts.mT, (counts / size).log()
    return means, log_weights


def semi_supervised_em(support: Tensor, labels: Tensor, query: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """Class means and diagonal variances [E,N,L]. Supports keep their labels; E-steps use unit variance."""
    means = class_means(support, labels)
    variances = torch.ones_like(means)
    latents = torch.cat([support, query], dim=1)
    for _ in range(rounds):
        shares = torch.cat([one_hot(labels, support), (-squared_distances(query, means) / 2).softmax(dim=-1)], dim=1)
        shares = (shares / shares.sum(dim=1, keepdim=True)).mT
        means = shares @ latents
        variances = (shares @ latents.square() - means.square()).clamp(min=_SMALLEST)
    return means, variances


def class_posteriors(latents: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """latents [E,M,L] -> probabilities [E,M,N] under equal class weights."""
    precision = 1 / variances
    distances = latents.square() @ precision.mT - 2 * latents @ (means * precision).mT
    return (-(distances + (means.square() * precision + variances.log()).sum(dim=-1)[:, None]) / 2).softmax(dim=-1)
