"""A VAE whose prior is a Gaussian mixture, fitted to each set by EM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.images import Images
from fsbench.methods.api.context import FitContext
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
from fsbench.methods.builtin.meta_gmvae.network import feature_decoder, pixel_decoder, set_posterior
from fsbench.methods.toolkit.encoders import EncoderMethod
from fsbench.methods.toolkit.pixels import distinct_rows


@implements(spec.META_GMVAE)
class MetaGMVAE(EncoderMethod):
    settings: spec.MetaGMVAESettings

    def build(self) -> None:
        super().build()
        self.posterior = self.network["posterior"] = set_posterior(self.encoder.width, self.settings.latent_width)

    def fit(self, data: Images, context: FitContext) -> None:
        settings, images = self.settings, self.pixels(data)
        pixels, width = settings.reconstruct == "pixels", settings.latent_width
        encoder: nn.Module = self.encoder
        if not pixels:
            stage = settings.simclr_recipe, settings.simclr_steps, settings.simclr_batch_size
            features = learn_features(self.encoder, images, *stage, context, cycling=settings.simclr_cycling)
            encoder = nn.Identity()
        decoder = pixel_decoder(width) if pixels else feature_decoder(width, self.encoder.width)
        learner = nn.ModuleList([encoder, self.posterior, decoder]).to(memory_format=torch.channels_last)

        def loss(step: int) -> Tensor:
            shape = settings.sets_per_step, min(settings.set_size, len(data))
            sets = images.random_rows(*shape)[1] if pixels else features[distinct_rows(*shape, len(data))]
            inputs = sets.flatten(0, 1).to(context.device)
            latents, log_density = sample_latents(self.posterior(encoder(inputs).unflatten(0, shape)), settings.samples)
            mixture = fit_mixture(latents, settings.components, settings.em_rounds)
            divergence = (log_density - log_joint(latents, *mixture).logsumexp(dim=-1)).mean()

            targets = (inputs.mean(dim=1).flatten(1) if pixels else inputs).repeat_interleave(settings.samples, dim=0)
            error = functional.binary_cross_entropy_with_logits if pixels else functional.mse_loss
            reconstruction = error(decoder(latents.flatten(0, 1)), targets, reduction="sum") / len(targets)
            return reconstruction + divergence

        context.train(learner, loss)

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        samples = self.settings.test_samples
        latents = sample_latents(self.posterior(torch.cat([support, query], dim=1)), samples)[0]
        supports, queries = latents.split([support.shape[1] * samples, query.shape[1] * samples], dim=1)
        mixture = semi_supervised_em(
            supports, labels.repeat_interleave(samples, dim=1), queries, self.settings.test_em_rounds
        )
        return class_posteriors(queries, *mixture).unflatten(1, (-1, samples)).mean(dim=2)
