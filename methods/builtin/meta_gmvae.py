"""Meta-GMVAE (Lee et al., 2021): a VAE whose prior is a Gaussian mixture, which EM fits to each set."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import Traits, Width
from fsbench.methods.builtin.contrastive import learn_features
from fsbench.methods.builtin.from_scratch import EncoderMethod
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.heads import class_means, one_hot, squared_distances
from fsbench.methods.toolkit.seeding import distinct_rows
from fsbench.methods.toolkit.settings import BatchSize, Each, EncoderSettings, LoopSettings, scaled_down

_SMALLEST = 1e-6  # keeps an emptied component's mean and a collapsed variance finite
WIDTH = 256
_HEADS = 4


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


class MixtureVAE(NetworkMethod):
    """What follows the features, wherever they come from."""

    settings: "MetaGMVAESettings"
    posterior: nn.Module

    def fit_on(
        self,
        draw: Callable[[int, int], Tensor],
        count: int,
        encoder: nn.Module,
        decoder: nn.Module,
        context: FitContext,
    ) -> None:
        """`draw(sets, size)` gives sets of the `count` training images, as pixels or as features."""
        settings, pixels = self.settings, self.settings.reconstruct == "pixels"
        learner = nn.ModuleList([encoder, self.posterior, decoder]).to(memory_format=torch.channels_last)

        def loss(step: int) -> Tensor:
            shape = settings.sets_per_step, min(settings.set_size, count)
            inputs = draw(*shape).flatten(0, 1).to(context.device)
            latents, log_density = sample_latents(self.posterior(encoder(inputs).unflatten(0, shape)), settings.samples)
            mixture = fit_mixture(latents, settings.components, settings.em_rounds)
            divergence = (log_density - log_joint(latents, *mixture).logsumexp(dim=-1)).mean()

            targets = (inputs.mean(dim=1).flatten(1) if pixels else inputs).repeat_interleave(settings.samples, dim=0)
            error = functional.binary_cross_entropy_with_logits if pixels else functional.mse_loss
            reconstruction = error(decoder(latents.flatten(0, 1)), targets, reduction="sum") / len(targets)
            return reconstruction + divergence

        context.train(learner, loss)

    def fit_on_features(self, features: Tensor, decoder: nn.Module, context: FitContext) -> None:
        count = len(features)
        self.fit_on(
            lambda sets, size: features[distinct_rows(sets, size, count)], count, nn.Identity(), decoder, context
        )

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        samples = self.settings.test_samples
        latents = sample_latents(self.posterior(torch.cat([support, query], dim=1)), samples)[0]
        supports, queries = latents.split([support.shape[1] * samples, query.shape[1] * samples], dim=1)
        mixture = semi_supervised_em(
            supports, labels.repeat_interleave(samples, dim=1), queries, self.settings.test_em_rounds
        )
        return class_posteriors(queries, *mixture).unflatten(1, (-1, samples)).mean(dim=2)


class SetAttention(nn.Module):
    """[E,M,D] -> [E,M,256]: each member of a set attends to all of them."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.projections = nn.Linear(inputs, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, members: Tensor) -> Tensor:
        query, key, value = self.projections(members).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = query + functional.scaled_dot_product_attention(query, key, value, scale=1 / math.sqrt(WIDTH))
        attended = attended.transpose(1, 2).flatten(2)
        return attended + self.output(attended).relu()


class FeatureScaler(nn.Module):
    """Centres a backbone's features [...,D], and gives their entries the root mean square `scale`."""

    mean: Tensor

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.length = scale * math.sqrt(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return self.length * functional.normalize(features - self.mean, dim=-1)


def set_posterior(feature_width: int, latent_width: int) -> nn.Module:
    """Features [E,M,D] -> each member's latent mean and log-variance, side by side [E,M,2L]."""
    return nn.Sequential(SetAttention(feature_width), SetAttention(WIDTH), nn.Linear(WIDTH, 2 * latent_width))


def pixel_decoder(latent_width: int) -> nn.Module:
    """[B,L] -> logits [B,784] of a 28-pixel grey image."""
    layers: list[nn.Module] = []
    for inputs in (latent_width, WIDTH, WIDTH):
        layers += [nn.Linear(inputs, WIDTH), nn.ELU()]
    layers.append(nn.Unflatten(1, (64, 2, 2)))
    for kernel in (4, 3, 4):
        layers += [nn.ConvTranspose2d(64, 64, kernel, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Flatten())


def feature_decoder(latent_width: int, feature_width: int, signed: bool = False) -> nn.Module:
    """[B,L] -> features [B,D]. It ends with a ReLU, unless they are `signed`."""
    widths = ((latent_width, 512), (512, 512), (512, feature_width))
    layers = [layer for inputs, outputs in widths for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(*(layers[:-1] if signed else layers))


@dataclass(frozen=True)
class MetaGMVAESettings(EncoderSettings):
    steps: NonNegativeInt = 15_000
    learning_rate: PositiveFloat = 1e-4
    validate_every: NonNegativeInt = 1000
    keep_best: bool = True
    weight_decay: NonNegativeFloat = 0.05
    reconstruct: Literal["features", "pixels"] = "features"  # features come from a SimCLR stage, then frozen
    simclr_recipe: Literal["meta-gmvae", "photos", "characters"] = "meta-gmvae"  # the last two are `simclr`'s
    simclr_steps: NonNegativeInt = 30_000
    simclr_batch_size: BatchSize = 512
    simclr_cycling: bool = True  # the authors' cycling cosine, in place of the recipe's schedule
    on_backbone: bool = False  # model the frozen --backbone's features, and train no encoder
    feature_scale: PositiveFloat = 1.0  # of those features; it weighs reconstruction against the prior
    latent_width: Width = 32
    samples: PositiveInt = 256  # latents drawn for each training image
    sets_per_step: PositiveInt = 16
    set_size: BatchSize = 5
    components: PositiveInt = 5
    em_rounds: NonNegativeInt = 10
    test_samples: PositiveInt = 256
    test_em_rounds: NonNegativeInt = 10

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = replace(super().traits(declared, ways), least_images=max(2, self.components), needed_for="a set")
        return replace(traits, encoder=None) if self.on_backbone else traits

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        if self.on_backbone:  # `network` is not built, so it sets no least image size
            LoopSettings.check(self, ways, image_size, backbone)
        else:
            super().check(ways, image_size, backbone)
        if self.reconstruct == "pixels" and self.on_backbone:
            raise InputError("on_backbone models features. Add --set reconstruct=features.")
        if self.reconstruct == "pixels" and image_size != 28:
            raise InputError(
                "Its pixel decoder makes 28-pixel images. Use --image-size 28, or --set reconstruct=features."
            )
        if self.components > self.set_size * self.samples:
            raise InputError("A set has fewer latents than `components`. Raise set_size or samples.")


class MetaGMVAE(MixtureVAE, EncoderMethod):
    """A set-level VAE with a Gaussian-mixture prior, which EM fits to each episode."""

    title = "Meta-GMVAE"
    citation = (
        "Lee et al., Meta-GMVAE: Mixture of Gaussian VAE for Unsupervised Meta-Learning (2021), "
        "https://openreview.net/forum?id=wS0UFjsNYjn"
    )
    departures = (
        "One model serves all shots. `paper` chooses its weights on 1-shot validation; the others use the last.",
        "On characters only `paper` reconstructs pixels. The scaled-down presets use the paper's two-stage form "
        "for photos (SimCLR features, then the VAE), which learns far sooner; see reconstruct.",
        "The SimCLR stage's head has a batch norm, and its views are cut from images already squashed to size.",
        "With simclr_cycling, SimCLR's rate has the cycles that the authors' code gives on miniImageNet, on any data. "
        "In their code a cycle's length depends on the number of images.",
        "on_backbone=true is the form in the CAMeLU paper's tables. There the features are an ImageNet SimCLR's, "
        "through a tuned projection. Here they are --backbone's, centred and rescaled (feature_scale).",
    )
    transductive = True
    Settings = MetaGMVAESettings
    test_settings = ("test_samples", "test_em_rounds")
    setting_variants = {"on_backbone": lambda: MetaGMVAEOnBackbone}

    def build(self) -> None:
        if self.settings.on_backbone:  # a subclass inherits no variant
            raise InputError("With on_backbone, extend MetaGMVAEOnBackbone in place of MetaGMVAE.")
        super().build()
        self.posterior = self.network["posterior"] = set_posterior(self.encoder.width, self.settings.latent_width)

    def fit(self, data: Images, context: FitContext) -> None:
        settings, images, width = self.settings, self.pixels(data), self.settings.latent_width
        if settings.reconstruct == "pixels":
            self.fit_on(
                lambda *shape: images.random_rows(*shape)[1], len(data), self.encoder, pixel_decoder(width), context
            )
            return
        stage = settings.simclr_recipe, settings.simclr_steps, settings.simclr_batch_size
        features = learn_features(self.encoder, images, *stage, context, cycling=settings.simclr_cycling)
        self.fit_on_features(features, feature_decoder(width, self.encoder.width), context)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 500, 2000),
        learning_rate=1e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        validate_every=0,
        keep_best=False,
        weight_decay=0.0,
        network="conv4",
        simclr_recipe="photos",
        simclr_steps=Each(4, 150, 500),
        simclr_batch_size=Each(32, 128, 128),
        simclr_cycling=False,
        samples=8,
        test_samples=32,
    )
    character_presets = scaled_down(image_size=28, network="conv4-grey-ceil", simclr_recipe="characters") | {
        "paper": {
            "image_size": 28,
            "steps": 60_000,
            "learning_rate": 1e-3,
            "weight_decay": 1e-6,
            "network": "conv4-grey-ceil",
            "reconstruct": "pixels",
            "simclr_cycling": False,
            "latent_width": 64,
            "samples": 32,
            "sets_per_step": 4,
            "set_size": 200,
            "test_samples": 32,
        }
    }


class MetaGMVAEOnBackbone(MixtureVAE):
    """Under `on_backbone`, it models the frozen backbone's features."""

    title, citation, departures = MetaGMVAE.title, MetaGMVAE.citation, MetaGMVAE.departures
    Settings, test_settings = MetaGMVAE.Settings, MetaGMVAE.test_settings
    presets, character_presets = MetaGMVAE.presets, MetaGMVAE.character_presets
    frozen_backbone = transductive = True
    pretrained_on = ()

    def build(self) -> None:
        self.standardise = FeatureScaler(self.backbone.width, self.settings.feature_scale)
        self.posterior = set_posterior(self.backbone.width, self.settings.latent_width)
        self.network = nn.ModuleDict({"standardise": self.standardise, "posterior": self.posterior})

    def fit(self, data: Images, context: FitContext) -> None:
        features = backbone_features(self.backbone, data)
        self.standardise.mean.copy_(features.mean(dim=0))
        decoder = feature_decoder(self.settings.latent_width, self.backbone.width, signed=True)
        self.fit_on_features(self.standardise(features.to(self.device)).cpu(), decoder, context)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return super().classify(self.standardise(support), labels, self.standardise(query))
