"""PsCo, SimCLR and SwAV, and their views."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from torchvision import models

import fsbench
from fsbench.methods.builtin.contrastive import SwAVLearner, nt_xent
from fsbench.methods.builtin.from_scratch import sinkhorn
from fsbench.methods.builtin.psco import PsCoHeads, PsCoLearner, pseudo_task_loss
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.settings import ViewSettings
from fsbench.methods.toolkit.views import mask_patches, weak_view
from helpers import built, random_episode, same_weights, snapshot, trained


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0):
        yield


def test_sinkhorn_rows_sum_to_one_and_columns_are_more_even_than_softmaxs():
    scores = normalize(torch.randn(64, 8) + 1) @ normalize(torch.randn(32, 8)).T
    plan = sinkhorn(scores, 0.05, 3)
    torch.testing.assert_close(plan.sum(dim=1), torch.ones(64))
    assert plan.sum(dim=0).std() < 0.3 * (scores / 0.05).softmax(dim=1).sum(dim=0).std()


def test_sinkhorn_is_the_alternating_normalisation_that_starts_with_columns():
    scores = torch.rand(6, 9).double()
    expected = (scores / 0.05).exp()
    for _ in range(3):
        expected /= expected.sum(dim=0)
        expected /= expected.sum(dim=1, keepdim=True)
    torch.testing.assert_close(sinkhorn(scores, 0.05, 3), expected)


def test_pscos_momentum_network_and_queue_follow_their_formulas():
    method = built("psco", set={"network_momentum": 0.99, "min_crop": 1.0, "distortion": 0.0})
    learner, images = PsCoLearner(method.encoder, method.heads, method.settings), torch.rand(8, 3, 28, 28)
    online, slow = method.encoder.body[0][0].weight, learner.slow[0].body[0][0].weight
    old_slow, old_queue = slow.clone(), learner.queue.clone()
    nn.init.normal_(online)
    learner(images, 0).backward()
    torch.testing.assert_close(slow, 0.99 * old_slow + 0.01 * online)
    assert slow.grad is None and online.grad is not None
    torch.testing.assert_close(
        learner.queue, torch.cat([normalize(learner.slow(images)), old_queue[:-8]]), atol=1e-4, rtol=0
    )


def test_pscos_loss_is_cross_entropy_spread_over_a_rows_own_supports():
    queries, supports = normalize(torch.randn(6, 5)), normalize(torch.randn(6, 4, 5), dim=-1)
    targets = torch.eye(6).repeat_interleave(4, dim=1) / 4
    expected = nn.functional.cross_entropy(queries @ supports.flatten(0, 1).T, targets)
    torch.testing.assert_close(pseudo_task_loss(queries, supports, 1.0), expected)


def test_pscos_predictor_moves_queries_but_not_prototypes():
    heads, features = trained("psco").heads, torch.rand(10, 256)
    supports, queries = heads(features)
    nn.init.normal_(heads.predictor[0].weight)
    assert torch.equal(heads(features)[0], supports) and not torch.allclose(heads(features)[1], queries)


def test_pscos_adaptation_fits_the_support_and_leaves_the_model_intact():
    heads = PsCoHeads(12, built("psco").settings).eval()
    before, (support, labels, _) = snapshot(heads), random_episode([12], count=1)
    adapted = heads.adapted(support[0], labels[0], 50)
    assert torch.equal(adapted.classify(support, labels, support).argmax(dim=-1), labels)
    assert not torch.equal(heads.classify(support, labels, support).argmax(dim=-1), labels)
    assert same_weights(snapshot(heads), before)


def test_psco_adapts_across_domains_only():
    def predictions(when):
        fsbench.run("psco", preset="smoke", shots=5, episodes=10, set={"adaptation": when}, results=when)
        by_dataset = fsbench.load_results(when, level="query").groupby("dataset").predicted
        return [by_dataset.get_group(name).tolist() for name in ("glyphs", "digits")]

    never, always = predictions("never"), predictions("always")
    assert never[0] != always[0] and never[1] != always[1]
    assert predictions("cross-domain") == [never[0], always[1]]


def test_pscos_paper_preset_has_the_published_shapes():
    method = built("psco", preset="paper")
    convolutions, norms, heads = 9 * 64 + 3 * 9 * 64 * 64, 4 * 2 * 64, 2 * (2 * 256 * 4096 + 2 * 4096)
    assert sum(parameter.numel() for parameter in method.network.parameters()) == convolutions + norms + heads
    assert PsCoLearner(method.encoder, method.heads, method.settings).queue.shape == (16_384, 256)


def test_nt_xent_on_orthogonal_pairs_has_its_closed_form():
    assert nt_xent(torch.eye(4).repeat(2, 1), 0.5).item() == pytest.approx(-math.log(math.e**2 / (math.e**2 + 6)))


def test_swav_predicts_the_other_views_codes_and_thaws_its_prototypes():
    method = built("swav", set={"frozen_prototype_steps": 1, "prototypes": 7})
    learner = SwAVLearner(method.encoder, method.settings)
    views = normalize(torch.randn(10, 128)).requires_grad_()
    learner.project_views = lambda images: views
    loss = learner(torch.empty(5), 0)
    first, second = (views @ normalize(learner.prototypes.weight).T).chunk(2)
    swapped = sum(
        -(sinkhorn(a, 0.05, 3) * (b / 0.1).log_softmax(1)).sum(1).mean() for a, b in [(first, second), (second, first)]
    )
    torch.testing.assert_close(loss, swapped / 2)
    loss.backward()
    assert learner.prototypes.weight.grad is None
    learner(torch.empty(5), 1).backward()
    assert learner.prototypes.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["simclr", "swav"])
def test_the_probe_leaves_the_backbone_and_its_statistics_alone(name):
    method = trained(name)
    before, (support, labels, query) = snapshot(method), random_episode([3, 28, 28], count=1)
    method.classify(method.embed(support[0], None)[None], labels, method.embed(query[0], None)[None])
    assert same_weights(snapshot(method), before)


@pytest.mark.parametrize(
    ("name", "prefix"), [("simclr", "encoder."), ("swav", "module."), ("beclr", "module.encoder.")]
)
def test_published_resnet_weights_load_without_their_heads(name, prefix):
    resnet = models.resnet18().state_dict()
    state = {prefix + key: value for key, value in resnet.items()} | {"module.prototypes.weight": torch.zeros(3, 3)}
    torch.save({"state_dict": state}, "published.ckpt")
    method = trained(name, checkpoint="published.ckpt", preset=None)
    assert method.image_size == 224 and torch.equal(method.encoder.body.conv1.weight, resnet["conv1.weight"])


def test_crops_have_the_stated_areas_and_aspects_and_half_are_flipped():
    ramp = (torch.arange(64) + 0.5) / 64
    coordinates = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)])
    views = weak_view(coordinates.expand(1000, -1, -1, -1), ViewSettings())
    width, height = (2 * (views[:, 0, 0, 48] - views[:, 0, 0, 16]), 2 * (views[:, 1, 48, 0] - views[:, 1, 16, 0]))
    area, aspect = (width * height).abs(), (width / height).abs()
    assert 0.199 < area.min() < 0.21 and 0.99 < area.max() < 1.001
    assert 0.749 < aspect.min() < 0.76 and 1.32 < aspect.max() < 1.334
    assert (width < 0).float().mean() == pytest.approx(0.5, abs=0.05)


def test_masking_zeroes_the_stated_share_of_whole_patches():
    patches = nn.functional.avg_pool2d(mask_patches(torch.ones(3, 3, 40, 40), 4, 0.3), 4)
    assert (patches == 0).sum(dim=(2, 3)).unique().tolist() == [30] and patches.unique().tolist() == [0, 1]
