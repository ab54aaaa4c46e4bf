import numpy as np
import pytest
import torch
from easyfsl.methods import Finetune
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from torch import nn

import fsbench
from fsbench.methods.toolkit import heads
from helpers import SHARED_DATA, built, needs_shared_data, random_episode


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "unit"), [("centroid", False), ("simpleshot", True)])
def test_centroids_agree_with_scikit_learn(name, unit):
    support, labels, query = random_episode([6], shots=3, queries=50, count=4)
    predicted = built(name).classify(support, labels, query).argmax(dim=-1)
    if unit:
        support, query = (part / part.norm(dim=-1, keepdim=True) for part in (support, query))
    for episode in range(4):
        expected = NearestCentroid().fit(support[episode], labels[episode]).predict(query[episode])
        assert predicted[episode].tolist() == expected.tolist()


def test_the_probe_is_a_fresh_linear_layer_under_torchs_sgd():
    support, labels, query = random_episode([30], count=3)
    logits = built("linear-probe").classify(support, labels, query)
    for episode in range(3):
        layer = nn.Linear(30, 5)
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
        optimiser = torch.optim.SGD(layer.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
        for _ in range(100):
            optimiser.zero_grad()
            nn.functional.cross_entropy(layer(support[episode]), labels[episode]).backward()
            optimiser.step()
        torch.testing.assert_close(logits[episode], layer(query[episode]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shots", [1, 5])
def test_knn_votes_as_scikit_learn_does(shots):
    support, labels, query = random_episode([6], shots=shots, queries=100, count=1)
    reference = KNeighborsClassifier(shots, metric="cosine").fit(support[0] - 0.5, labels[0])
    votes = reference.predict_proba(query[0] - 0.5)
    chosen = heads.cosine_knn(support - 0.5, labels, query - 0.5)[0].argmax(dim=-1)
    assert np.array_equal(votes[np.arange(100), chosen], votes.max(axis=1))


@pytest.mark.slow
@needs_shared_data
def test_controls_match_independently_measured_accuracies():
    """From stand-alone scripts: 5,000 episodes, each figure within about 0.4."""
    table = fsbench.run("centroid", dataset="cub", data=SHARED_DATA, episodes=5000)
    assert table.accuracy.tolist() == pytest.approx([61.6, 83.0, 66.4, 84.8], abs=0.7)


def test_knn_lets_a_class_of_one_shot_win_among_larger_ones():
    support, labels = torch.tensor([[[1.0, 0], *[[0.0, 1]] * 5]]), torch.tensor([[0, 1, 1, 1, 1, 1]])
    assert heads.cosine_knn(support, labels, torch.tensor([[[1.0, 0.1]]])).argmax() == 0


@pytest.mark.parametrize("unit_query", [False, True])
def test_matching_sums_each_classs_attention(unit_query):
    support, labels, query = random_episode([6], count=1)
    similarity = torch.cosine_similarity(query[0, :, None], support[0], dim=-1)
    attention = (similarity if unit_query else similarity * query[0].norm(dim=1, keepdim=True)).softmax(dim=1)
    expected = torch.stack([attention[:, labels[0] == label].sum(dim=1) for label in range(5)], dim=1)
    method = built("matchingnet", set={"unit_query": unit_query})
    assert torch.allclose(method.classify(support, labels, query)[0].exp(), expected, atol=1e-6)


@pytest.mark.parametrize(("rate", "temperature"), [(1e-4, 1.0), (0.02, 10.0)])
def test_the_tuned_head_is_easyfsls_finetune(rate, temperature, monkeypatch):
    monkeypatch.setattr("fsbench.methods.toolkit.heads._VALUES_IN_CACHE", 600)  # two episodes at a time
    support, labels, query = random_episode([30], count=3)
    support, query = support.double(), query.double()
    settings = {"tuning_steps": 50, "tuning_rate": rate, "tuning_temperature": temperature}
    scores = built("finetune", set=settings).classify(support, labels, query)
    peer = Finetune(fine_tuning_steps=50, fine_tuning_lr=rate, temperature=temperature)
    for episode in range(3):
        peer.process_support_set(support[episode], labels[episode])
        torch.testing.assert_close(scores[episode], peer(query[episode]))
