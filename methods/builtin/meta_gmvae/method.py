"""A VAE whose prior is a Gaussian mixture, fitted to each set by EM."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.contrastive.first_stage import learn_features
from fsbench.methods.builtin.meta_gmvae import spec
from fsbench.methods.builtin.meta_gmvae.mixture import (
    class_posteriors,
    fit_mixture,
    log_joint,
    sample_latents,
    semi_supervised_em,
)
from fsbench.methods.builtin.meta_gmvae.network import FeatureScaler, feature_decoder, pixel_decoder, set_posterior
from fsbench.methods.toolkit.encoders import EncoderMethod
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.seeding import distinct_rows


class MixtureVAE(NetworkMethod):
    """What follows the features, wherever they come from."""

    settings: spec.MetaGMVAESettings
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


@implements(spec.META_GMVAE)
class MetaGMVAE(MixtureVAE, EncoderMethod):
    def build(self) -> None:
        if self.settings.on_backbone:  # only the built-in record changes its class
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


@implements(spec.META_GMVAE.variant({"on_backbone": True}))
class MetaGMVAEOnBackbone(MixtureVAE):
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
