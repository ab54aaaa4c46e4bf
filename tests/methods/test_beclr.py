import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import avg_pool2d, normalize

from fsbench.core.errors import InputError
from fsbench.methods.builtin import beclr
from fsbench.methods.builtin.beclr import ClusteredMemory
from fsbench.methods.toolkit import training
from fsbench.methods.toolkit.policies import timm_rand_augment
from fsbench.methods.toolkit.seeding import seeded
from helpers import built, context_in, model_of, random_episode, same_weights, snapshot


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0):
        yield


def blobs(per_blob):
    """Unit vectors around four axes; row i belongs to axis i % 4."""
    return normalize(torch.eye(4).repeat(per_blob, 1) + 0.05 * torch.randn(4 * per_blob, 4))


@pytest.fixture
def memory():
    memory = ClusteredMemory(40, 4, 4)
    memory.remember(blobs(10))
    return memory


def test_the_plan_has_uniform_marginals():
    plan = beclr.transport_plan(torch.randn(5, 8), torch.randn(30, 8))
    torch.testing.assert_close(plan.sum(dim=1), torch.full((5,), 1 / 5))
    torch.testing.assert_close(plan.sum(dim=0), torch.full((30,), 1 / 30), atol=1e-4, rtol=0)


def test_transported_prototypes_are_convex_combinations_of_their_nearest_queries():
    """With one-hot queries, a prototype's coordinates are its weights."""
    weights = beclr.transport(torch.eye(3).repeat_interleave(2, dim=1), torch.eye(6), 1)
    assert (weights >= 0).all()
    torch.testing.assert_close(weights, torch.eye(3).repeat_interleave(2, dim=1) / 2, atol=1e-3, rtol=0)


def test_the_regression_in_the_prototypes_span_is_the_full_one():
    prototypes, query = torch.randn(5, 40), torch.randn(9, 40)
    full = LogisticRegression(C=1.0, tol=1e-10, max_iter=1000).fit(prototypes.double(), np.arange(5))
    assert beclr.logistic_scores(prototypes, query).numpy() == pytest.approx(
        full.predict_proba(query.double()), abs=1e-4
    )


def test_without_opta_it_is_inductive():
    method, (support, labels, query) = built("beclr", set={"opta": False}), random_episode([16])
    torch.testing.assert_close(
        method.classify(support, labels, query)[:, :2], method.classify(support, labels, query[:, :2])
    )
    assert not model_of("beclr", set={"opta": False}).config().transductive


def test_new_vectors_join_their_nearest_cluster_not_the_farthest(memory):
    batch = blobs(2)
    nearest = torch.cdist(batch, memory.prototypes).argmin(dim=1)
    memory.remember(batch)
    assert torch.equal(memory.vectors[:8], batch) and torch.equal(memory.clusters[:8], nearest)
    torch.testing.assert_close(memory.prototypes[2], memory.vectors[memory.clusters == 2].mean(dim=0))


def test_neighbours_are_the_closest_members_of_the_nearest_cluster(memory):
    batch = normalize(torch.rand(20, 4))
    for row, neighbours in zip(batch, memory.neighbours(batch, 3), strict=True):
        members = (memory.clusters == (memory.prototypes - row).norm(dim=1).argmin()).nonzero().flatten()
        assert neighbours.tolist() == members[(memory.vectors[members] - row).norm(dim=1).argsort()[:3]].tolist()


def test_enhancement_gives_two_times_batch_times_k_plus_one_rows(monkeypatch):
    method, rows, loss = built("beclr", set={"memory_size": 32, "neighbours": 3}), [], beclr.beclr_loss
    monkeypatch.setattr(
        beclr, "beclr_loss", lambda *parts: rows.append([len(part) for part in parts[:3]]) or loss(*parts)
    )
    learner = beclr.BECLRLearner(method.encoder, method.settings)
    for step in (0, 1, 1, 5):
        learner(torch.rand(8, 3, 28, 28), step)
    assert rows == [[16] * 3] * 3 + [[2 * 8 * 4] * 3]


def test_the_loss_has_its_closed_form():
    """Counterparts agree, and all other pairs have cosine 1/2."""
    vectors = torch.cat([torch.eye(3), torch.ones(3, 1)], dim=1).repeat(2, 1) / math.sqrt(2)
    assert beclr.beclr_loss(vectors, vectors, vectors, 0.1, 2.0).item() == pytest.approx(-1 + 0.1 * 0.25)


def paper_learner(**changes):
    """`paper`'s settings for photos, with a small network and memory."""
    small = {"network": "conv4", "projection_width": 8, "memory_size": 16, "clusters": 2}
    settings = beclr.BECLRSettings(**small | changes)
    return beclr.BECLRLearner(built("beclr", set={"network": "conv4"}).encoder, settings)


def test_timms_rand_augment_applies_each_of_two_operations_with_chance_one_half_at_full_magnitude():
    """On a flat grey of 100, only brightness gives the greys from 160 to 190: 100 × (0.1 + 0.18 × magnitude)."""
    views = (255 * timm_rand_augment(torch.full((6000, 3, 8, 8), 100 / 255))).round()
    greys = views[(views == views[:, :1, :1, :1]).flatten(1).all(dim=1), 0, 0, 0]
    # Of the 15 operations, 6 leave a flat grey below the solarising threshold as it is.
    harmless = 1 / 2 + 6 / 15 / 2
    assert (greys == 100).sum() / 6000 == pytest.approx(harmless**2, abs=0.02)
    brightened = greys[(greys >= 160) & (greys <= 190)]
    # Posterising before or after it stays in that range.
    assert len(brightened) / 6000 == pytest.approx(2 * (harmless + 1 / 2 / 15) / 2 / 15, abs=0.01)
    # The magnitude's noise is cut off at 10, so half of the draws are at the top.
    assert (brightened >= 189).float().mean() == pytest.approx(0.5, abs=0.1)
    assert (views == torch.tensor([124, 116, 104]).view(3, 1, 1)).all(dim=1).any(), "borders take ImageNet's mean"


def test_the_paper_preset_inverts_one_view_in_fifteen():
    """torchvision's RandAugment cannot invert. Each of the two draws does so with chance 1/2 × 1/15."""
    views = paper_learner(jitter_chance=0)._views(torch.zeros(3000, 3, 8, 8))
    assert (views.mean(dim=(1, 2, 3)) > 0.6).float().mean() == pytest.approx(1 / 15, abs=0.015)


def test_the_paper_preset_zeroes_a_uniform_5_to_25_percent_of_the_standardised_input(monkeypatch):
    learner, inputs = paper_learner(), []
    monkeypatch.setattr(learner, "_views", lambda images: images)
    learner.student[0].body.register_forward_pre_hook(lambda _, values: inputs.extend(values))
    with torch.no_grad():
        learner(torch.rand(200, 3, 28, 28), 0)
    patches = avg_pool2d((inputs[0] == 0).all(dim=1, keepdim=True).float(), 2)
    assert patches.unique().tolist() == [0, 1]
    masked = patches.sum(dim=(1, 2, 3))
    assert masked.min() >= 10 and masked.max() <= 49
    assert stats.kstest(masked / 14**2, stats.uniform(0.05, 0.2).cdf).pvalue > 0.01


@pytest.mark.parametrize("share", [0.05, 0.95])
def test_a_masked_share_that_could_leave_0_to_1_is_refused(share):
    with pytest.raises(InputError, match="Lower mask_spread"):
        model_of("beclr", preset="paper", set={"mask_share": share})


def test_clustering_again_recovers_the_blobs(memory):
    memory.clusters = torch.arange(40) // 10
    memory.cluster()
    assert sorted(memory.clusters[:4].tolist()) == [0, 1, 2, 3]
    assert torch.equal(memory.clusters, memory.clusters[:4].repeat(10))
    torch.testing.assert_close(memory.prototypes[memory.clusters[:4]], memory.vectors.view(10, 4, 4).mean(dim=0))


def test_the_paper_preset_enhances_from_epoch_60_and_clusters_again_every_60(monkeypatch):
    learner, images, calls = paper_learner(), torch.rand(8, 3, 28, 28), []
    learner(images, 0)
    monkeypatch.setattr(ClusteredMemory, "cluster", lambda _: calls.append("cluster"))
    monkeypatch.setattr(ClusteredMemory, "enhance", lambda _, batch, count: calls.append("enhance") or batch)
    batches = 38_400 // 256
    for epoch in range(20, 400, 20):
        for step in (epoch * batches - 1, epoch * batches, epoch * batches + 1):
            calls.clear()
            learner(images, step)
            clusters, enhances = step == epoch * batches and epoch % 60 == 0, step // batches >= 60
            assert calls == 3 * (["cluster"] * clusters + ["enhance"] * enhances), step


def test_the_paper_preset_resumes_to_the_same_weights(monkeypatch, tmp_path):
    images = torch.rand(8, 3, 28, 28)
    monkeypatch.setattr(training, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(training, "_SNAPSHOT_TIME_SHARE", math.inf)

    def train(folder, steps):
        with seeded(1):
            learner = paper_learner(steps=6, recluster_every=1 / 3)

        def loss(step):
            if step not in steps:
                raise InterruptedError
            return learner(images, step)

        context_in(tmp_path / folder).train(learner, loss, settings=learner.settings)
        return snapshot(learner)

    with pytest.raises(InterruptedError):
        train("broken", range(3))
    assert same_weights(train("broken", range(3, 6)), train("whole", range(6)))
