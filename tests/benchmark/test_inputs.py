"""Whatever changes an outside method's answers gives a new score, and nothing else does."""

import importlib
import json
import shutil
import sqlite3
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fsbench
from helpers import cli, cli_rows, sweep, write_folder

RUN = {"dataset": "digits", "shots": 1, "episodes": 20}
pytestmark = pytest.mark.usefixtures("empty_cache")

# It sees the whole image where the value is 1, and only its brightness where it is 0.
SOURCE = """
import json, os, sqlite3
from pathlib import Path
import numpy as np, torch
from safetensors.torch import load_file
import fsbench

HERE = Path(__file__).parent

def read():
    {route}

AT_IMPORT = read() if "{stage}" == "import" else None

class Mine(fsbench.Method):
    image_size = 8
    pretrained_on = ()

    def build(self):
        self.value = read() if "{stage}" == "build" else AT_IMPORT

    def embed(self, images, state):
        value = read() if "{stage}" == "embed" else self.value
        pixels = images.flatten(1)
        return pixels * float(value) + 1e-3 * pixels.sum(1, keepdim=True)

    def predict(self, support, labels, query):
        return -torch.cdist(query, support[labels.argsort()].unflatten(0, (5, -1)).mean(1))

class Trained(Mine):
    def fit(self, data, context):
        with open("fits", "a") as log:
            log.write("x")
        self.value = read()

    def state_dict(self):
        return {{"value": torch.tensor(float(self.value))}}

    def load_state_dict(self, state):
        self.value = state["value"]
"""


def write_library(value):
    Path("site-packages/shelf").mkdir(parents=True, exist_ok=True)
    Path("site-packages/shelf/__init__.py").write_text("from shelf.core import VALUE")
    Path("site-packages/shelf/core.py").write_text(f"VALUE = {value}")
    for name in ("shelf", "shelf.core"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write_marker(value):
    Path("own/marker").touch() if value else Path("own/marker").unlink(missing_ok=True)


def write_database(value):
    Path("store").unlink(missing_ok=True)
    with closing(sqlite3.connect("store")) as database:
        database.execute(f"PRAGMA user_version = {value}")


# How the method reads the value, and how the user changes it.
ROUTES = {
    "json": ('return json.load(open("config.json"))', lambda value, _: Path("config.json").write_text(str(value))),
    "torch": ('return torch.load(HERE / "w.pt")', lambda value, _: torch.save(torch.tensor(value), "own/w.pt")),
    "numpy": ('return np.load(os.environ["FILE"])', lambda value, _: np.save("w.npy", value)),
    "safetensors": (
        'return load_file(HERE / "w.safetensors")["w"]',
        lambda value, _: save_file({"w": torch.tensor(value)}, "own/w.safetensors"),
    ),
    "variable": ('return os.getenv("VALUE", "0")', lambda value, patch: patch.setenv("VALUE", str(value))),
    "library": ("import shelf; return shelf.VALUE", lambda value, _: write_library(value)),
    "exec": (
        'return eval((HERE / "value.py").read_text())',
        lambda value, _: Path("own/value.py").write_text(str(value)),
    ),
    "database": (
        'return sqlite3.connect("store").execute("PRAGMA user_version").fetchone()[0]',
        lambda value, _: write_database(value),
    ),
    "native, by a computed name": (
        'return load_file(f"{HERE}/{HERE.name}.tensors")["w"]',
        lambda value, _: save_file({"w": torch.tensor(value)}, "own/own.tensors"),
    ),
    "listing": ('return len(list(HERE.glob("mark*")))', lambda value, _: write_marker(value)),
    "unseen": ('return os.access(HERE / "marker", os.F_OK)', lambda value, _: write_marker(value)),
}


@pytest.fixture
def method(monkeypatch):
    """Writes the method, and returns how to change its value."""
    monkeypatch.setenv("FILE", "w.npy")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path("site-packages").absolute())])

    def write(route, stage):
        Path("own").mkdir()
        Path("own/mine.py").write_text(SOURCE.format(route=ROUTES[route][0], stage=stage))
        return lambda value: ROUTES[route][1](value, monkeypatch)

    return write


def sees(name="own/mine.py:Mine", **options):
    (accuracy,) = fsbench.run(name, **RUN | options).accuracy
    assert accuracy > 60 or accuracy < 45
    return int(accuracy > 60)


def stored(folder="results"):
    return len(list(Path(folder).glob("*.json")))


@pytest.mark.parametrize("stage", sweep(["import", "build", "embed"], but=["build"]))
@pytest.mark.parametrize("route", ROUTES)
def test_a_changed_input_gives_new_features_and_a_new_score(method, route, stage):
    change = method(route, stage)
    for value, files in ((1, 1), (1, 1), (0, 2), (0, 2)):
        change(value)
        assert (sees(), stored()) == (value, files)
    change(1)
    assert sees(results="new") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("route", sorted(ROUTES.keys() - {"unseen"}))
def test_an_input_that_only_fit_reads_counts_and_changing_it_back_costs_nothing(method, route):
    change = method(route, "fit")
    for value, folder, fits in ((1, "a", 1), (1, "a", 1), (0, "b", 2), (0, "a", 2), (1, "a", 2)):
        change(value)
        assert sees("own/mine.py:Trained", train_on="glyphs", results=folder) == value
        assert len(Path("fits").read_text()) == fits
    assert stored("a") == 2


def test_results_know_their_inputs_without_the_cache(method, empty_cache):
    change = method("json", "fit")
    for value, fits in ((1, 1), (1, 1), (0, 2), (1, 2)):
        change(value)
        assert (sees("own/mine.py:Trained", train_on="glyphs"), len(Path("fits").read_text())) == (value, fits)
        shutil.rmtree(empty_cache)
    inputs = json.loads(next(Path("results").glob("*.json")).read_text())["provenance"]["inputs"]
    assert "file config.json" in inputs and "file fits" not in inputs


def test_a_copy_of_the_folder_is_held_to_its_own_files(method):
    method("torch", "fit")(1)
    assert sees("own/mine.py:Trained", train_on="glyphs") == 1
    shutil.copytree("own", "copy")
    assert (sees("copy/mine.py:Trained", train_on="glyphs"), stored()) == (1, 1)
    torch.save(torch.tensor(0), "copy/w.pt")
    assert sees("copy/mine.py:Trained", train_on="glyphs") == 0


def test_a_table_does_not_mix_two_revisions_in_a_row(method):
    change = method("torch", "build")
    change(0), sees(), sees(shots=2)
    change(1), sees()
    table = cli("table").stdout
    assert "5w2s" not in table and "2 versions" in table and len(cli_rows("table")) == 3


def test_a_class_and_other_processes_are_watched_too(method, monkeypatch):
    change = method("json", "fit")
    monkeypatch.syspath_prepend("own")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    trained = importlib.import_module("mine").Trained
    for value, jobs in ((1, 2), (0, 1), (1, 1)):
        change(value)
        assert sees(trained, train_on="glyphs", jobs=jobs) == value
    assert Path("fits").read_text() == "xx"
    del sys.modules["mine"]


def test_an_interrupted_training_does_not_resume_under_other_inputs(method):
    change = method("json", "fit")
    name = with_fit("""
        saved = context.folder / "value"
        if not saved.exists():
            saved.write_text(str(read()))
        assert not os.access("stop", os.F_OK)
        self.value = float(saved.read_text())
    """)
    change(0), Path("stop").touch()
    with pytest.raises(fsbench.FsbenchError, match="AssertionError"):
        sees(name, train_on="glyphs")
    change(1), Path("stop").unlink()
    assert sees(name, train_on="glyphs") == 1


def test_what_a_method_writes_is_no_input(method):
    method("json", "fit")(1)
    name = with_fit("""
        super().fit(data, context)
        os.environ.setdefault("SAVING_METHOD", "1")
        os.makedirs(f"runs/{len(list(Path('runs').glob('*')))}")
        torch.save(torch.rand(3), "best.pt")
        torch.load("best.pt")
    """)
    for seeds in ([0], [0, 1], [0, 1], [0, 1, 2], [0]):
        fsbench.run(name, train_on="glyphs", seeds=seeds, **RUN)
    assert (Path("fits").read_text(), stored()) == ("xxx", 3)


def with_fit(body):
    Path("own/mine.py").write_text(
        f"{Path('own/mine.py').read_text()}\nclass Other(Trained):\n    def fit(self, data, context):\n"
        + textwrap.indent(textwrap.dedent(body), " " * 8)
    )
    return "own/mine.py:Other"


def test_a_file_that_appears_where_fit_looked_for_one_counts(method):
    change, name = method("json", "fit"), with_fit('self.value = read() if os.path.exists("config.json") else 1')
    assert sees(name, train_on="glyphs") == 1
    change(0)
    assert sees(name, train_on="glyphs") == 0


def test_what_is_read_natively_at_import_and_used_by_fit_counts(method):
    change, name = method("native, by a computed name", "import"), with_fit("self.value = AT_IMPORT")
    for value in (1, 0):
        change(value)
        assert sees(name, train_on="glyphs") == value


def test_a_file_that_fit_makes_once_counts_when_the_user_replaces_it(method):
    change = method("torch", "fit")
    name = with_fit("""
        if not (HERE / "w.pt").exists():
            torch.save(torch.tensor(1), HERE / "w.pt")
        super().fit(data, context)
    """)
    assert [sees(name, train_on="glyphs") for _ in range(2)] == [1, 1] and Path("fits").read_text() == "x"
    change(0)
    assert sees(name, train_on="glyphs") == 0


def test_a_fit_that_would_resume_from_another_seeds_weights_is_refused(method):
    method("torch", "fit")
    name = with_fit("""
        self.value = torch.load("last.pt") if os.path.exists("last.pt") else torch.ones(())
        torch.save(self.value, "last.pt")
    """)
    with pytest.raises(fsbench.FsbenchError, match=r"context\.folder"):
        fsbench.run(name, train_on="glyphs", seeds=[0, 1], **RUN)
    assert stored() == 1


def test_a_result_that_recorded_no_inputs_is_kept_and_not_served(method):
    method("json", "build")(1)
    sees()
    (path,) = Path("results").glob("*.json")
    document = json.loads(path.read_text())
    document["model"]["method_version"] = document["model"]["method_version"].removesuffix(".1")
    path.unlink()
    Path("results/mine_digits_5w1s_old_seed0.json").write_text(json.dumps(document))
    assert (sees(), stored()) == (1, 2)


@pytest.mark.parametrize("route", ["torch", "unseen"])
def test_a_saved_classifier_is_refused_once_its_embed_differs(method, route):
    change, examples = method(route, "build"), write_folder(Path("examples"), classes=5, per_class=1)
    change(1)
    fsbench.Classifier.fit(examples, "own/mine.py:Mine").save("saved")
    Path("own/mine.py").write_text(Path("own/mine.py").read_text() + "# an edit that changes no feature\n")
    assert fsbench.Classifier.load("saved", method="own/mine.py:Mine").predict(examples)["class"].is_unique
    change(0)
    with pytest.raises(fsbench.FsbenchError, match="has changed since it embedded"):
        fsbench.Classifier.load("saved", method="own/mine.py:Mine")
