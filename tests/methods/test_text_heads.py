"""Each head that reads names and examples, against a plain loop over its paper's formulas."""

import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up_clip import Task
from PIL import Image
from sklearn.kernel_ridge import KernelRidge
from torch.nn.functional import cross_entropy, normalize, one_hot
from torchvision.transforms import RandomResizedCrop

import fsbench
from fake_device import fake_device
from fsbench.audit import audit
from fsbench.datasets.resizing import random_view
from fsbench.methods.api import registry
from fsbench.methods.builtin.text_heads import ProKeR
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from helpers import cli, cli_rows, sweep, tiny_clip
from layouts import encode, photo, write

HEADS = ["tip-adapter", "proker", "gda", "clap", "lp++"]
SHORT = {"clap": {"epochs": 5}, "lp++": {"steps": 20}}
unequal_shots = pytest.mark.parametrize("shots", [[4] * 5, [1, 2, 6, 3, 3]])


def accuracy(logits, labels):
    return int((logits.argmax(1) == labels).sum())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)


def tip(task, rows, keys, alpha, beta):
    return 100 * rows @ task.texts.T + alpha * (-beta * (1 - rows @ keys.T)).exp() @ one_hot(task.labels).float()


def searched(task, keys, most_beta, most_alpha):
    grid = product(
        *(np.linspace(0.1, end, steps, endpoint=False) for end, steps in ((most_beta, 200), (most_alpha, 20)))
    )
    rows, true = normalize(task.validation[0]), task.validation[1]
    beta, alpha = max(grid, key=lambda point: accuracy(tip(task, rows, keys, point[1], point[0]), true))
    assert (beta, alpha) != (0.1, 0.1), "the validation images choose nothing"
    return tip(task, task.unit_query, keys, alpha, beta)


@unequal_shots
@pytest.mark.parametrize(("benchmark", "ends"), [("", (50, 50)), ("eurosat", (12, 10))])
def test_tip_adapter_searches_the_authors_grid(shots, benchmark, ends):
    task = Task(shots, views=3)
    assert_close(task.logits("tip-adapter", benchmark, views=3), searched(task, normalize(task.views.mean(1)), *ends))


def test_tip_adapter_without_validation_images_or_with_given_values():
    task = Task([3] * 5)
    keys = normalize(task.support)
    assert_close(task.logits("tip-adapter", views=0, alpha=4, beta=5.5), tip(task, task.unit_query, keys, 4, 5.5))
    assert_close(task.logits("tip-adapter", views=0, alpha=0), task.logits("zero-shot"))
    task.validation = None
    assert_close(task.logits("tip-adapter", "imagenet", views=0), tip(task, task.unit_query, keys, 1.17, 1))


def test_tip_adapter_f_trains_its_keys_on_fresh_views():
    task = Task([60] * 5, views=2 + 4)
    keys = normalize(task.views[:, :2].mean(1)).requires_grad_()
    optimiser = torch.optim.AdamW([keys], eps=1e-4)
    with seeded("head"):
        for step, (epoch, batch) in enumerate((e, b) for e in range(4) for b in torch.randperm(300).split(256)):
            optimiser.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * step / 8)) / 2
            optimiser.zero_grad()
            cross_entropy(tip(task, normalize(task.views[batch, 2 + epoch]), keys, 2, 1), task.labels[batch]).backward()
            optimiser.step()
    found = task.logits("tip-adapter", "dtd", views=2, epochs=4, train_keys=True)
    assert_close(found, searched(task, keys.detach(), 13, 13))
    assert not torch.allclose(found, task.logits("tip-adapter", "dtd", views=2), atol=0.01)


@pytest.mark.parametrize(
    ("shots", "beta", "penalty"), [([1] * 5, 3, 0.05), ([16] * 5, 1.7, 0.1), ([9, 5, 7], 1.66, 0.07)]
)
def test_proker_is_scikit_learns_kernel_ridge_on_the_residual(shots, beta, penalty):
    task = Task(shots, views=2)
    rows, labels = task.view_rows
    ridge = KernelRidge(alpha=penalty, kernel="rbf", gamma=beta / 2)
    correction = ridge.fit(rows.double(), one_hot(labels) - rows.double() @ task.texts.double().T).predict(
        task.unit_query.double()
    )
    expected = task.unit_query @ task.texts.T + penalty * torch.tensor(correction).float()
    torch.testing.assert_close(task.logits("proker", views=2), expected, atol=1e-5, rtol=1e-4)


@unequal_shots
def test_gda(shots):
    task = Task(shots, views=3)
    rows, labels = task.view_rows
    means = torch.stack([rows[labels == label].mean(0) for label in range(5)])
    covariance, width = (rows - means[labels]).T.cov(), rows.shape[1]
    precision = width * torch.linalg.pinv((len(rows) - 1) * covariance + covariance.trace() * torch.eye(width))

    def logits(query, alpha):
        scores = [query @ precision @ mean - mean @ precision @ mean / 2 + math.log(1 / 5) for mean in means]
        return 100 * query @ task.texts.T + alpha * torch.stack(scores, dim=1)

    alphas, (images, true) = [1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100], task.validation
    alpha = max(alphas, key=lambda alpha: accuracy(logits(normalize(images), alpha), true))
    assert alpha > 1e-4
    torch.testing.assert_close(task.logits("gda", views=3), logits(task.unit_query, alpha), atol=0.02, rtol=1e-4)


def test_clap():
    task = Task([30, 20, 40, 10, 5], views=3)
    (rows, labels), texts = task.view_rows, task.raw_texts.mean(1)
    shares = (100 * rows @ normalize(texts).T).softmax(1)
    holds = torch.stack([shares[labels == label, label].mean() for label in range(5)])
    weights, velocity = texts.clone().requires_grad_(), 0
    with seeded("head"):
        for rate in [1e-5, *(0.05 * (1 + math.cos(math.pi * epoch / 6)) for epoch in range(5))]:
            for batch in torch.randperm(len(rows)).split(256):
                loss = cross_entropy(100 * rows[batch] @ normalize(weights).T, labels[batch])
                loss += (
                    sum(hold * (own - text).norm() ** 2 for hold, own, text in zip(holds, weights, texts, strict=True))
                    / 5
                )
                velocity = 0.9 * velocity + torch.autograd.grad(loss, weights)[0]
                weights.data -= rate * velocity
    assert_close(task.logits("clap", views=3, epochs=6), 100 * task.unit_query @ normalize(weights.detach()).T)


@unequal_shots
@pytest.mark.parametrize("validates", [True, False])
def test_lp_plus_plus(shots, validates):
    task = Task(shots)
    task.validation = task.validation if validates else None
    rows, labels, texts = normalize(task.support), task.labels, task.texts
    layer = torch.nn.Linear(rows.shape[1], 5)
    layer.weight.data, layer.bias.data = one_hot(labels).float().T @ rows, torch.zeros(5)
    start = 250 * np.mean([(rows[labels == label] @ texts[label]).mean() for label in range(5)])
    alphas = torch.full((5,), start, requires_grad=True)
    optimiser = torch.optim.SGD(layer.parameters(), 4 * len(rows) / float(torch.linalg.svdvals(rows)[0] ** 2), 0.9)
    outcomes = []

    def logits(images):
        return layer(images) + alphas * (images @ texts.T)

    for step in range(1, 31):
        optimiser.zero_grad()
        cross_entropy(logits(rows), labels).backward()
        optimiser.step()
        if step % 10 == 0:
            alphas.data -= len(rows) / (4 * (rows @ texts.T).square().sum(0).max()) * alphas.grad
        right = accuracy(logits(normalize(task.validation[0])), task.validation[1]) if validates else 0
        outcomes.append((right, step, logits(task.unit_query).detach()))
    torch.testing.assert_close(task.logits("lp++", views=0, steps=30), max(outcomes)[2], atol=0.02, rtol=1e-3)


def test_views_have_the_spread_of_torchvisions_crops():
    """Red and green grow across and down the image, so a view's corners show its box."""
    ramp = np.stack([*np.meshgrid(np.arange(240), np.arange(180)), np.zeros((180, 240))], axis=-1).astype(np.uint8)
    image = Image.fromarray(ramp)
    views = np.array([random_view(0.5, seed)(image, 224)[:2, ::223, ::223] for seed in range(1500)], dtype=float)
    ours = np.stack(
        [views[:, 1].min((1, 2)), views[:, 0].min((1, 2)), *(np.ptp(views[:, c], (1, 2)) + 1 for c in (1, 0))], 1
    )
    with seeded("crops"):
        theirs = np.array([RandomResizedCrop.get_params(image, (0.5, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    assert np.allclose(ours.mean(0), theirs.mean(0), atol=3) and np.allclose(ours.std(0), theirs.std(0), atol=2)
    assert 0.43 < (views[:, 0, 0, 0] > views[:, 0, 0, 1]).mean() < 0.57


@pytest.fixture
def options():
    names = ["banded", "cobwebbed", "potholed", "zigzagged", "woven"]
    for seed, (split, name, number) in enumerate(product(("train", "test"), names, range(4))):
        write(Path("textures", split, name, f"{number}.png"), encode(photo(seed, 40)))
    return {"dataset": "textures", "backbone": tiny_clip(Path("clip")), "episodes": 2, "no_control": True}


@pytest.mark.parametrize("name", sweep(HEADS, but=["gda"]))
def test_it_passes_the_audit_and_runs_under_other_samplers_and_on_a_device(name, options):
    given = options | {"sampler": "all-way", "shots": 2, "set": SHORT.get(name, {}) | {"views": 2}}
    assert {record["outcome"] for record in audit(Options.parse(method=name, **given)).records} == {"pass"}
    found = fsbench.run(name, **given).iloc[0]
    assert found.labels_seen == (20 if registry.find(name).declared.reads_validation else 10)
    with fake_device("mps"):
        assert fsbench.run(name, device="mps", results="there", **given).accuracy[0] == found.accuracy
    assert fsbench.run(name, **given | {"sampler": "dirichlet", "queries": 1}).accuracy.notna().all()


def test_a_view_is_of_its_own_support_image(options):
    seen = []

    class Viewer(ProKeR):
        def logits(self, support, labels, query):
            seen.append((support, self.views))
            return super().logits(support, labels, query)

    for number, path in enumerate(sorted(Path("textures").rglob("*.png"))):  # any crop of these is the whole
        Image.new("RGB", (40, 40), (6 * number, 255 - 6 * number, 90 * (number % 3))).save(path)
    fsbench.run(Viewer, sampler="all-way", shots=2, preset="paper", **options)
    assert seen and all(views.shape[1] == 10 and torch.allclose(views, one[:, None], atol=1e-4) for one, views in seen)


def test_gda_on_one_plain_shot_is_not_applicable(options):
    found = fsbench.run("gda", sampler="all-way", shots=[1, 2], **options)
    assert found.accuracy.isna().tolist() == [True, False] and "no covariance" in found.note[0]
    assert fsbench.run("gda", sampler="all-way", shots=1, preset="paper", **options).accuracy.notna().all()


def test_proker_refuses_a_kernel_that_would_not_fit():
    np.savez("f.npz", features=np.random.default_rng(0).random((68_000, 16)), labels=["ant", "bee"] * 34_000)
    run = "run", "--method", "proker", "--dataset", "f.npz", "--ways", 2, "--shots", 33_000, "--episodes", 1
    assert "at most 65,536 support images" in cli(*run, "--backbone", tiny_clip(Path("clip"))).stderr


def test_prompts(options):
    def confidences(results, **settings):
        fsbench.run("zero-shot", sampler="all-way", shots=1, set=settings, results=results, **options)
        return fsbench.load_results(results, level="query").confidence

    assert confidences("usual").equals(confidences("texture", prompt="{} texture."))
    assert "Usual prompt on textures: '{} texture.'" in cli("table", "--results", "usual", "--notes", "all").stdout
    both = confidences("both", prompt="{} texture. | a {}, drawn")
    assert both.equals(confidences("listed", prompt=["a {}, drawn", "{} texture."]))
    assert not both.equals(confidences("usual"))
    run = "run", "--method", "zero-shot", "--dataset", "textures", "--backbone", "clip", "--shots", 1, "--queries", 1
    rows = cli_rows(*run, "--episodes", 2, "--no-control", "--grid", "prompt=[a {}, drawn],{} texture.")
    assert [row["settings"] for row in rows] == ['{"prompt": "a {}, drawn"}', '{"prompt": "{} texture."}']


def test_heads_that_read_names_compete_for_best(options):
    run = ["run", "--method", "tip-adapter,simpleshot", "--dataset", "textures", "--backbone", options["backbone"]]
    run += ["--sampler", "all-way", "--shots", "1,2,3", "--episodes", 2, "--set", "train_keys=true"]
    scores = np.array([float(row["accuracy"]) for row in cli_rows(*run)]).reshape(2, 3)
    line = next(line for line in cli(*run, "--format", "markdown").stdout.splitlines() if "Tip-Adapter-F" in line)
    assert ["**" in part for part in line.split("|")[2:5]] == (scores[0] >= scores[1]).tolist() and "**" in line


@pytest.mark.parametrize("name", HEADS)
def test_it_serves_predict(name, options):
    classifier = fsbench.Classifier.fit("textures/train", name, backbone=options["backbone"], set=SHORT.get(name))
    assert set(classifier.predict("textures/test")["class"]) <= set(classifier.classes)
