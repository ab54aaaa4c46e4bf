import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

from fsbench.methods.builtin.beclr import method as beclr
from fsbench.methods.builtin.beclr import opta
from fsbench.methods.builtin.beclr.dyce import ClusteredMemory
from fsbench.methods.toolkit.seeding import seeded
from helpers import built, model_of, random_episode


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
    plan = opta.transport_plan(torch.randn(5, 8), torch.randn(30, 8))
    torch.testing.assert_close(plan.sum(dim=1), torch.full((5,), 1 / 5))
    torch.testing.assert_close(plan.sum(dim=0), torch.full((30,), 1 / 30), atol=1e-4, rtol=0)


def test_transported_prototypes_are_convex_combinations_of_their_nearest_queries():
    """With one-hot queries, a prototype's coordinates are its weights."""
    weights = opta.transport(torch.eye(3).repeat_interleave(2, dim=1), torch.eye(6), 1)
    assert (weights >= 0).all()
    torch.testing.assert_close(weights, torch.eye(3).repeat_interleave(2, dim=1) / 2, atol=1e-3, rtol=0)


def test_the_regression_in_the_prototypes_span_is_the_full_one():
    prototypes, query = torch.randn(5, 40), torch.randn(9, 40)
    full = LogisticRegression(C=1.0, tol=1e-10, max_iter=1000).fit(prototypes.double(), np.arange(5))
    assert opta.logistic_scores(prototypes, query).numpy() == pytest.approx(
        full.predict_proba(query.double()), abs=1e-4
    )


def test_without_opta_it_is_inductive():
    method, (support, labels, query) = built("beclr", set={"opta": False}), random_episode([16])
    torch.testing.assert_close(
        method.classify(support, labels, query)[:, :2], method.classify(support, labels, query[:, :2])
    )
    assert not model_of("beclr", set={"opta": False}).describe().transductive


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
