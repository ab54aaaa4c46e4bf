from itertools import pairwise

import pytest
import torch
from torch.distributions import Normal

from fsbench.core.errors import InputError
from fsbench.methods.builtin import meta_gmvae
from fsbench.methods.builtin.meta_gmvae import MetaGMVAE, SetAttention, set_posterior
from fsbench.methods.toolkit import training
from fsbench.methods.toolkit.heads import nearest_centroid
from fsbench.methods.toolkit.seeding import seeded
from helpers import cli, cli_rows, fit_on, instance_of, random_episode, split_of


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0):
        yield


def test_encoding_is_permutation_equivariant_yet_depends_on_the_other_members():
    posterior, members, order = set_posterior(16, 4), torch.randn(1, 9, 16), torch.randperm(9)
    torch.testing.assert_close(posterior(members[:, order]), posterior(members)[:, order])
    changed = torch.cat([members[:, :-1], 5 * torch.randn(1, 1, 16)], dim=1)
    assert not torch.allclose(posterior(changed)[:, 0], posterior(members)[:, 0], atol=1e-3)


def test_set_attention_follows_its_formula():
    block, members = SetAttention(16), 3 * torch.randn(1, 5, 16)
    query, key, value = (part.chunk(4, dim=1) for part in block.projections(members[0]).chunk(3, dim=1))
    attended = torch.cat(
        [q + (q @ k.T / 16).softmax(dim=1) @ v for q, k, v in zip(query, key, value, strict=True)], dim=1
    )
    torch.testing.assert_close(block(members)[0], attended + block.output(attended).relu())


def test_training_em_never_lowers_the_likelihood():
    latents, likelihoods = 2 * torch.randn(3, 60, 4).double(), []
    for rounds in range(11):
        with seeded(1):
            likelihoods.append(
                meta_gmvae.log_joint(latents, *meta_gmvae.fit_mixture(latents, 5, rounds)).logsumexp(-1).mean(-1)
            )
    assert all((later > earlier).all() for earlier, later in pairwise(likelihoods))


def test_densities_agree_with_torchs_distributions():
    posterior = torch.randn(2, 3, 8)
    latents, log_density = meta_gmvae.sample_latents(posterior, 1)
    torch.testing.assert_close(
        log_density, Normal(posterior[..., :4], (posterior[..., 4:] / 2).exp()).log_prob(latents).sum(-1)
    )
    means, variances = torch.randn(2, 5, 4), torch.rand(2, 5, 4) + 0.5
    unit, scaled = (
        Normal(means[:, None], s).log_prob(latents[:, :, None]).sum(-1) for s in (1.0, variances[:, None].sqrt())
    )
    torch.testing.assert_close(meta_gmvae.log_joint(latents, means, torch.zeros(2, 1, 5)), unit)
    torch.testing.assert_close(meta_gmvae.class_posteriors(latents, means, variances), scaled.softmax(-1))


def test_zero_test_rounds_give_nearest_prototype_posteriors():
    support, labels, query = random_episode([4])
    posteriors = meta_gmvae.class_posteriors(query, *meta_gmvae.semi_supervised_em(support, labels, query, 0))
    torch.testing.assert_close(posteriors, (nearest_centroid(support, labels, query) / 2).softmax(dim=-1))


def test_queries_move_the_means_and_supports_keep_their_labels():
    support, labels = torch.tensor([[[0.0], [100.0]]]), torch.tensor([[0, 1]])
    means, variances = meta_gmvae.semi_supervised_em(support, labels, torch.tensor([[[2.0], [4.0], [96.0]]]), 10)
    assert means.flatten().tolist() == pytest.approx([2, 98])
    assert variances.flatten().tolist() == pytest.approx([8 / 3, 4], rel=1e-3)


def test_simclrs_rate_in_the_paper_preset_is_torchs_cosine_advanced_once_an_epoch(monkeypatch, tmp_path):
    optimiser, batches = torch.optim.SGD([torch.zeros(1)], lr=1e-3), 38_400 // 512
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=batches), []
    for epoch in range(400):
        expected += cosine.get_last_lr() * batches
        optimiser.step()
        if epoch >= 10:
            cosine.step()

    stages = []

    def note_rates(network, loss, optimiser, clip, settings, *_):
        peak = optimiser.param_groups[0]["lr"]
        stages.append([peak * settings.rate_share(step) for step in range(settings.steps)])
        return []

    monkeypatch.setattr(training, "train", note_rates)
    on_photos = vars(meta_gmvae.MetaGMVAESettings())
    instance = instance_of("meta-gmvae", preset="paper", image_size=32, set=on_photos)
    fit_on(instance, split_of("glyphs").data.images.select(range(8)), tmp_path)
    assert stages[0] == pytest.approx(expected, abs=1e-12)
    assert set(stages[1]) == {1e-4}


def test_on_a_backbone_it_is_a_frozen_backbone_method_with_a_control_and_a_checkpoint():
    options = ["--method", "meta-gmvae", "--preset", "smoke"]
    scoring = [*options, "--dataset", "digits", "--shots", 5, "--episodes", 4]
    cli("train", *options, "--set", "on_backbone=true", "--output", "vae.safetensors")
    own, control = cli_rows("run", *scoring, "--set", "on_backbone=true", "--train-on", "glyphs")
    loaded, _ = cli_rows("run", *scoring, "--checkpoint", "vae.safetensors", "--results", "loaded")
    assert control["method"] == "simpleshot" and own["backbone"] == control["backbone"] == loaded["backbone"] != ""
    assert own["accuracy"] == loaded["accuracy"] and "ImageNet-1k" in own["leakage_reason"]
    assert "holds no backbone" in cli("run", "--method", "centroid", "--backbone", "vae.safetensors").stderr


def test_a_subclass_cannot_claim_a_backbone_that_it_does_not_read():
    class Mine(MetaGMVAE):
        pass

    with pytest.raises(InputError, match="extend MetaGMVAEOnBackbone"):
        instance_of(Mine, set={"on_backbone": True})
