"""The Meta-GMVAE learner: a VAE whose prior is a Gaussian mixture, fitted to each set by EM."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.methods.base import FitContext
from fsbench.methods.learners.heads import class_means, one_hot, squared_distances
from fsbench.methods.meta_gmvae import MetaGMVAESettings
from fsbench.methods.networks.set_vae import feature_decoder, pixel_decoder
from fsbench.methods.runtime.pixels import distinct_rows
from fsbench.methods.runtime.training import optimiser_for, train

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


@torch.no_grad()
def classify(
    posterior: nn.Module, settings: MetaGMVAESettings, support: Tensor, labels: Tensor, query: Tensor
) -> Tensor:
    samples = settings.test_samples
    latents = sample_latents(posterior(torch.cat([support, query], dim=1)), samples)[0]
    supports, queries = latents.split([support.shape[1] * samples, query.shape[1] * samples], dim=1)
    mixture = semi_supervised_em(supports, labels.repeat_interleave(samples, dim=1), queries, settings.test_em_rounds)
    return class_posteriors(queries, *mixture).unflatten(1, (-1, samples)).mean(dim=2)


def fit_gmvae(
    encoder: nn.Module,
    posterior: nn.Module,
    fetch: Callable[[Tensor], Tensor],
    population: int,
    settings: MetaGMVAESettings,
    context: FitContext,
) -> None:
    """`fetch` gives the images that `encoder` reads, or fixed features if that is what is reconstructed."""
    pixels = settings.reconstruct == "pixels"
    width = settings.latent_width
    decoder = pixel_decoder(width) if pixels else feature_decoder(width, fetch(torch.tensor([0])).shape[1])
    learner = nn.ModuleList([encoder, posterior, decoder]).to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_at(step: int) -> Tensor:
        members = distinct_rows(settings.sets_per_step, min(settings.set_size, population), population)
        inputs = fetch(members.flatten()).to(context.device)
        latents, log_density = sample_latents(posterior(encoder(inputs).unflatten(0, members.shape)), settings.samples)
        mixture = fit_mixture(latents, settings.components, settings.em_rounds)
        divergence = (log_density - log_joint(latents, *mixture).logsumexp(dim=-1)).mean()

        targets = (inputs.mean(dim=1).flatten(1) if pixels else inputs).repeat_interleave(settings.samples, dim=0)
        error = functional.binary_cross_entropy_with_logits if pixels else functional.mse_loss
        reconstruction = error(decoder(latents.flatten(0, 1)), targets, reduction="sum") / len(targets)
        return reconstruction + divergence

    train(learner, loss_at, optimiser_for(learner, settings), settings, context)
