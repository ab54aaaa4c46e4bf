"""Methods that tune the backbone: what the harness does for them, and P>M>F's recipe against a plain loop."""

import copy
import io
import re
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
from plain_finetuning import tuned_logits
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

import fsbench
from fsbench import evaluate
from fsbench.loaded import Given
from fsbench.methods.builtin import finetune_backbone
from fsbench.methods.toolkit.seeding import seeded
from helpers import REPOSITORY, TINY_BACKBONE, cli, cli_rows, instance_of

NAME = "finetune-backbone"
RUN = {"dataset": "digits", "backbone": TINY_BACKBONE, "shots": 2, "queries": 2, "episodes": 4}
RAW = {"pixel_mean": (0.4, 0.5, 0.6), "pixel_std": 0.25, "image_size": 32}


def small(kind):
    """The network, and the starts of the names in its last block and after it."""
    with seeded(kind):
        if kind == "resnet":
            return timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 2), 0, channels=(8, 8, 16, 16)), (
                "layer4.1.",
            )
        if kind == "vit":
            return timm.models.VisionTransformer(32, 8, num_classes=0, embed_dim=16, depth=3, num_heads=2), (
                "blocks.2.",
                "norm.",
            )
        if kind == "clip":
            vision = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
            clip = open_clip.CLIP(16, vision, {"layers": 1, "width": 8, "heads": 1})
            return clip.visual, ("transformer.resblocks.1.", "ln_post.", "proj")
        if kind == "densenet":
            return timm.models.DenseNet(4, (2, 2), 0), ("features.denseblock2.", "features.norm5.")
        layers = [nn.Sequential(nn.Conv2d(size, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()) for size in (3, 8, 8)]
        return nn.Sequential(*layers, nn.Flatten()), ("2.",)


def episode():
    with seeded("episode"):
        return torch.rand(6, 3, 32, 32), torch.tensor([0, 1, 2, 2, 1, 0]), torch.rand(4, 3, 32, 32)


def logits(network, **settings):
    instance = instance_of(NAME, backbone=network, set={"steps": 4, "learning_rate": 1e-3} | settings, **RAW)
    with seeded("tuning"):
        return instance.classify(*(part[None] for part in episode()), [Given()])[0]


@pytest.mark.parametrize(
    ("kind", "part", "views"),
    [
        *(("resnet", part, 0) for part in ("all", "norms", "last-block")),
        *((kind, "last-block", 2) for kind in ("resnet", "vit", "clip", "conv", "densenet")),
        ("vit", "norms", 2),
    ],
)
def test_it_is_the_recipe(kind, part, views):
    network, last = small(kind)
    plain, norms = copy.deepcopy(network).eval(), (nn.BatchNorm2d, nn.LayerNorm)
    for name, weight in plain.named_parameters():
        is_norm = isinstance(plain.get_submodule(name.rpartition(".")[0]), norms)
        weight.requires_grad_({"all": True, "norms": is_norm, "last-block": name.startswith(last)}[part])
    with seeded("tuning"):
        expected = tuned_logits(plain, *episode(), RAW["pixel_mean"], [0.25] * 3, 4, 1e-3, views)
    found = logits(network, part=part, views=views)
    moved = (found - logits(network, learning_rate=0)).norm()
    assert moved > 1e-3 and (found - expected).norm() < 0.02 * moved


def test_at_a_rate_of_zero_it_is_the_nearest_mean_by_cosine():
    class Cosine(fsbench.Method):
        frozen_backbone = True

        def predict(self, support, labels, query):
            means = torch.stack([support[labels == label].mean(0) for label in labels.unique()])
            return cosine_similarity(query[:, None], means, dim=-1)

    found = fsbench.run([NAME, Cosine], set={"learning_rate": 0}, **RUN)
    answers = [own.predicted.tolist() for _, own in fsbench.load_results(level="query").groupby("method")]
    assert found.method.tolist() == [NAME, "cosine", "simpleshot"] and answers[0] == answers[1]


def test_the_frozen_layers_see_each_view_once():
    network, images = small("resnet")[0], io.StringIO()  # a list would be restored with the network
    instance = instance_of(NAME, backbone=network, set={"part": "last-block", "steps": 30, "views": 3}, **RAW)
    first = next(module for module in instance.method.network.modules() if isinstance(module, nn.Conv2d))
    first.register_forward_hook(lambda module, inputs, output: print(len(output), file=images))
    instance.classify(*(part[None] for part in episode()), [Given()])
    assert (
        sum(map(int, images.getvalue().split())) == 6 * (1 + 3) + 30 + 6 + 4
    )  # with one stand-in a step, and the last pass


def test_a_support_in_pieces_gets_the_same_gradient(monkeypatch):
    network = small("conv")[0]
    whole = logits(network)
    monkeypatch.setattr(finetune_backbone, "batch_size", lambda *_: 1)
    torch.testing.assert_close(logits(network), whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip"])
def test_lora_tunes_adapters_alone_and_starts_from_the_backbone(kind):
    network = small(kind)[0]
    instance = instance_of(NAME, backbone=network, set={"part": "lora"}, **RAW)
    tuned = [name for name, weight in instance.method.network.named_parameters() if weight.requires_grad]
    assert tuned and all("lora_" in name for name in tuned)
    untuned = logits(network, learning_rate=0)
    torch.testing.assert_close(logits(network, part="lora", learning_rate=0), untuned, atol=1e-4, rtol=0)
    assert (logits(network, part="lora", learning_rate=0.01) - untuned).norm() > 1e-3


def test_each_episode_starts_from_the_backbone_whatever_was_done_to_it(empty_cache):
    starts = []

    class Careless(fsbench.Method):
        tunes_backbone = True

        def predict(self, support, labels, query):
            network = self.network
            weights = list(network.parameters())
            assert support.shape[1:] == (3, self.image_size, self.image_size)
            assert all(one.requires_grad and one.grad is None for one in weights) and not network.training
            starts.append((len(weights), sum(float(one.sum()) for one in network.state_dict().values())))
            network.head = nn.Linear(network.width, 5)
            cross_entropy(network.head(network.train()(support)), labels).backward()
            torch.optim.SGD(network.parameters(), 0.01).step()
            self.network = copy.deepcopy(network).eval().requires_grad_(False)
            weights[0].requires_grad_(False)
            return normalize(self.network(query)) @ normalize(self.network(support)).T @ torch.eye(5)[labels]

    fsbench.run(Careless, no_control=True, **RUN)
    assert len(starts) > 4 and len(set(starts)) == 1
    assert not list(empty_cache.glob("features/*/*")) and not list(empty_cache.glob("pixels/*"))


def test_a_backbone_that_fit_trains_is_where_each_episode_starts():
    class Trained(fsbench.NetworkMethod):
        tunes_backbone = True

        def fit(self, data, context):
            next(self.network.parameters()).data.fill_(0.25)[..., 0] = -0.5

        def predict(self, support, labels, query):
            first = next(self.network.parameters()).data
            assert set(first.unique().tolist()) == {0.25, -0.5}
            first.neg_()
            return -torch.cdist(self.network(query), self.network(support)) @ torch.eye(5)[labels]

    first = fsbench.run(Trained, train_on="glyphs", **RUN)
    assert first.method.tolist() == ["trained", "simpleshot"]


def test_the_manuals_example_passes_the_audit():
    manual = (REPOSITORY / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    Path("tuned.py").write_text(
        next(one for one in re.findall(r"```python\n(.*?)```", manual, re.S) if "tunes_" in one)
    )
    rows = cli_rows("audit", "--method", "tuned.py:Tuned", "--backbone", TINY_BACKBONE, "--set", "steps=2")
    assert {row["outcome"] for row in rows} == {"pass"}


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_interrupted_cell_goes_on_from_its_answers(is_edited, monkeypatch, empty_cache):
    options, calls, real = RUN | {"episodes": 8, "set": {"steps": 2}, "no_control": True}, [], evaluate._answers

    def answers(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return real(*arguments) / (2 if is_edited and len(calls) < 6 else 1)

    fsbench.run(NAME, results="unbroken", **options)
    monkeypatch.setattr(evaluate, "_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(evaluate, "_answers", answers)
    with pytest.raises(KeyboardInterrupt):
        fsbench.run(NAME, **options)
    fsbench.run(NAME, **options)
    assert len(calls) - 6 == (8 if is_edited else 1 + 3) and not list(empty_cache.glob("answers/*"))
    assert fsbench.load_results(level="query").equals(fsbench.load_results("unbroken", level="query"))


def test_a_setting_needs_an_effect_on_only_one_point_of_a_grid():
    run = "run", "--method", NAME, "--backbone", TINY_BACKBONE, "--set", "lora_rank=2", "--dry-run", "--grid"
    assert cli(*run, "part=norms,lora").exit_code == 0 and "no effect" in cli(*run, "part=norms,all").stderr


def test_features_cannot_be_tuned():
    np.savez("features.npz", image=["a.png"], features=[[1.0, 2.0]])
    assert "must run its backbone on images" in cli("run", "--method", NAME, "--backbone", "features.npz").stderr
