import shutil
from pathlib import Path

import pytest
import torch

import fsbench
from fsbench.methods.toolkit.heads import nearest_centroid
from fsbench.predict.held_out import fit_temperature
from helpers import PIXELS_SOURCE, cli, cli_rows, encode, picture
from layouts import write


def task(counts):
    for label, count in enumerate(counts):
        for number in range(count):
            write(Path(f"examples/={label} é/{number}.png"), encode(picture(label, number)))
        write(Path(f"images/more/{label}.png"), encode(picture(label, 99)))


@pytest.mark.parametrize("counts", [[1, 1], [1, 6], [3, 1, 5, 2, 2, 4, 1]])
def test_each_image_gets_its_class_whatever_the_counts(counts):
    task(counts)
    shutil.copy("images/more/0.png", "images/copy.png")
    Path("pixels.py").write_text(PIXELS_SOURCE)
    rows = cli_rows("predict", "examples", "images", "--method", "pixels.py:Pixels")
    expected = {f"more/{label}.png": f"'={label} é" for label in range(len(counts))}
    assert {row["image"]: row["class"] for row in rows} == expected | {"copy.png": "'=0 é"}
    assert all(1 > float(row["confidence"]) > float(row["runner_up_confidence"]) for row in rows)


@pytest.mark.parametrize("method", ["simpleshot", "cnaps", "maml"])
def test_built_in_methods_predict_one_image(method):
    task([2, 4, 1])
    training = ["--train-on", "glyphs"] * (method != "simpleshot")
    (row,) = cli_rows("predict", "examples", "images/more/1.png", "--method", method, "--preset", "smoke", *training)
    assert row["image"] == "1.png" and row["class"] != row["runner_up"] and 1 / 3 <= float(row["confidence"]) <= 1


def test_confidences_are_calibrated():
    """For unit Gaussians, the true posterior is the softmax of half the negative squared distances."""
    torch.manual_seed(0)
    labels = torch.arange(2000) % 20
    support = torch.randn(20, 4)[labels] * 1.5 + torch.randn(2000, 4)
    found = fit_temperature(lambda *episode: nearest_centroid(*(part[None] for part in episode))[0], support, labels)
    assert found == pytest.approx(2, rel=0.2)


def test_bad_input_is_named():
    task([2, 2])
    write(Path("images/bad.jpg"), "junk")
    predict = ["predict", "examples", "images", "--preset", "smoke"]
    assert "bad.jpg" in cli(*predict).stderr and cli(*predict).exit_code == 2
    assert len(cli_rows(*predict, "--skip-unreadable")) == 2
    assert "needs training" in cli(*predict, "--method", "camelu").stderr
    assert "no class folders" in cli("predict", "images/more", "images").stderr
    shutil.rmtree("examples/=0 é")
    assert "one class" in cli(*predict).stderr


@pytest.mark.parametrize("method", ["tim", "pt-map", "bd-cspn", "laplacianshot"])
def test_a_head_that_assumes_balance_is_refused(method, folder):
    result = cli("predict", folder, folder / "class0", "--method", method)
    assert result.exit_code == 2 and "spread evenly" in result.stderr


def test_examples_are_held_out_in_an_order_that_says_nothing(folder):
    class ByPlace(fsbench.Method):
        transductive = True

        def predict(self, support, labels, query):
            return torch.eye(6)[torch.arange(len(query)) % 6]

    assert fsbench.Classifier.fit(folder, ByPlace).leave_one_out_accuracy < 40
