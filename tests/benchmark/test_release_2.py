"""What users stored with release 2 still works. Only the command line and the public names are used here."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

import fsbench
from helpers import FIXTURES, cli, cli_rows, write_folder

RESULTS, CHECKPOINTS, CACHED, CLASSIFIERS = (
    json.loads((FIXTURES / "release-2" / f"{name}.json").read_text(encoding="utf-8"))
    for name in ("results", "checkpoints", "cache", "classifiers")
)


@pytest.fixture(autouse=True)
def in_a_copy(in_scratch_folder, monkeypatch):
    for release in ("release-1", "release-2"):
        shutil.copytree(FIXTURES / release, release)
    monkeypatch.chdir("release-2")


def contents():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


def assert_predicts(then):
    result = cli(*then["command"].split(), "--results", "new")
    assert result.exit_code == 0 and "Training" not in result.stderr, result.stderr
    now = fsbench.load_results("new", level="query")
    assert set(now.fingerprint) == {then["fingerprint"]}
    assert (now.predicted == [int(label) for label in then["predicted"]]).mean() >= 0.98  # processors round differently


@pytest.mark.parametrize("folder", RESULTS)
def test_results_give_the_same_values(folder):
    with Path(f"results/{folder}.csv").open(encoding="utf-8", newline="") as file:
        then = list(csv.DictReader(file))
    for old, new in zip(then, cli_rows("table", "--results", f"results/{folder}"), strict=True):
        # Release 2 had the normal quantile, where there is now Student's.
        widening = stats.t.ppf(0.975, int(old["episodes"]) - 1) / 1.959964
        assert float(new["ci95"] or 0) == pytest.approx(widening * float(old.pop("ci95") or 0), abs=1e-3)
        # Nor did the variance over images have a floor.
        before = widening * float(old.pop("ci95_images") or 0)
        assert before - 1e-3 <= float(new["ci95_images"] or 0) <= 1.25 * before
        assert float(new["ci95_classes"] or 0) >= float(old.pop("ci95_classes") or 0)
        assert json.loads(new["settings"]).items() >= json.loads(old.pop("settings")).items()  # all are now listed
        assert {column: new[column] for column in old} == old
    assert fsbench.load_results(f"results/{folder}", level="query").image.notna().all()


@pytest.mark.parametrize(
    ("folder", "command"),
    [(folder, command) for folder, commands in RESULTS.items() for command in commands if ".py:" not in command],
)
def test_the_same_command_finds_its_results_stored(folder, command):
    before = contents()
    assert cli(*command.split(), "--results", f"results/{folder}").exit_code == 0
    assert contents() == before


def test_an_outside_method_is_checked_and_scored_again_and_its_old_results_stay():
    before = contents()
    result = cli(*RESULTS["trained"][-1].split(), "--results", "results/trained")
    assert result.exit_code == 2 and "peeking is refused" in result.stderr
    stretched = fsbench.load_results("results/trained").query("method == 'stretched'")
    assert len(stretched) == 2 and stretched.accuracy.nunique() == 1 and before.items() <= contents().items()


@pytest.mark.parametrize("folder", ["untrained", "tuned"])
def test_check_runs_the_stored_requests_again(folder):
    assert {row["outcome"] for row in cli_rows("check", "--baseline", f"results/{folder}")} == {"pass"}


def test_a_winners_tuning_and_a_tables_gaps_are_shown():
    assert (
        "ridge (tuned): chosen on glyphs:val"
        in cli("table", "--results", "results/tuned", "--notes", "all").stdout.lower()
    )
    gaps = cli("table", "--paper", "camelu-7", "--results", "results/tuned", "--notes", "all").stdout
    assert "imagenet-964 is missing" in " ".join(gaps.split())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_predictions(name):
    assert_predicts(CHECKPOINTS[name])


def test_a_cached_model_is_not_trained_again(monkeypatch):
    monkeypatch.setenv("FSBENCH_CACHE", str(Path("cache").absolute()))
    assert_predicts(CACHED)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_its_answers(name):
    then = CLASSIFIERS[name]
    rows = cli_rows(*then["command"].split(), write_folder(Path("new"), classes=5, per_class=3))
    assert {row["image"]: [row["class"], pytest.approx(float(row["confidence"]), abs=0.01)] for row in rows} == then[
        "answers"
    ]


def test_a_classifier_that_holds_no_patterns_is_refused_after_any_edit_to_its_own_embed():
    plugin = Path("plugins/stretched.py")
    plugin.write_text(plugin.read_text().replace("images / self.spread", "images * self.spread"))
    result = cli(*CLASSIFIERS["stretched"]["command"].split(), write_folder(Path("new")))
    assert result.exit_code == 2 and "has changed since it embedded" in result.stderr
