"""`run` tests an outside method's declarations before it believes the score."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fsbench
from helpers import Pixels, cli

RUN = {"dataset": "digits", "shots": 1, "episodes": 20}
pytestmark = pytest.mark.usefixtures("empty_cache")


class Centred(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support - support.mean(0), labels, query - query.mean(0))


class Declared(Centred):
    transductive = True


class Causal(Pixels):
    """Each query sees only those before it."""

    def predict(self, support, labels, query):
        return super().predict(
            support, labels, query + 0.3 * query.roll(1, 0) * (torch.arange(len(query)) > 0).view(-1, 1, 1, 1)
        )


class CentredVotes(Centred):
    def predict(self, support, labels, query):
        return nn.functional.one_hot(super().predict(support, labels, query).argmax(1), 5)


class Sampling(Pixels):
    def predict(self, support, labels, query):
        unseeded = torch.tensor(np.random.default_rng().normal(size=(len(query), 5)))
        return super().predict(support, labels, query) + 0.1 * (torch.randn(len(query), 5) + unseeded)


class Embedding(Pixels):
    layer = nn.Identity

    def build(self):
        self.network = self.layer()

    def embed(self, images, state):
        return self.network(images)


class Dropping(Embedding):
    layer = nn.Dropout


class Normalising(Embedding):
    def layer(self):
        return nn.BatchNorm2d(3)


class AdaptingNormalising(Normalising):
    def adapt(self, images):
        return None


class Evaluating(Normalising):
    def build(self):
        self.network = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3)).eval()


class Saturated(Pixels):
    def predict(self, support, labels, query):
        return (1000 * super().predict(support, labels, query)).exp()


FOUND = {
    Pixels: [],
    Declared: [],
    Sampling: [],
    Evaluating: [],
    Centred: ["other queries"],
    Causal: ["other queries"],
    CentredVotes: ["other queries"],
    Dropping: ["random embed"],
    Normalising: ["batch-dependent embed"],
    AdaptingNormalising: ["batch-dependent embed"],
    Saturated: ["ties"],
}


@pytest.mark.parametrize("method", FOUND)
def test_each_fault_is_warned_of_recorded_and_named_alone(method, caplog):
    row = fsbench.run(method, **RUN).iloc[0]
    (path,) = Path("results").glob("*.json")
    assert json.loads(path.read_text())["provenance"]["spot_check"] == FOUND[method]
    assert row.transductive == (
        method is Declared or bool({"other queries", "batch-dependent embed"} & {*FOUND[method]})
    )
    assert len(caplog.records) == len(FOUND[method]) and bool(row.note) == bool(FOUND[method])
    assert row.note in caplog.text and row.note in cli("table").stdout.replace("\n  ", " ")

    created = path.stat().st_mtime_ns
    assert fsbench.run(method, **RUN).iloc[0].transductive == row.transductive
    assert [file.stat().st_mtime_ns for file in Path("results").glob("*.json")] == [created]


def test_other_queries_are_noticed_where_the_shapes_vary():
    options = {"dataset": "glyphs", "sampler": "meta-dataset", "episodes": 5}
    assert fsbench.run([Centred, Pixels], **options).transductive.tolist() == [True, False]


@pytest.mark.parametrize(("name", "cause"), [("Dropping", "random"), ("Normalising", "batch"), ("Saturated", "ties")])
def test_they_fail_audit(name, cause):
    result = cli("audit", "--method", f"{__file__}:{name}", "--format", "csv")
    assert result.exit_code == 1
    assert any(line.split(",")[1:3] == ["spot check", "FAULT"] and cause in line for line in result.stdout.splitlines())


def test_unreliable_features_are_not_cached(empty_cache):
    fsbench.run([Dropping, Normalising], **RUN)
    assert not list(empty_cache.glob("features/*/*.safetensors"))
    fsbench.run(Evaluating, **RUN)
    assert list(empty_cache.glob("features/*/*.safetensors"))


def test_it_asks_for_under_a_twentieth_of_a_runs_work():
    work = {"episodes": 0, "images": 0}

    class Counting(Centred):
        def embed(self, images, state):
            work["images"] += len(images)
            return images

        def predict(self, support, labels, query):
            work["episodes"] += 1
            return super().predict(support, labels, query)

    fsbench.run(Counting, **RUN | {"episodes": 500})
    images = json.loads(next(Path("results").glob("*.json")).read_text())["provenance"]["images"]
    assert 500 < work["episodes"] < 525 and images < work["images"] < 1.05 * images


class Whole(Pixels):
    def build(self):
        self.mean, self.scale, self.drop = torch.zeros(3, 8, 8), torch.ones(3, 8, 8), nn.Dropout()

    def fit(self, data, context):
        pixels = torch.from_numpy(data.pixels(range(100), 8)) / 255
        self.mean, self.scale = pixels.mean(0), pixels.std(0) + 0.1
        self.drop.eval()

    def embed(self, images, state):
        return self.drop((images - self.mean).relu() / self.scale)

    def state_dict(self):
        return {"mean": self.mean, "scale": self.scale}

    def load_state_dict(self, state):
        vars(self).update(state)
        self.drop.eval()


class Partial(Whole):
    def state_dict(self):
        return {"mean": self.mean}


class Unloaded(Whole):
    def load_state_dict(self, state):
        self.drop.eval()


class Unbuilt(Partial):
    def build(self):
        self.drop = nn.Dropout()


class NoTensor(Whole):
    def state_dict(self):
        return {"mean": self.mean.numpy()}


class LeftTraining(Whole):
    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("method", "cause"),
    [(Partial, "scores differently"), (Unloaded, "scores differently"), (Unbuilt, "'scale'"), (NoTensor, "'mean'")],
)
def test_a_state_that_does_not_restore_is_an_error_every_time(method, cause, empty_cache):
    for _ in range(2):
        with pytest.raises(fsbench.FsbenchError, match=f"state_dict.*{cause}"):
            fsbench.run(method, train_on="glyphs", **RUN)
    assert not list(Path().glob("results/*.json")) and not list(empty_cache.glob("checkpoints/*.safetensors"))


GLOBAL_SOURCE = """
import torch
import fsbench

STATS = {"calls": 0}

class Counting(fsbench.NetworkMethod):
    image_size = 8

    def build(self):
        self.network = torch.nn.Linear(1, 1)

    def fit(self, data, context):
        STATS["calls"] += 1

    def predict(self, support, labels, query):
        support, query = ((images - STATS.get("mean", 0)).relu().flatten(1) for images in (support, query))
        return -torch.cdist(query, support[labels.argsort()].view(5, -1, 192).mean(1))

class Forgetting(Counting):
    def fit(self, data, context):
        STATS["mean"] = torch.from_numpy(data.pixels(range(100), 8)).float().mean(0) / 255
"""


def test_what_fit_leaves_in_a_global_is_an_error_if_a_score_depends_on_it(caplog):
    Path("globals.py").write_text(GLOBAL_SOURCE)
    with pytest.raises(fsbench.FsbenchError, match="does not restore"):
        fsbench.run("globals.py:Forgetting", train_on="glyphs", **RUN)
    assert len(fsbench.run("globals.py:Counting", train_on="glyphs", **RUN)) == 1 and "a global" not in caplog.text


class Remembering(Whole):
    learned = {}

    def fit(self, data, context):
        self.learned["images"] = len(data)


def test_a_class_that_cannot_be_read_again_is_warned_of_instead(caplog):
    fsbench.run(Whole, train_on="glyphs", **RUN)
    assert "class attribute" not in caplog.text
    fsbench.run(Remembering, train_on="glyphs", **RUN)
    assert "changed a class attribute or a global" in caplog.text


def test_a_whole_state_passes_and_training_mode_is_told_apart():
    whole, left = fsbench.run([Whole, LeftTraining], train_on="glyphs", **RUN).note
    assert whole == "" and ".eval()" in left


def test_a_result_from_before_the_spot_check_is_kept_and_pointed_out(caplog):
    fsbench.run(Pixels, **RUN)
    (path,) = Path("results").glob("*.json")
    document = json.loads(path.read_text())
    del document["provenance"]["spot_check"]
    path.write_text(json.dumps(document))
    fsbench.run(Pixels, **RUN)
    assert "without a spot check" in caplog.text and json.loads(path.read_text()) == document
    fsbench.run(Pixels, rescore=True, **RUN)
    assert json.loads(path.read_text())["provenance"]["spot_check"] == []
