"""`run` refuses a method whose score would be wrong, and only such a method."""

import copy
import random
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import fsbench
from fsbench.methods.api import registry
from helpers import OnFeatures, Pixels, cli, cli_rows, python

RUN = {"dataset": "digits", "shots": 1, "episodes": 20}
pytestmark = pytest.mark.usefixtures("empty_cache")
SHARED = {}


class Centred(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support - support.mean(0), labels, query - query.mean(0))


class Causal(Pixels):
    """Each query sees only the one before it."""

    def predict(self, support, labels, query):
        return super().predict(support, labels, query + 0.3 * torch.cat([query[:1] * 0, query[:-1]]))


class CentredVotes(Centred):
    def predict(self, support, labels, query):
        return one_hot(super().predict(support, labels, query).argmax(1), 5)


class Unseeded(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support, labels, query) + torch.tensor(np.random.default_rng().random(5))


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


class Vanishing(Pixels):
    sharpness = 1000

    def predict(self, support, labels, query):
        return (self.sharpness * super().predict(support, labels, query)).exp()


class SometimesVanishing(Vanishing):
    sharpness = 22


class Saturating(Pixels):
    def predict(self, support, labels, query):
        return (10 * super().predict(support, labels, query) + 60).sigmoid()


class DroppingInPredict(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support, labels, nn.Dropout(0.2)(query))


class Reversing(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support, labels, query.flip(0))


class AssumesSorted(Pixels):
    def predict(self, support, labels, query):
        return super().predict(support, labels.sort().values, query)


class Tuning(Pixels):
    def build(self):
        self.head = nn.Linear(192, 5)

    def tuned(self, head, support, labels, query):
        optimiser = torch.optim.SGD(head.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            cross_entropy(head(nn.Dropout(0.1)(support.flatten(1))), labels).backward()
            optimiser.step()
        return head(query.flatten(1))

    def predict(self, support, labels, query):
        return self.tuned(self.head, support, labels, query)


class TuningWithinABatch(Tuning):
    def classify(self, support, labels, query):
        head = copy.deepcopy(self.head)
        return torch.stack([self.tuned(head, *episode) for episode in zip(support, labels, query, strict=True)])


class Remembering(Pixels):
    """Its memory is plain floats, and counts only once it is full."""

    size = 1

    def build(self):
        self.memory = deque(maxlen=self.size)

    def predict(self, support, labels, query):
        shift = sum(self.memory) / self.size if len(self.memory) == self.size else 0
        self.memory.append(float(support.mean()))
        return super().predict(support - shift, labels, query)


class RememberingLate(Remembering):
    size = 25


class KeepingTheFirst(Pixels):
    def kept(self):
        return vars(self)

    def predict(self, support, labels, query):
        scale = self.kept().setdefault("scale", support.std(0) + 0.1)
        return super().predict(support / scale, labels, query / scale)


class KeepingTheFirstGlobally(KeepingTheFirst):
    def kept(self):
        return SHARED


class KeepingTheFirstBatch(Pixels):
    def embed(self, images, state):
        return images / vars(self).setdefault("scale", images.std(0) + 0.1)


class KeepingTheFirstSupport(Pixels):
    def adapt(self, images):
        return vars(self).setdefault("scale", images.std(0) + 0.1)

    def embed(self, images, state):
        return images / state


class WarmStarting(Pixels):
    def build(self):
        self.classifier = SGDClassifier(random_state=0)

    def fitted(self, classifier, support, labels, query):
        classifier.partial_fit(support.flatten(1), labels, classes=range(5))
        return classifier.decision_function(query.flatten(1))

    def predict(self, support, labels, query):
        return self.fitted(self.classifier, support, labels, query)


STATE = "depend on earlier episodes"
FAULTS = {
    **dict.fromkeys([Centred, Causal, CentredVotes], "transductive = True"),
    **dict.fromkeys([Normalising, AdaptingNormalising], "other images of a batch"),
    **dict.fromkeys([Vanishing, SometimesVanishing, Saturating], "logarithms"),
    **dict.fromkeys([Unseeded, Tuning, Remembering, RememberingLate, WarmStarting], STATE),
    **dict.fromkeys([KeepingTheFirst, KeepingTheFirstGlobally, KeepingTheFirstBatch, KeepingTheFirstSupport], STATE),
    **dict.fromkeys([Dropping, DroppingInPredict], "random_features = True"),
    Reversing: "do not follow the queries",
    AssumesSorted: "follow the support's labels",
    TuningWithinABatch: "others in the batch",
}


@pytest.mark.parametrize("method", FAULTS)
def test_a_fault_is_refused_every_time_and_nothing_is_stored(method, empty_cache):
    for _ in range(2):
        with pytest.raises(fsbench.FsbenchError, match=f"is refused: .*{FAULTS[method]}"):
            fsbench.run(method, **RUN | {"shots": [1, 2]})
    assert not Path("results").exists() and not list(empty_cache.glob("features/*/*.safetensors"))


class DeclaredTransductive(Centred):
    transductive = True


class DeclaredRandom(Dropping):
    random_features = True


class Sampling(Pixels):
    def predict(self, support, labels, query):
        noise = torch.randn(len(query), 5) + torch.tensor(np.random.normal(size=5)) + random.random()
        return super().predict(support, labels, query) + 0.3 * noise


class SamplingByItself(Pixels):
    def build(self):
        self.own = SimpleNamespace(numpy=np.random.default_rng(0), torch=torch.Generator().manual_seed(0))

    def predict(self, support, labels, query):
        noise = torch.randn(len(query), 5, generator=self.own.torch) + torch.tensor(self.own.numpy.normal(size=5))
        return super().predict(support, labels, query) + 0.3 * noise


class TuningACopy(Tuning):
    def predict(self, support, labels, query):
        return self.tuned(copy.deepcopy(self.head), support, labels, query)


class SeedingItself(WarmStarting):
    def predict(self, support, labels, query):
        return self.fitted(SGDClassifier(random_state=0), support, labels, query)


class Evaluating(Embedding):
    def layer(self):
        return nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3)).eval()


class Lazy(Embedding):
    def layer(self):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(64))

    def predict(self, support, labels, query):
        projection = vars(self).setdefault("projection", torch.randn(64, 64))
        return super().predict(support @ projection, labels, query @ projection)


class Caching(Pixels):
    def build(self):
        self.calls, self.distances = 0, {}

    def predict(self, support, labels, query):
        self.calls += 1
        key = tuple(part.numpy().tobytes() for part in (support, labels, query))
        return self.distances.setdefault(key, super().predict(support, labels, query))


class Rescaling(Pixels):
    def predict(self, support, labels, query):
        scores = super().predict(support, labels, query)
        return scores / scores.std()


class Voting(Pixels):
    def predict(self, support, labels, query):
        nearest = torch.cdist(query.flatten(1), support.flatten(1)).topk(3, largest=False).indices
        return one_hot(labels, 5)[nearest].sum(1)


SOUND = [DeclaredTransductive, DeclaredRandom, Sampling, SamplingByItself, TuningACopy, SeedingItself, Evaluating]


@pytest.mark.parametrize("method", [*SOUND, Lazy, Caching, Rescaling, Voting])
def test_a_sound_method_gets_no_alarm_and_its_result_is_reused(method, caplog):
    options = RUN | {"shots": [3, 5]}
    table = fsbench.run(method, **options)
    stamps = {path: path.stat().st_mtime_ns for path in Path("results").iterdir()}
    assert table.accuracy.min() > 30 and not caplog.records and not table.note.any()
    assert fsbench.run(method, **options).equals(table)
    assert {path: path.stat().st_mtime_ns for path in Path("results").iterdir()} == stamps
    assert fsbench.run(method, results="alone", **RUN | {"shots": 5}).accuracy[0] == table.accuracy[1]


@pytest.mark.parametrize("method", [Normalising, Remembering])
def test_a_classifier_is_checked_too(method, folder):
    with pytest.raises(fsbench.FsbenchError, match="is refused"):
        fsbench.Classifier.fit(folder, method)


class LazyNetwork(fsbench.NetworkMethod, Lazy):
    def fit(self, data, context):
        self.network(torch.rand(1, 3, 8, 8))


def test_a_lazy_layer_is_stored_and_restored():
    assert fsbench.run(LazyNetwork, train_on="glyphs", **RUN).accuracy[0] > 30


def test_random_features_are_not_cached(empty_cache):
    fsbench.run(DeclaredRandom, **RUN)
    assert not list(empty_cache.glob("features/*/*.safetensors"))
    fsbench.run(Evaluating, **RUN)
    assert list(empty_cache.glob("features/*/*.safetensors"))


def test_faults_are_found_where_the_shapes_vary():
    with pytest.raises(fsbench.FsbenchError, match="transductive"):
        fsbench.run([Centred, Pixels], dataset="glyphs", sampler="meta-dataset", episodes=5)
    assert fsbench.load_results().method.tolist() == ["pixels"]


class CentredFeatures(Centred, OnFeatures):
    pass


def test_the_command_exits_with_2_and_stores_no_control():
    result = cli("run", "--method", f"{__file__}:CentredFeatures", "--dataset", "digits", "--episodes", 5)
    assert result.exit_code == 2 and "Traceback" not in result.stderr and not Path("results").exists()


def test_a_built_in_method_is_checked_too(monkeypatch):
    method = registry.find("centroid").load()
    classify = method.classify
    monkeypatch.setattr(method, "classify", lambda self, s, labels, q: classify(self, s, labels, q - q.mean(1, True)))
    with pytest.raises(fsbench.FsbenchError, match="centroid is refused"):
        fsbench.run("centroid", **RUN)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("Dropping", "embed is not random"), ("Tuning", "no state between episodes"), ("TuningACopy", None)],
)
def test_audit_shows_the_same_findings(name, fault):
    result = cli("audit", "--method", f"{__file__}:{name}", "--format", "csv")
    faults = [line.split(",")[1] for line in result.stdout.splitlines() if ",FAULT," in line]
    assert (result.exit_code, faults) == ((1, [fault]) if fault else (0, []))


def test_it_asks_for_under_a_twentieth_of_a_runs_work():
    work = {"episodes": 0, "images": 0}
    count = work.update  # the checker puts the dictionary back, unless it cannot reach it
    read = work.get

    class Counting(Pixels):
        def embed(self, images, state):
            count(images=read("images") + len(images))
            return images

        def predict(self, support, labels, query):
            count(episodes=read("episodes") + 1)
            return super().predict(support, labels, query)

    fsbench.run(Counting, **RUN | {"episodes": 500})
    assert 500 < work["episodes"] < 525 and 1797 < work["images"] < 1.05 * 1797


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


class PartialAtThreeShots(Partial):
    def predict(self, support, labels, query):
        assert len(labels) == 15
        return super().predict(support, labels, query)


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


class IntoItsClass(Whole):
    weights = torch.ones(3, 8, 8)

    def fit(self, data, context):
        type(self).weights = torch.rand(3, 8, 8)

    def embed(self, images, state):
        return images * self.weights


class IntoAGlobal(Whole):
    def fit(self, data, context):
        SHARED["weights"] = torch.rand(3, 8, 8)

    def embed(self, images, state):
        return images * SHARED.get("weights", 1)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        *((method, "scores differently") for method in (Partial, PartialAtThreeShots, Unloaded)),
        *((method, "scores differently") for method in (IntoItsClass, IntoAGlobal, f"{__file__}:IntoAGlobal")),
        (Unbuilt, "'scale'"),
        (NoTensor, "'mean'"),
    ],
)
def test_a_state_that_does_not_restore_is_an_error_every_time(method, cause, empty_cache):
    for _ in range(2):
        with pytest.raises(fsbench.FsbenchError, match=f"state_dict.*{cause}"):
            fsbench.run(method, train_on="glyphs", **RUN | {"shots": 3})
    assert not list(Path().glob("results/*.json")) and not list(empty_cache.glob("checkpoints/*.safetensors"))


@pytest.mark.parametrize(("name", "cause"), [("Partial", "does not restore"), ("PartialAtThreeShots", "min_shots")])
def test_train_stores_no_model_that_it_has_not_checked(name, cause):
    result = cli("train", "--method", f"{__file__}:{name}", "--output", "model")
    assert result.exit_code == 2 and cause in result.stderr and not Path("model").exists()


class SharingANetwork(fsbench.NetworkMethod, Embedding):
    shared = nn.Conv2d(3, 3, 1)

    def layer(self):
        return self.shared

    def fit(self, data, context):
        context.train(self.network, lambda step: self.network(torch.rand(1, 3, 8, 8)).square().mean())


class CopyingANetwork(SharingANetwork):
    def layer(self):
        return copy.deepcopy(self.shared)


def test_one_seed_does_not_train_on_from_anothers_weights():
    options = RUN | {"train_on": "glyphs", "seeds": [0, 1], "set": {"steps": 2}}
    with pytest.raises(fsbench.FsbenchError, match="Create the network in build"):
        fsbench.run(SharingANetwork, **options)
    assert fsbench.run(CopyingANetwork, **options).seeds[0] == 2


class TooLargeTwice(Whole):
    def fit(self, data, context):
        super().fit(data, context)
        (context.folder / "progress").touch()

    def load_state_dict(self, state):
        raise MemoryError


def test_too_little_memory_for_the_check_is_no_fault_and_loses_no_training(empty_cache):
    with pytest.raises(fsbench.FsbenchError, match="not enough memory") as raised:
        fsbench.run(TooLargeTwice, train_on="glyphs", **RUN)
    assert "refused" not in str(raised.value) and list(empty_cache.glob("training/*/progress"))


def test_training_mode_is_told_apart_from_a_partial_state():
    with pytest.raises(fsbench.FsbenchError, match="embed is random"):
        fsbench.run(LeftTraining, train_on="glyphs", **RUN)


LOGGING = """
import logging, queue, threading, time
import torch
import fsbench

LOSSES, EVENTS = [], queue.Queue()

class Logging(fsbench.NetworkMethod):
    image_size = 8

    def build(self):
        self.network = torch.nn.Linear(192, 16)

    def fit(self, data, context):
        log = open(f"events-{time.time_ns()}.log", "w")
        self.writer = threading.Thread(target=lambda: log.write(EVENTS.get()))
        self.writer.start()
        EVENTS.put("started")
        LOSSES.append(time.time())
        logging.getLogger("mine").info("trained")

    def predict(self, support, labels, query):
        return -torch.cdist(self.network(query.flatten(1)), self.network(support[labels.argsort()].flatten(1)))
"""


@pytest.mark.sweep
def test_what_fit_logs_is_kept_and_raises_no_alarm():
    Path("logging_method.py").write_text(LOGGING)
    source = f"""
        import logging, fsbench, logging_method
        warned = []
        logging.getLogger("fsbench").addFilter(lambda record: record.levelno >= 30 and warned.append(record))
        fsbench.run(logging_method.Logging, train_on="glyphs", **{RUN})
        print(len(logging_method.LOSSES), len(warned))
    """
    assert [python(source) for _ in range(2)] == ["1 0\n", "0 0\n"]


class TrainingUnseeded(Whole):
    def fit(self, data, context):
        self.scale = torch.tensor(np.random.default_rng().random((3, 8, 8)) + 0.1).float()


def test_audit_also_trains_twice():
    assert cli_rows("audit", "--method", f"{__file__}:Whole")[-1]["outcome"] == "pass"
    result = cli("audit", "--method", f"{__file__}:TrainingUnseeded", "--format", "csv")
    assert result.exit_code == 1 and "deterministic,FAULT" in result.stdout
