import sys
from pathlib import Path

import pytest

import fsbench
from fsbench.methods.api import registry
from helpers import PIXELS_SOURCE, Pixels, cli, cli_rows

RUN = ["run", "--dataset", "digits", "--shots", 1, "--episodes", 20]

LEARNER = """
from dataclasses import dataclass
import torch
import fsbench

class Whitened(fsbench.Method):
    image_size = 8
    pretrained_on = ()
    max_ways = 5

    @dataclass
    class Settings:
        floor: float = 0.1

    presets = {"smoke": {"floor": 0.5}}

    def fit(self, data, context):
        open("fits", "a").write("x")
        self.scale = (torch.from_numpy(data.pixels(range(len(data)), self.image_size)) / 255).std(0)

    def embed(self, images, state):
        return (images / (self.scale + self.settings.floor)).flatten(1)

    def predict(self, support, labels, query):
        return -torch.cdist(query, support[labels.argsort()])
"""
STORED_STATE = """
    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]
"""


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_registered", {})


def test_a_method_in_a_file_runs_and_an_edit_is_a_new_row():
    Path("mine.py").write_text(PIXELS_SOURCE)
    (before,) = cli_rows(*RUN, "--method", "mine.py:Pixels")
    Path("mine.py").write_text(PIXELS_SOURCE.replace("return -torch", "return +torch"))
    (after,) = cli_rows(*RUN, "--method", "mine.py:Pixels")
    assert float(before["accuracy"]) > 60 > 10 > float(after["accuracy"])
    assert (before["method"], before["leakage"]) == ("pixels", "unknown")
    table = cli("table").stdout
    assert len(cli_rows("table")) == 2 and f"{float(after['accuracy']):.2f} ±" in table and "2 versions" in table


def test_an_edit_to_a_module_that_it_imports_is_noticed():
    Path("mine.py").write_text(
        "from my_sign import SIGN\n" + PIXELS_SOURCE.replace("return -torch", "return SIGN * torch")
    )
    accuracies = []
    for sign in ("-1", "1"):
        Path("my_sign.py").write_text(f"SIGN = {sign}")
        accuracies.append(float(cli_rows(*RUN, "--method", "mine.py:Pixels")[0]["accuracy"]))
    assert accuracies[0] > 60 > 10 > accuracies[1]


def test_classes_from_a_factory_never_share_a_result():
    def make(sign):
        class Signed(Pixels):
            def predict(self, support, labels, query):
                return sign * super().predict(support, labels, query)

        return Signed

    right, wrong = (fsbench.run(make(sign), dataset="digits", shots=1, episodes=20).accuracy[0] for sign in (1, -1))
    assert right > 60 > 10 > wrong


@pytest.mark.parametrize(("source", "fits"), [(LEARNER, "xx"), (LEARNER + STORED_STATE, "x")])
def test_a_trained_method_is_stored_only_if_it_says_how(source, fits):
    Path("mine.py").write_text(source)
    for episodes in (20, 21, 21):
        (row,) = cli_rows(*RUN, "--method", "mine.py:Whitened", "--train-on", "glyphs", "--episodes", episodes)
    assert Path("fits").read_text() == fits and float(row["accuracy"]) > 55


def test_its_settings_presets_and_limits_are_honoured():
    Path("mine.py").write_text(LEARNER)
    run = [*RUN, "--method", "mine.py:Whitened", "--train-on", "glyphs"]
    assert cli_rows(*run, "--preset", "smoke")[0]["settings"] == '{"floor": 0.5}'
    assert cli_rows(*run, "--set", "whitened.FLOOR=2")[0]["settings"] == '{"floor": 2.0}'
    assert "at most 5 ways" in cli(*run, "--ways", 6).stderr


def test_a_frozen_backbone_method_gets_features_and_a_control():
    class OnFeatures(Pixels):
        frozen_backbone = True

    table = fsbench.run([OnFeatures, "centroid"], dataset="digits", preset="smoke", shots=5, episodes=10)
    assert table.method.tolist() == ["on-features", "centroid", "simpleshot"]
    assert table.accuracy[0] == table.accuracy[1]


def test_an_entry_point_adds_a_method(tmp_path, monkeypatch):
    (tmp_path / "extra_methods.py").write_text(PIXELS_SOURCE)
    (tmp_path / "extra-1.0.dist-info").mkdir()
    (tmp_path / "extra-1.0.dist-info" / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (tmp_path / "extra-1.0.dist-info" / "entry_points.txt").write_text(
        "[fsbench.methods]\nraw = extra_methods:Pixels\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "raw" in cli("list").stdout
    assert cli_rows(*RUN, "--method", "RAW")[0]["method"] == "raw"


def test_register_gives_a_name_that_cannot_be_taken_twice():
    assert fsbench.register(Pixels) is Pixels
    assert fsbench.run("pixels", dataset="digits", shots=1, episodes=2).method[0] == "pixels"
    for name, message in (("pixels", "is taken"), ("CAMeLU", "is built in")):
        with pytest.raises(fsbench.FsbenchError, match=message):
            fsbench.register(type("Impostor", (Pixels,), {"name": name}))


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        (PIXELS_SOURCE, "mine.py:Pixel", "Did you mean 'Pixels'"),
        (PIXELS_SOURCE, "mine.py", "file.py:ClassName"),
        (PIXELS_SOURCE, "other.py:Pixels", "does not exist"),
        ("\nimport absent_library", "mine.py:Pixels", "line 2: ModuleNotFoundError"),
        ("class Pixels(", "mine.py:Pixels", "SyntaxError"),
        ("class Pixels: pass", "mine.py:Pixels", "not a subclass"),
        ("import fsbench\nclass Pixels(fsbench.Method): pass", "mine.py:Pixels", "neither predict nor classify"),
    ],
)
def test_a_bad_plug_in_is_explained(source, spec, message):
    Path("mine.py").write_text(source)
    result = cli(*RUN, "--method", spec)
    assert result.exit_code == 2 and message in result.stderr
