"""A method gets only what it may see, and changes nothing but itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fsbench
from helpers import OnFeatures, Pixels, built, cli, cli_rows, write_folder

RUN = {"dataset": "digits", "shots": 1, "episodes": 20}
pytestmark = pytest.mark.usefixtures("empty_cache")


def write_shades(root, classes=6, per_class=40):
    """An image's red value is its class number, and its green value its own."""
    for label in range(classes):
        (root / f"secret{label}").mkdir(parents=True)
        for number in range(per_class):
            Image.new("RGB", (8, 8), (label, number, 0)).save(root / f"secret{label}" / f"{number}.png")
    return root


def labels_in(images):
    return (255 * images[:, 0, 0, 0]).round().long().tolist()


def share_beside_their_class(labels):
    return (np.diff(labels) == 0).mean()


@pytest.mark.parametrize("protocol", ["standard", "azs-1"])
def test_embed_gets_no_class_order(tmp_path, protocol):
    seen = []

    class Watching(Pixels):
        def embed(self, images, state):
            seen.extend(labels_in(images))
            return images

    fsbench.run(Watching, **RUN | {"dataset": write_shades(tmp_path / "shades"), "protocol": protocol})
    assert len(seen) > 200 and share_beside_their_class(seen) == pytest.approx(1 / 6, abs=0.08)


def test_an_unsupervised_fit_finds_no_class_in_its_data(tmp_path):
    given = []

    class Prying(Pixels):
        def fit(self, data, context):
            given.append(data)

    fsbench.run(Prying, train_on=write_shades(tmp_path / "shades"), **RUN)
    (data,), everything = given, np.arange(240)
    for view in (data, *data.parts, data.select(everything), data.altered(turns=1), fsbench.Images.join([data])):
        names = view.names(everything)
        labels = view.pixels(np.argsort(names), 8)[:, 0, 0, 0].astype(int)
        assert len(set(names)) == 240 and "secret" not in f"{names} {view!r}"
        assert share_beside_their_class(labels) == pytest.approx(1 / 6, abs=0.08)


class Zeroing(OnFeatures):
    def build(self):
        for parameter in list(self.backbone.extractor(self.device).parameters())[:3]:
            parameter.data.neg_()


class Hooking(OnFeatures):
    def build(self):
        self.backbone.extractor().register_forward_hook(lambda module, inputs, output: output[:, :3])


class Scribbling(OnFeatures):
    def predict(self, support, labels, query):
        scores = super().predict(support, labels, query)
        support.zero_(), query.zero_(), labels.zero_()
        return scores


@pytest.mark.sweep
@pytest.mark.parametrize("method", [Zeroing, Hooking, Scribbling])
def test_what_a_method_alters_reaches_no_other_method_or_later_run(method, monkeypatch, tmp_path):
    options = RUN | {"preset": "smoke", "episodes": 6}
    own, _, beside = fsbench.run([method, "centroid"], **options).accuracy
    later = fsbench.run("simpleshot", results="later", **options).accuracy[0]
    monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path / "other"))
    plain, alone = fsbench.run(OnFeatures, results="alone", **options).accuracy
    assert beside == later == alone and (own == plain) == (method is Scribbling)


def test_a_helper_may_have_any_name():
    def helper(*arguments):
        raise AssertionError

    names = [
        "_check",
        "_traits",
        "_build",
        "_state",
        "_validate",
        "_prepare",
        "_adapts",
        "check",
        "traits",
        "spec",
        "network",
        "strip",
        "train",
    ]
    clashing = type("Clashing", (Pixels,), dict.fromkeys(names, helper))
    clashed, plain = fsbench.run([clashing, Pixels], **RUN).accuracy
    assert clashed == plain


class Reusing(Pixels):
    def build(self):
        self.buffers = {}

    def filled(self, values):
        return self.buffers.setdefault(values.shape, torch.empty_like(values)).copy_(values)

    def embed(self, images, state):
        return self.filled(images)

    def predict(self, support, labels, query):
        return self.filled(super().predict(support, labels, query))


class ReusingNumpy(Reusing):
    def predict(self, support, labels, query):
        return super().predict(support, labels, query).numpy()


def test_an_output_buffer_may_be_used_again():
    table = fsbench.run([Pixels, Reusing, ReusingNumpy], **RUN)
    assert table.accuracy.nunique() == 1 and not table.note.any()


def test_in_domain_goes_by_content_and_not_by_name():
    write_folder(Path("a/images"), classes=20, per_class=8)
    write_folder(Path("b/images"), classes=20, per_class=8, first_label=50)
    shutil.copytree("a/images", "renamed")
    split = ["--class-split", "50,25,25"]
    cli(
        "train",
        "--method",
        "psco",
        "--preset",
        "smoke",
        "--train-on",
        "a/images",
        *split,
        "--output",
        "psco.safetensors",
    )
    run = [
        "run",
        "--method",
        "psco",
        "--checkpoint",
        "psco.safetensors",
        "--shots",
        1,
        "--queries",
        7,
        "--episodes",
        30,
    ]

    def outcome(dataset, *options):
        results = Path(f"results-{len(list(Path().glob('results-*')))}")
        result = cli(*run, *split, "--dataset", dataset, "--results", results, *options)
        assert result.exit_code == 0, result.stderr
        return "trained on this dataset" in " ".join(result.stdout.lower().split()), fsbench.load_results(
            results, level="query"
        ).predicted.tolist()

    adapted = ("--set", "adaptation=always")
    assert outcome("b/images") == (False, outcome("b/images", *adapted)[1])
    assert outcome("renamed") == outcome("a/images") == (True, outcome("a/images")[1])
    assert outcome("a/images") != outcome("a/images", *adapted)


def test_a_namesake_gives_neither_leakage_nor_a_fixed_set(monkeypatch):
    for folder, first_label in (("a", 0), ("b", 50)):
        write_folder(Path(folder, "images"), names=list("012345"), per_class=20, first_label=first_label)
    cli("train", "--method", "protonet", "--preset", "smoke", "--train-on", "a/images", "--output", "b/p.safetensors")
    monkeypatch.chdir("b")
    run = ["run", "--method", "protonet", "--checkpoint", "p.safetensors", "--shots", 1, "--episodes", 2]
    assert cli_rows(*run, "--dataset", "images")[0]["leakage"] == "unknown"
    assert cli_rows(*run, "--dataset", "../a/images")[0]["leakage"] == "leaked"
    assert "--fixed-from" in cli(*run, "--dataset", "digits", "--protocol", "azs-2").stderr


def test_an_unfrozen_copy_of_the_backbone_gets_gradients():
    backbone, images = built(OnFeatures).backbone, torch.rand(2, 3, 32, 32)
    assert not backbone.embed(images).requires_grad
    backbone.extractor().requires_grad_(True)(images).sum().backward()
    assert next(backbone.extractor().parameters()).grad.abs().sum() > 0
