from functools import partial

import numpy as np
import pytest
import torch
from easyfsl.methods import PTMAP, PrototypicalNetworks
from sklearn.linear_model import LogisticRegression, Ridge

import plain_heads as sheet
from helpers import built

TRANSDUCTIVE = ["bd-cspn", "laplacianshot", "tim", "alpha-tim", "pt-map"]
SHAPES = [((1,) * 5, 24), ((5,) * 5, 40), ((1, 9, 3, 20), 12)]  # each class's shots, and the width


def episodes(shots, width, spread=0.7, signed=False, count=3):
    """Overlapping classes with unequal queries, and the labels of those."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    labels = torch.stack([labels[torch.randperm(len(labels), generator=generator)] for _ in range(count)])
    asked = torch.randint(len(shots), (count, 30), generator=generator)
    centres = torch.randn(count, len(shots), width, generator=generator)
    support, query = (
        centres[torch.arange(count)[:, None], part] + spread * torch.randn(*part.shape, width, generator=generator)
        for part in (labels, asked)
    )
    return (support, labels, query, asked) if signed else (support.exp(), labels, query.exp(), asked)


def assert_agrees(method, oracle, shape, tolerance, scale=1):
    support, labels, query, _ = episodes(*shape)
    support, query = scale * support, scale * query
    originals = support.clone(), query.clone()
    found = method.classify(support, labels, query)
    assert all(map(torch.equal, originals, (support, query)))
    for scores, *episode in zip(found, support.double(), labels, query.double(), strict=True):
        np.testing.assert_allclose(scores, oracle(*map(torch.Tensor.numpy, episode)), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
def test_ridge_is_scikit_learns(shape):
    def oracle(support, labels, query):
        return Ridge(0.3).fit(sheet.unit(support), np.eye(labels.max() + 1)[labels]).predict(sheet.unit(query))

    assert_agrees(built("ridge"), oracle, shape, 1e-5)


@pytest.mark.parametrize("weight", [1, 30])
@pytest.mark.parametrize("shape", SHAPES)
def test_logistic_regression_is_scikit_learns(shape, weight):
    def oracle(support, labels, query):
        model = LogisticRegression(C=weight, tol=1e-10, max_iter=5000).fit(sheet.unit(support), labels)
        return model.decision_function(sheet.unit(query))

    assert_agrees(built("logistic", set={"loss_weight": weight}), oracle, shape, 1e-3)


@pytest.mark.parametrize(("shape", "scale"), [*((shape, 1) for shape in SHAPES), (SHAPES[0], 1000)])
def test_mahalanobis_inverts_each_classs_whole_covariance(shape, scale):
    def oracle(*episode):
        logits = sheet.mahalanobis(*episode)
        return logits - logits.max(axis=1, keepdims=True)

    assert_agrees(built("mahalanobis"), oracle, shape, 1e-5 * scale**0.75, scale)


def test_centred_simpleshot_is_easyfsls_centred_prototypes():
    method = built("simpleshot", set={"centre_on": "training"})
    method.training_mean = torch.linspace(0, 2, 40)
    peer = PrototypicalNetworks(feature_centering=method.training_mean, feature_normalization=2)

    def oracle(support, labels, query):
        peer.process_support_set(torch.tensor(support), torch.tensor(labels))
        return -peer(torch.tensor(query)).square()

    assert_agrees(method, oracle, SHAPES[1], 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("name", "oracle"), [("bd-cspn", sheet.bd_cspn), ("laplacianshot", sheet.laplacianshot)])
def test_rectifying_heads_centre_on_the_training_mean_or_else_the_support(name, oracle, shape):
    method = built(name)
    assert_agrees(method, lambda support, *rest: oracle(support, *rest, support.mean(0)), shape, 1e-4)
    method.training_mean = torch.linspace(0, 2, shape[1])
    assert_agrees(method, partial(oracle, mean=method.training_mean.numpy()), shape, 1e-4)


def test_a_class_that_wins_no_image_keeps_its_number():
    support, query = torch.tensor([[[1.0, 0], [1, 0], [0, 1]]]), torch.tensor([[[1.0, 0.1], [1, -0.1], [0, 1]]])
    scores = built("bd-cspn", set={"centre_on": "nothing"}).classify(support, torch.tensor([[0, 1, 2]]), query)
    assert scores.isfinite().all() and scores[0, 2].argmax() == 2


@pytest.mark.parametrize(
    ("name", "shape", "weights", "alpha"),
    [
        ("tim", SHAPES[2], (0.1, 1, 0.1), None),
        ("alpha-tim", SHAPES[0], (1, 1, 1), 2),
        ("alpha-tim", ((3,) * 5, 24), (1, 1, 1), 5),
        ("alpha-tim", SHAPES[1], (1, 1, 1), 7),
    ],
)
def test_tim_is_autograd_on_its_loss(name, shape, weights, alpha):
    method = built(name, set={"tuning_steps": 40, "tuning_rate": 1e-3})
    assert_agrees(method, partial(sheet.tim, weights=weights, steps=40, rate=1e-3, alpha=alpha), shape, 2e-3)
    assert (built(name).settings.tuning_steps, built(name).settings.tuning_rate) == (1000, 1e-4)


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_pt_map_is_the_plain_loop(shape):
    assert_agrees(built("pt-map"), sheet.pt_map, (*shape, 2), 5e-3)


def test_pt_maps_transport_is_easyfsls():
    support, labels, query, _ = episodes(*SHAPES[1], spread=2, signed=True, count=1)
    support, query = (torch.nn.functional.normalize(part, dim=-1) for part in (support, query))
    peer = PTMAP(power_factor=1, fine_tuning_steps=20)
    peer.process_support_set(support[0] + 1, labels[0])
    found = built("pt-map").transported(support, labels, query)[0].exp()
    torch.testing.assert_close(found, peer(query[0] + 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", TRANSDUCTIVE)
def test_signed_features_and_lone_queries_get_sound_answers(name):
    support, labels, query, asked = episodes((3,) * 5, 64, signed=True, count=6)
    method = built(name, set={"tuning_steps": 50} if "tim" in name else {})
    together, alone = method.classify(support, labels, query), method.classify(support, labels, query[:, :1])
    assert together.isfinite().all() and (together.argmax(-1) == asked).float().mean() > 0.75
    assert torch.equal(alone.argmax(-1), asked[:, :1])
