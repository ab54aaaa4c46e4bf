"""What users have stored must open for good. tests/fixtures holds a sample of each format version."""

import base64
import json
import shutil
import zlib
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fsbench
from fsbench.storage.predictions import pack
from helpers import FIXTURES, cli, cli_rows, picture, python

RESULT, CHECKPOINT = FIXTURES / "result-v1.json", FIXTURES / "checkpoint-v1.safetensors"
RESULTS_2 = FIXTURES / "results-v2"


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


def test_version_2_results_open_whole():
    """One on sampled episodes, and one on the same episodes from a file."""
    cells, queries = fsbench.load_results(RESULTS_2), fsbench.load_results(RESULTS_2, level="query")
    assert sorted(cells.sampler) == ["file", "fixed"] and cells.fingerprint.nunique() == 1
    for row in cells.itertuples():
        assert (row.accuracy, row.ci95_images, row.ci95_classes) == pytest.approx((77.4, 4.24, 7.39), abs=0.01)
    first = queries[(queries.episode == 0) & (queries["query"] == 0)]
    assert first[["image", "true_class", "predicted_class"]].to_numpy().tolist() == [["6/0453.png", "6", "6"]] * 2
    assert queries.confidence.between(0.2, 1).all()


def test_a_version_1_checkpoint_still_gives_its_score():
    row = fsbench.run("maml", checkpoint=CHECKPOINT, dataset="glyphs", shots=1, episodes=20).iloc[0]
    assert row.accuracy == pytest.approx(53.0, abs=0.5)
    assert (row.leakage, row.fingerprint) == ("clean", json.loads(RESULT.read_text())["test"]["fingerprint"])


def test_a_version_2_checkpoint_keeps_its_preprocessing_and_its_score():
    method = f"{FIXTURES / 'scaling.py'}:Scaling"
    row = fsbench.run(method, checkpoint=FIXTURES / "checkpoint-v2.safetensors", dataset="digits", shots=1, episodes=20)
    assert row.preprocess[0] == "native" and row.accuracy[0] == pytest.approx(57.4, abs=0.5)


def test_the_samples_of_todays_formats_open_whole():
    found = fsbench.load_results(FIXTURES / "results-v3")
    assert (found.accuracy.round(2).tolist(), found.imported.tolist()) == ([39.08, 80], [False, True])
    assert (found.labels_seen[0], round(found.ci95_images[0], 2)) == (12, 8.14)
    assert fsbench.load_results(FIXTURES / "results-v3", level="query").image.notna().all()
    method = f"{FIXTURES / 'scaling.py'}:Scaling"
    row = fsbench.run(method, checkpoint=FIXTURES / "checkpoint-v3.safetensors", dataset="digits", shots=1, episodes=20)
    assert row.accuracy[0] == pytest.approx(60.2, abs=0.5)
    answers = fsbench.Classifier.load(FIXTURES / "classifier-v2.safetensors").predict([picture(1, 50), picture(0, 51)])
    assert answers["class"].tolist() == ["class1", "class0"] and answers.confidence[0] == pytest.approx(0.72, abs=0.01)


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
        (lambda text: text.replace('"version": 1', '"version": 4'), "newer fsbench"),
    ],
)
def test_an_unreadable_result_is_named(damage, message, stored):
    stored.write_text(damage(stored.read_text()))
    result = cli("table")
    assert result.exit_code == 2 and stored.name in result.stderr and message in result.stderr


def bomb(size):
    """Base64 of zlib of `size` zeros, made without holding them: each flushed block expands alike."""
    packer = zlib.compressobj()
    first, block = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return base64.b64encode(first + block * (size // 2**20)).decode()


def test_hostile_results_are_refused_by_name_under_a_memory_cap():
    old, new = (json.loads(path.read_text()) for path in (RESULT, RESULTS_2 / "sampled.json"))
    huge, many = bomb(2**31), {"queries_per_episode": pack([65535] * 16384).removeprefix("u2:")}
    texts = [
        "[" * 10**6,
        json.dumps(old).replace('"provenance": {', '"provenance": {"a": ' + "[" * 900 + "]" * 900 + ","),
    ]
    for document in (old, new):
        for key in ("unscored", *(key for key, value in document["predictions"].items() if isinstance(value, str))):
            texts.append(json.dumps(document | {"predictions": document["predictions"] | {key: huge}}))
    consistent = {"predictions": many | {"predicted": huge, "true": huge}, "test": old["test"] | {"episodes": 16384}}
    texts.append(json.dumps(old | consistent))
    texts.append(json.dumps(old | {"predictions": None, "note": "n/a", "test": old["test"] | {"episodes": 10**12}}))
    texts.append(json.dumps(new | {"sampling": new["sampling"] | {"class_sizes": huge}}))
    for number, text in enumerate(texts):
        Path(f"case{number}").mkdir()
        Path(f"case{number}/hostile.json").write_text(text)
    source = """
        import resource, sys
        from click.testing import CliRunner
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        from fsbench.cli.main import main
        for number in range(int(sys.argv[1])):
            refused = CliRunner().invoke(main, ["table", "--results", f"case{number}", "--format", "csv"])
            print(refused.exit_code == 2 and "hostile.json is damaged" in refused.stderr)
    """
    assert python(source, len(texts)).split() == ["True"] * len(texts)


def test_a_newer_or_truncated_checkpoint_is_named():
    with safe_open(CHECKPOINT, "pt") as file:
        description = json.loads(file.metadata()["fsbench"])
    save_file(load_file(CHECKPOINT), "newer.safetensors", {"fsbench": json.dumps(description | {"version": 4})})
    Path("cut.safetensors").write_bytes(CHECKPOINT.read_bytes()[:-10])
    assert "newer fsbench" in cli("run", "--method", "maml", "--checkpoint", "newer.safetensors").stderr
    assert "cut.safetensors is damaged" in cli("run", "--method", "maml", "--checkpoint", "cut.safetensors").stderr
