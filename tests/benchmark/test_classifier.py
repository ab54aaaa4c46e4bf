"""`fsbench.Classifier`, and the options of `predict` that use it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import NearestCentroid

import fsbench
from fsbench.predict.held_out import hold_out, likeness
from helpers import FIXTURES, PIXELS_SOURCE, Pixels, cli, cli_rows, encode, picture, python, write_folder
from layouts import photo, write

NEW = [picture(label, 99) for label in range(3)]


@pytest.fixture
def examples(tmp_path):
    for place, image in enumerate([*NEW, Image.new("RGB", (16, 16), "red")]):
        write(tmp_path / "new" / f"{place}.png", encode(image))
    return write_folder(tmp_path / "examples", classes=3, per_class=7)


def test_it_answers_as_the_command_does_for_every_form_of_image(examples):
    model = fsbench.Classifier.fit(examples)
    expected = pd.DataFrame(json.loads(cli("predict", "examples", "new", "--format", "json").stdout))
    pd.testing.assert_frame_equal(model.predict("new"), expected, atol=1e-3)
    mixed = model.predict([NEW[2], "new/0.png", Path("new/2.png"), np.asarray(NEW[1]), encode(NEW[0])])
    assert mixed["class"].tolist() == ["class2", "class0", "class2", "class1", "class0"]
    assert mixed.image.tolist() == ["0", "new/0.png", "new/2.png", "3", "4"]
    assert [len(model.predict(given)) for given in (NEW[0], np.asarray(NEW[0]), np.stack(NEW), [])] == [1, 1, 3, 0]
    assert model.classes == ("class0", "class1", "class2")


SAVED = {
    "finetune": {"set": {"tuning_steps": 3}, "preprocess": "native", "image_size": 40},
    "simclr": {"train_on": "glyphs", "set": {"classifier": "knn"}},
    **{name: {"train_on": "glyphs"} for name in ("camelu", "cnaps", "maml", "beclr")},
}


@pytest.mark.sweep
def test_saved_classifiers_answer_alike_in_another_process_with_nothing_else(examples, monkeypatch):
    expected = {}
    for name, options in SAVED.items():
        model = fsbench.Classifier.fit(examples, name, preset="smoke", **options)
        model.save(name)
        expected[name] = model.predict("new", reject=0.2).to_json(double_precision=5)
    shutil.rmtree(examples)
    monkeypatch.setenv("FSBENCH_CACHE", str(Path("another cache").absolute()))
    source = """
        import sys, fsbench
        for name in sys.argv[1:]:
            print(fsbench.Classifier.load(name).predict("new", reject=0.2).to_json(double_precision=5))
    """
    assert dict(zip(SAVED, python(source, *SAVED).splitlines(), strict=True)) == expected


def test_the_command_saves_and_uses_a_classifier(examples):
    first = cli_rows("predict", "examples", "new", "--reject", 0.05, "--save", "kept.safetensors")
    assert [row["class"] for row in first] == ["class0", "class1", "class2", ""] and first[3]["nearest"]
    assert "exists" in cli("predict", "examples", "--save", "kept.safetensors").stderr
    (facts,) = cli_rows("predict", "examples", "--save", "kept.safetensors", "--overwrite")
    accuracy = fsbench.Classifier.load("kept.safetensors").leave_one_out_accuracy
    assert float(facts["leave_one_out_accuracy"]) == pytest.approx(accuracy, abs=1e-4)
    shutil.rmtree(examples)
    assert cli_rows("predict", "--classifier", "kept.safetensors", "new", "--reject", 0.05) == first
    for arguments, message in (
        (["new", "--preset", "paper"], "with --preset quick"),
        (["new", "--seed", 1], "takes no"),
        (["new", "--reject", 5], "a share"),
    ):
        assert message in cli("predict", "--classifier", "kept.safetensors", *arguments).stderr


def test_leave_one_out_accuracy_is_scikit_learns(tmp_path):
    images, labels = [photo(seed, 8) for seed in range(40)], np.arange(40) % 3
    pixels = np.stack(images).reshape(40, -1)
    expected = 100 * cross_val_score(NearestCentroid(), pixels, labels, cv=LeaveOneOut()).mean()
    model = fsbench.Classifier.fit(list(zip(images, labels, strict=True)), Pixels)
    assert model.leave_one_out_accuracy == pytest.approx(expected) and 10 < expected < 60


@pytest.mark.parametrize("one_at_a_time", [True, False])
def test_the_threshold_refuses_its_share_of_held_out_examples_and_of_new_ones(one_at_a_time):
    torch.manual_seed(0)
    centres, labels = torch.randn(4, 16), torch.arange(4).repeat_interleave(100)
    support, new = (centres[labels] + torch.randn(400, 16) for _ in range(2))
    held = hold_out(lambda s, _, q: q @ centres.T, support, labels, one_at_a_time=one_at_a_time, has_features=True)
    others = ~torch.eye(400, dtype=torch.bool)
    alone = torch.cat([likeness(support[kept], labels[kept], support[~kept]) for kept in others])
    assert (alone < held.threshold(0.05)).sum() == 20
    assert (likeness(support, labels, new) < held.threshold(0.05)).float().mean() == pytest.approx(0.05, abs=0.03)


def test_reject_needs_examples_to_hold_out(tmp_path):
    model = fsbench.Classifier.fit(write_folder(tmp_path / "few", per_class=1), Pixels)
    assert model.leave_one_out_accuracy is None
    with pytest.raises(fsbench.FsbenchError, match="a class with two"):
        model.predict(NEW, reject=0.05)


def test_new_deep_images_get_the_examples_range():
    def grey(value):
        return Image.fromarray(np.full((8, 8), value, np.uint16))

    for name, value in (("dark", 500), ("light", 3500)):
        write(Path(f"examples/{name}/0.png"), encode(grey(value)))
    write(Path("dark.png"), encode(grey(510)))
    fsbench.Classifier.fit("examples", Pixels).save("model.safetensors")
    model = fsbench.Classifier.load("model.safetensors", method=Pixels)
    assert [model.predict(image)["class"].item() for image in ("dark.png", grey(510))] == ["dark", "dark"]


def test_loading_runs_no_code_that_the_file_names(examples):
    Path("pixels.py").write_text(PIXELS_SOURCE + "\nopen('ran', 'w').close()")
    first = cli_rows("predict", "examples", "new", "--method", "pixels.py:Pixels", "--save", "kept.safetensors")
    Path("ran").unlink()
    again = ["predict", "--classifier", "kept.safetensors", "new"]
    assert "pixels.py:Pixels, is not built in. Name it again with --method" in cli(*again).stderr
    assert not Path("ran").exists() and cli_rows(*again, "--method", "pixels.py:Pixels") == first


def test_another_backbone_is_refused(examples):
    first, second = (torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten()) for _ in range(2))
    model = fsbench.Classifier.fit(examples, backbone=first, image_size=8, pixel_mean=0.5, pixel_std=0.25)
    model.save("kept.safetensors")
    assert fsbench.Classifier.load("kept.safetensors", backbone=first).predict(NEW).equals(model.predict(NEW))
    for backbone, message in ((None, "Pass that again"), (second, "not the backbone that embedded")):
        with pytest.raises(fsbench.FsbenchError, match=message):
            fsbench.Classifier.load("kept.safetensors", backbone=backbone)


def test_the_first_version_of_the_file_opens():
    model = fsbench.Classifier.load(FIXTURES / "classifier-v1.safetensors")
    answers = model.predict([*NEW, Image.new("RGB", (16, 16), "red")], reject=0.05)
    assert answers["class"].fillna("").tolist() == ["class0", "class1", "class2", ""]


def test_a_damaged_newer_or_foreign_file_is_named():
    stored = FIXTURES / "classifier-v1.safetensors"
    write(Path("zeroed"), stored.read_bytes()[:-400] + bytes(400))
    write(Path("cut"), stored.read_bytes()[:-400])
    with safe_open(stored, "pt") as file:
        ((key, text),) = file.metadata().items()
    save_file(load_file(stored), "newer", {key: json.dumps(json.loads(text) | {"version": 3})})
    faults = {"zeroed": "checksum", "cut": "damaged", "newer": "newer fsbench", "absent": "does not exist"}
    for path, message in (faults | {FIXTURES / "checkpoint-v1.safetensors": "not a classifier"}).items():
        with pytest.raises(fsbench.FsbenchError, match=message):
            fsbench.Classifier.load(path)
