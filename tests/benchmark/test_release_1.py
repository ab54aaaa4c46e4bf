"""What users made with release 1 still works. Only the command line and the public names are used here."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from scipy import stats

import fsbench
from helpers import FIXTURES, cli, cli_rows

RELEASE = FIXTURES / "release-1"
RESULTS, CHECKPOINTS, EPISODES, PLUGINS = (
    json.loads((RELEASE / f"{name}.json").read_text(encoding="utf-8"))
    for name in ("results", "checkpoints", "episodes", "plugins")
)
ONE_QUERY = 0.21  # in points, of the plug-ins' 500 queries: other processors round differently


@pytest.fixture(autouse=True)
def in_a_copy(in_scratch_folder, monkeypatch):
    shutil.copytree(RELEASE, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a plug-in adds its folder


def succeed(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def values(rows, columns):
    return [[row[column] for column in columns] for row in rows]


def scores_by_line(table):
    lines = (re.findall(r"(?<=  )(?:\d+\.\d+|n/a(?!:))", line) for line in table.splitlines())
    return sorted(filter(None, lines))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", RESULTS)
def test_results_give_the_same_values_in_release_1s_columns(folder):
    then, now = read_rows(f"results/{folder}.csv"), cli_rows("table", "--results", f"results/{folder}")
    columns = [column for column in then[0] if column not in ("ci95", "settings")]
    assert all(
        any(json.loads(new["settings"]).items() >= json.loads(old["settings"]).items() for new in now) for old in then
    )
    then, now = (sorted(rows, key=lambda row: values([row], columns)) for rows in (then, now))
    assert values(now, columns) == values(then, columns)
    # Release 1 had the normal quantile, where there is now Student's.
    expected = [float(row["ci95"] or 0) * stats.t.ppf(0.975, int(row["episodes"]) - 1) / 1.959964 for row in then]
    assert [float(row["ci95"] or 0) for row in now] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("folder", RESULTS)
def test_results_give_the_same_scores_as_text(folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")  # one block, as release 1 printed
    then = scores_by_line(Path(f"results/{folder}.txt").read_text(encoding="utf-8"))
    assert sum(map(len, then)) == len(read_rows(f"results/{folder}.csv"))
    assert scores_by_line(succeed("table", "--results", f"results/{folder}")) == then


@pytest.mark.sweep
def test_a_cmf_result_is_checked_with_the_gate_that_it_had():
    succeed("check", "--baseline", "results/cmf", "--tolerance", 50, "--update")
    (now,) = fsbench.load_results("results/cmf").settings
    assert json.loads(now)["gate"] == "after-norm"


@pytest.mark.parametrize("folder", RESULTS)
def test_upgrading_adds_the_images_and_computes_nothing(folder, empty_cache):
    path = f"results/{folder}"
    before, names = fsbench.load_results(path), sorted(Path(path).glob("*.json"))
    answers = fsbench.load_results(path, level="query")
    assert (
        before.ci95_images.isna().all()
        and "fsbench upgrade" in cli("table", "--results", path, "--over", "images").stderr
    )
    succeed("upgrade", path)
    after, columns = fsbench.load_results(path), ["predicted", "true", "scored"]
    assert sorted(Path(path).glob("*.json")) == names and {
        json.loads(one.read_bytes())["version"] for one in names
    } == {3}
    gained = ["ci95_images", "ci95_classes", "normalised_accuracy", "normalised_ci95"]
    assert after.drop(columns=gained).equals(before.drop(columns=gained))
    assert (after.ci95_images >= after.ci95).equals(after.accuracy.notna())
    named = fsbench.load_results(path, level="query")
    assert named[columns].equals(answers[columns]) and named.image.notna().all()
    assert not [*empty_cache.glob("checkpoints/*"), *empty_cache.glob("features/*")]
    stored = contents(path)
    succeed("upgrade", path)
    assert contents(path) == stored


def test_an_upgraded_result_has_the_intervals_of_a_new_one():
    succeed("upgrade", "results/untrained")
    old = fsbench.load_results("results/untrained").query("method == 'centroid' and sampler == 'fixed'").iloc[0]
    options = {key: old[key] for key in ("dataset", "ways", "shots", "queries", "episodes", "episode_seed")}
    new = fsbench.run("centroid", preset="smoke", results="new", no_control=True, **options).iloc[0]
    assert new.fingerprint == old.fingerprint and new.ci95_images == pytest.approx(old.ci95_images, rel=0.05)


def test_a_result_whose_dataset_has_changed_is_kept_as_it_is():
    path = next(Path("results/untrained").glob("centroid*5w1s*"))
    document = json.loads(path.read_bytes())
    document["test"]["fingerprint"] = "0" * 16
    path.write_text(json.dumps(document))
    outcome = cli("upgrade", "results/untrained", "--format", "csv")
    assert outcome.exit_code == 1 and "glyphs has changed" in outcome.stdout
    assert fsbench.load_results("results/untrained").query(f"fingerprint == '{'0' * 16}'").ci95_images.isna().all()


@pytest.mark.parametrize("folder", RESULTS)
def test_results_load_in_python(folder):
    then, now = read_rows(f"results/{folder}.csv"), fsbench.load_results(f"results/{folder}")
    assert set(then[0]) <= set(now.columns)
    expected = sorted(float(row["accuracy"]) for row in then if row["accuracy"])
    assert sorted(now.accuracy.dropna()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.sweep
def test_check_runs_the_stored_requests_again():
    rows = cli_rows("check", "--baseline", "results/untrained")
    assert [row["outcome"] for row in rows] == ["pass"] * len(read_rows("results/untrained.csv"))
    assert [bool(row["now"]) for row in rows] == [bool(row["baseline"]) for row in rows]


@pytest.mark.parametrize(
    ("folder", "command"),
    [(folder, command) for folder, commands in RESULTS.items() for command in commands if ".py:" not in command],
)
def test_the_same_command_finds_its_results_stored(folder, command):
    before = contents("results")
    succeed(*command.split(), "--results", f"results/{folder}")
    assert contents("results") == before


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_predictions(name):
    """`simclr-as-backbone` and the in-context models take SimCLR's checkpoint as their --backbone."""
    then = CHECKPOINTS[name]
    succeed(*then["command"].split(), "--results", "new")
    now = fsbench.load_results("new", level="query")
    assert set(now.fingerprint) == {then["fingerprint"]}
    assert (now.predicted == [int(label) for label in then["predicted"]]).mean() >= 0.98


def test_an_episode_file_keeps_its_fingerprint():
    (row,) = cli_rows(
        "run", "--method", "plugins/pixels.py:Pixels", "--dataset", "glyphs", "--episodes-from", "episodes.csv"
    )
    assert row["fingerprint"] == EPISODES["fingerprint"]


def test_the_same_command_exports_the_same_episodes():
    succeed(*EPISODES["command"].split(), "--output", "new.csv")
    then = read_rows("episodes.csv")
    assert values(read_rows("new.csv"), then[0]) == values(then, then[0])


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plug_in_runs_unchanged_and_gives_its_accuracy(name):
    then, now = PLUGINS[name]["rows"], cli_rows(*PLUGINS[name]["command"].split(), "--results", "new")
    exact = [column for column in then[0] if column not in ("accuracy", "settings")]
    assert values(now, exact) == values(then, exact)
    found, expected = ([float(row["accuracy"] or "nan") for row in rows] for rows in (now, then))
    assert found == pytest.approx(expected, abs=ONE_QUERY, nan_ok=True)


def test_a_plug_in_gives_its_accuracy_from_python():
    frame = fsbench.run("plugins/pixels.py:Pixels", dataset="glyphs", shots=3, episodes=20, results="new")
    assert list(frame.accuracy) == pytest.approx([float(PLUGINS["pixels"]["rows"][0]["accuracy"])], abs=ONE_QUERY)


@pytest.mark.parametrize(
    ("ways", "shots", "limit"), [(7, 3, "at most 6 ways"), (5, 1, "at least 2 shots"), (5, 5, "at most 4 shots")]
)
def test_a_plug_ins_limits_hold(ways, shots, limit):
    with pytest.raises(fsbench.FsbenchError, match=limit):
        fsbench.run("plugins/stages.py:Chosen", dataset="glyphs", ways=ways, shots=shots, results="new")


def test_a_plug_ins_citation_and_departures_are_shown():
    shown = succeed("list", "methods", "plugins/stages.py:Scaled")
    assert "No paper describes it" in shown and "It reads only the first images." in shown
