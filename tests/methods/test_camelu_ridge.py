import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import KernelCenterer

import fsbench
from fsbench.methods.builtin.camelu_ridge import CAMeLURidgeSettings, MetricRidge
from helpers import random_episode, trained
from plain_heads import unit


@pytest.mark.parametrize(("shift", "power"), [(0, 0.55), (0.5, 1)])
def test_its_start_is_kernel_ridge_regression_under_the_views_shrunk_covariance(shift, power):
    views = torch.rand(30, 3, 12, generator=torch.Generator().manual_seed(1)).pow(torch.linspace(0.5, 2, 12)) - shift
    support, labels, query = random_episode([12], count=1)
    network = MetricRidge(CAMeLURidgeSettings(), 12)
    network.start_from(views)
    found = network(support - shift, labels, query - shift)[0].detach()

    bank, *parts = (
        unit(np.sign(part) * np.abs(part) ** power)
        for part in (views.double().numpy(), support[0].numpy() - shift, query[0].numpy() - shift)
    )
    within = np.mean([np.cov(own.T) for own in bank], axis=0)
    metric = scipy.linalg.fractional_matrix_power(np.eye(12) + within / within.diagonal().mean() / 2, -0.5)
    known, asked = (unit((part - 0.75 * bank.mean((0, 1))) @ metric) for part in parts)
    centre = KernelCenterer().fit(np.exp(known @ known.T - 1))
    gram, across = (centre.transform(np.exp(part @ known.T - 1)) for part in (known, asked))
    expected = KernelRidge(0.1, kernel="precomputed").fit(gram, np.eye(5)[labels[0]] - 0.2).predict(across) + 0.2
    np.testing.assert_allclose(found, 10 * expected, atol=2e-3)


def test_renumbering_the_classes_permutes_its_scores():
    method, order = trained("camelu-ridge"), torch.randperm(20, generator=torch.Generator().manual_seed(0))
    support, labels, query = random_episode([512], ways=20, shots=3)
    renumbered = method.classify(support, order[labels], query)
    torch.testing.assert_close(renumbered[..., order], method.classify(support, labels, query), atol=1e-5, rtol=0)


def test_training_moves_every_part():
    start, end = (dict(trained("camelu-ridge", set=steps).network.named_parameters()) for steps in ({"steps": 0}, {}))
    assert not any(torch.equal(start[name], end[name]) for name in start)


def test_one_model_serves_every_sampler_and_a_classifier(folder, caplog):
    options = {"preset": "smoke", "dataset": "glyphs", "episodes": 30}
    wide = fsbench.run("camelu-ridge", ways=20, shots=5, queries=2, **options)
    assert wide.accuracy[0] > wide.accuracy[1]
    caplog.clear(), caplog.set_level("INFO", "fsbench")
    for sampler in ("any-way", "dirichlet", "meta-dataset"):
        assert fsbench.run("camelu-ridge", sampler=sampler, **options).accuracy.notna().all()
    classifier = fsbench.Classifier.fit(folder, "camelu-ridge", train_on="glyphs", preset="smoke")
    assert classifier.leave_one_out_accuracy > 50 and "Training" not in caplog.text
