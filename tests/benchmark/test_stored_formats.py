"""What users have stored must open for good. tests/fixtures holds a sample of each format version."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fsbench
from helpers import FIXTURES, cli, cli_rows

RESULT, CHECKPOINT = FIXTURES / "result-v1.json", FIXTURES / "checkpoint-v1.safetensors"


@pytest.fixture
def stored():
    Path("results").mkdir()
    return Path(shutil.copy(RESULT, "results"))


def test_a_version_1_result_opens_whole(stored):
    row = fsbench.load_results().iloc[0]
    assert (row.method, row.dataset, row.episodes, row.train_on, row.transductive) == (
        "maml",
        "glyphs",
        20,
        "glyphs",
        True,
    )
    assert row.accuracy == pytest.approx(53.0)
    assert len(fsbench.load_results(level="query")) == 20 * 25


def test_a_version_1_checkpoint_still_gives_its_score():
    row = fsbench.run("maml", checkpoint=CHECKPOINT, dataset="glyphs", shots=1, episodes=20).iloc[0]
    assert row.accuracy == pytest.approx(53.0, abs=0.5)
    assert (row.leakage, row.fingerprint) == ("clean", json.loads(RESULT.read_text())["test"]["fingerprint"])


@pytest.mark.parametrize(
    "resave", [lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(), lambda text: text.encode("utf-16")]
)
def test_a_result_saved_again_on_windows_is_the_same_result(resave, stored):
    rows = cli_rows("table")
    Path("results/copy.json").write_bytes(resave(stored.read_text()))
    Path("results/._copy.json").write_bytes(b"\0")
    assert cli_rows("table") == rows


def flip_a_prediction(text):
    place = text.index('"predicted": "') + 60
    return text[:place] + ("B" if text[place] == "A" else "A") + text[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:400], "is damaged"),
        (lambda text: "[]", "not an fsbench result"),
        (flip_a_prediction, "is damaged"),
        (lambda text: text.replace('"episodes": 20', '"episodes": 21'), "number of episodes"),
        (lambda text: text.replace('"shots"', '"shoots"'), "test.shots"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer fsbench"),
    ],
)
def test_an_unreadable_result_is_named(damage, message, stored):
    stored.write_text(damage(stored.read_text()))
    result = cli("table")
    assert result.exit_code == 2 and stored.name in result.stderr and message in result.stderr


def test_a_newer_or_truncated_checkpoint_is_named():
    with safe_open(CHECKPOINT, "pt") as file:
        description = json.loads(file.metadata()["fsbench"])
    save_file(load_file(CHECKPOINT), "newer.safetensors", {"fsbench": json.dumps(description | {"version": 2})})
    Path("cut.safetensors").write_bytes(CHECKPOINT.read_bytes()[:-10])
    assert "newer fsbench" in cli("run", "--method", "maml", "--checkpoint", "newer.safetensors").stderr
    assert "cut.safetensors is damaged" in cli("run", "--method", "maml", "--checkpoint", "cut.safetensors").stderr
