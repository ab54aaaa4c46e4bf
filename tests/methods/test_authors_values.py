"""PsCo, BECLR, Meta-GMVAE and Meta-Dataset's sampler give their authors' values."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.methods.builtin import meta_gmvae, psco
from fsbench.methods.builtin.beclr import beclr_loss, transport
from golden import assert_within, golden, noise, pictures, scores, weights
from helpers import built

PSCO_NETWORKS = {"photos": "conv5", "characters": "conv4-grey-ceil"}
GROUPED_DATASETS = {"ilsvrc_2012": "imagenet-md", "omniglot": "omniglot-md"}
SAMPLER = golden("meta_dataset_sampler")


def load_part(module, state, prefix):
    module.load_state_dict({key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)})


def authors_psco(kind, **settings):
    """The authors' values, their weights, the method holding those, and pictures 0..15."""
    case = golden("psco")[kind]
    settings |= {"network": PSCO_NETWORKS[kind], "pseudo_shots": case["pseudo_shots"], "queue_size": 64}
    method, state = built("psco", preset="paper", image_size=case["image_size"], set=settings), weights(case["keys"])
    load_part(method.encoder.body, state, "backbone.")
    load_part(method.heads.projector, state, "projector.")
    load_part(method.heads.predictor, state, "predictor.")
    method.network.eval()
    images = pictures(range(16), case["image_size"])
    return case, state, method, images[:, [0, 0, 0]] if kind == "characters" else images


@pytest.mark.parametrize("kind", PSCO_NETWORKS)
@pytest.mark.parametrize(
    ("adaptation", "figure", "tolerance"), [("never", "cosines", 1e-5), ("always", "adapted_cosines", 5e-3)]
)
def test_pscos_cosines(kind, adaptation, figure, tolerance):
    case, _, method, images = authors_psco(kind, adaptation=adaptation)
    found = scores(method, images[case["support"]], case["labels"], images[case["query"]])
    assert_within(tolerance, found, case[figure])


@pytest.mark.parametrize("kind", PSCO_NETWORKS)
def test_pscos_loss_and_gradient_norm(kind, monkeypatch):
    case, state, method, images = authors_psco(kind)
    learner = psco.PsCoLearner(method.encoder, method.heads, method.settings).train()
    load_part(learner.slow[0].body, state, "ema_backbone.")
    load_part(learner.slow[1], state, "ema_projector.")
    learner.queue = functional.normalize(state["queue"], dim=1)
    monkeypatch.setattr(psco, "strong_view", lambda *_: images[:8])
    monkeypatch.setattr(psco, "weak_view", lambda *_: images[8:])
    loss = learner(images[:8], 0)
    loss.backward()
    norm = math.hypot(*(parameter.grad.norm().item() for parameter in method.network.parameters()))
    assert_within(1e-4, loss, case["loss"])
    assert norm == pytest.approx(case["gradient_norm"], rel=0.03)


def test_beclrs_loss():
    outputs = [functional.normalize(noise(name, [16, 32]), dim=1) for name in ("prediction", "teacher", "student")]
    assert_within(1e-6, beclr_loss(*outputs, weight=0.1, temperature=2), golden("beclr")["loss"])


@pytest.mark.parametrize("passes", [1, 5])
def test_beclrs_opta(passes):
    prototypes = noise("prototypes", [5, 32])
    queries = prototypes.repeat(3, 1) + 1.5 * noise("queries", [15, 32])
    assert_within(3e-3, transport(prototypes, queries, passes), golden("beclr")[f"opta_{passes}_passes"])


def test_meta_gmvaes_posterior():
    case = golden("meta_gmvae")
    state, own = weights(case["keys"]), {}
    for part in ("weight", "bias"):
        own[f"2.{part}"] = state[f"2.{part}"]
        for block in (0, 1):
            own[f"{block}.projections.{part}"] = torch.cat([state[f"{block}.mab.fc_{role}.{part}"] for role in "qkv"])
            own[f"{block}.output.{part}"] = state[f"{block}.mab.fc_o.{part}"]
    posterior = built("meta-gmvae").network["posterior"]
    posterior.load_state_dict(own)
    assert_within(1e-5, posterior(noise("features", [1, 13, 256]))[0], case["posterior"])


def test_meta_gmvaes_semi_supervised_em():
    case, labels = golden("meta_gmvae"), torch.arange(20)[None] % 5
    means, variances = meta_gmvae.semi_supervised_em(
        noise("support", [1, 20, 32]), labels, noise("query", [1, 30, 32]), 10
    )
    assert_within(1e-5, means[0], case["semi_supervised_means"])
    assert_within(1e-5, variances[0], case["semi_supervised_variances"])


def test_meta_gmvaes_unsupervised_em(monkeypatch):
    monkeypatch.setattr(meta_gmvae, "distinct_rows", lambda *_: torch.arange(5)[None])
    means, _ = meta_gmvae.fit_mixture(noise("query", [1, 30, 32]), components=5, rounds=10)
    assert_within(1e-5, means[0], golden("meta_gmvae")["unsupervised_means"])


@pytest.mark.parametrize("name", SAMPLER["cases"])
def test_meta_datasets_episode_statistics(name):
    case, (dataset, split), count = SAMPLER["cases"][name], name.split("/"), 1500
    groups = CATALOGUE[GROUPED_DATASETS[dataset]].groups(split) if dataset in GROUPED_DATASETS else None
    sizes = np.array(list(case["class_sizes"].values()))
    data = LabelledImages(Images.from_store(None, np.arange(sizes.sum())), tuple(case["class_sizes"]), sizes, groups)
    sampler = MetaDatasetSampler(*case["limits"])
    shapes = (sampler.composition(data, episode) for episode in range(count))
    means = np.mean([(len(shots), shots.sum(), queries, shots.min(), shots.max()) for _, shots, queries in shapes], 0)
    allowed = 4 * np.array(case["std"]) * math.sqrt(1 / SAMPLER["episodes"] + 1 / count)
    assert (abs(means - case["mean"]) <= allowed).all(), f"{means} against {case['mean']} ± {allowed}"
