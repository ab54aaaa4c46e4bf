import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import fsbench
from fsbench.methods.builtin import heads as builtin_heads
from fsbench.methods.toolkit import heads
from fsbench.regression.verdicts import judge_cells
from fsbench.stats.cells import Cell, gather
from fsbench.storage.results import ResultStore
from fsbench.training import TrainingContext
from helpers import ON_ANY_BACKBONE, PIXELS_SOURCE, REPOSITORY, Pixels, cli, write_catalogue_folders, write_folder
from made_up import HOSTILE, drawn, result, with_hits

CHECK = ["check", "--baseline", "baseline"]


def pixels_baseline(episodes=500):
    Path("pixels.py").write_text(PIXELS_SOURCE + "\n    pretrained_on = ()\n")
    fsbench.run("pixels.py:Pixels", dataset="digits", shots=1, episodes=episodes, results="baseline")
    return ResultStore(Path("baseline")).read_all()[0]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.sweep
def test_unchanged_code_passes_whatever_the_cells_were_run_with(tmp_path):
    folder, small = (
        write_folder(tmp_path / "mine", classes=12),
        {"preset": "smoke", "episodes": 4, "results": "baseline"},
    )
    fsbench.run("protonet", dataset=folder, class_split="1,0,1", seeds="0,2", set={"steps": 3}, shots=2, **small)
    fsbench.run("cnaps,maml", dataset="digits", train_on="glyphs", set={"steps": 2}, protocol="standard,azs-1,azs-2",
                sampler="meta-dataset", max_ways=5, max_support=8, fixed_seeds=3, **small)  # fmt: skip
    cli("episodes", "export", "--episodes", 3, "--output", "e.csv")
    fsbench.run("centroid", dataset="glyphs", episodes_from="e.csv", preset="smoke", results="baseline")
    before = files("baseline")
    checked = cli(*CHECK, "--tolerance", 0, "--format", "json")
    records = json.loads(checked.stdout)
    assert checked.exit_code == 0 and len(records) == 12 and {record["change"] for record in records} == {0, None}
    assert "Training protonet" in checked.stderr and files("baseline") == before and not Path("results").exists()


def test_a_record_spells_out_its_fixed_sets_and_omits_a_switch_that_is_off():
    fsbench.run("centroid", dataset="digits", protocol="azs-2", preset="smoke", shots=1, episodes=2, results="baseline")
    sources = ResultStore(Path("baseline")).read_all()[0].test.sources
    assert ([one.location for one in sources.fixed_from], sources.fixed_draws) == (["digits"], ((25, 0),))
    assert sources.dataset.reading == {}


def test_damaged_logits_fail_even_though_no_version_changed(monkeypatch):
    fsbench.run("centroid", preset="smoke", dataset="digits", shots=1, episodes=40, results="baseline")
    intact = heads.nearest_centroid
    for module in (builtin_heads, heads):
        monkeypatch.setattr(module, "nearest_centroid", lambda *episode: intact(*episode).roll(1, dims=2))
    checked = cli(*CHECK, "--junit", "out/junit.xml", "--markdown", "out/report.md")
    assert checked.exit_code == 1 and "FAIL: dropped" in Path("out/report.md").read_text()
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")


def test_damaged_training_is_not_hidden_by_a_cached_checkpoint(monkeypatch):
    fsbench.run("protonet", preset="smoke", dataset="glyphs", shots=1, episodes=60, results="baseline")
    monkeypatch.setattr(
        TrainingContext, "train", lambda self, encoder, loss: [torch.nn.init.zeros_(p) for p in encoder.parameters()]
    )
    assert cli(*CHECK).exit_code == 1


@pytest.mark.parametrize(("points", "tolerance", "status"), [(2, 0.5, 1), (2, 2.5, 0), (0.4, 0.5, 0), (0.4, 0, 1)])
def test_a_planted_drop_in_500_episodes(points, tolerance, status):
    old = pixels_baseline()
    hits = old.hits
    hits[np.random.default_rng(0).choice(np.flatnonzero(hits), int(125 * points), replace=False)] = False
    ResultStore(Path("new")).add(with_hits(old, old.sampling, Cell((old,)).draws, hits))
    checked = cli(*CHECK, "--results", "new", "--tolerance", f"pixels={tolerance}")
    assert checked.exit_code == status and f"-{points:.2f}" in checked.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": "elsewhere"}, "missing: no such result"),
        ({"seed": 1}, "missing: seed 0"),
        ({"test": {"fingerprint": "other"}}, "episodes changed"),
        ({"leakage": "unknown"}, "leakage went from overlap to unknown"),
        ({"transductive": True}, "became transductive"),
        ({"leakage": "clean", "method_version": "2", "correct": [9, 9]}, None),
    ],
)
def test_what_else_fails(change, message):
    made = {"method": HOSTILE, "dataset": HOSTILE, "correct": [5, 5], "leakage": "overlap"}
    ResultStore(Path("baseline")).add(result(**made))
    ResultStore(Path("new")).add(result(**made | change))
    checked = cli(*CHECK, "--results", "new", "--junit", "junit.xml")
    case = ElementTree.parse("junit.xml").find("testsuite/testcase")
    assert checked.exit_code == bool(message) == len(case) and case.get("classname") == HOSTILE
    assert message is None or message in case[0].get("message")


def test_update_accepts_new_values_and_keeps_missing_cells():
    pixels_baseline(40)
    Path("pixels.py").write_text(Path("pixels.py").read_text().replace("-torch.cdist", "torch.cdist"))
    assert cli(*CHECK).exit_code == 1 and cli(*CHECK, "--update").exit_code == 0
    updated = files("baseline")
    assert len(list(Path("baseline").glob("*.json"))) == 1 and fsbench.load_results("baseline").accuracy[0] < 10
    assert cli(*CHECK).exit_code == cli(*CHECK, "--update").exit_code == 0 and files("baseline") == updated
    Path("pixels.py").unlink()
    assert cli(*CHECK, "--update").exit_code == 1 and files("baseline") == updated


def test_a_check_that_could_not_fail_is_refused():
    Path("baseline").mkdir()
    assert "holds no results" in cli(*CHECK).stderr
    fsbench.run(Pixels, dataset="digits", episodes=2, results="baseline")
    shutil.copytree("baseline", "new")
    for arguments, message in (
        ([], "Python objects"),
        (["--results", "./baseline"], "could not fail"),
        (["--results", "new", "--tolerance", "nan"], "takes points"),
        (["--results", "new", "--tolerance", "pixel=1"], "Did you mean 'pixels'"),
    ):
        refused = cli(*CHECK, *arguments)
        assert refused.exit_code == 2 and message in refused.stderr


def test_a_crash_shows_its_traceback_and_missing_data_is_bad_input(tmp_path):
    pixels_baseline(5)
    Path("pixels.py").write_text(Path("pixels.py").read_text().replace("import torch", "1 / 0"))
    crashed = cli(*CHECK)
    assert crashed.exit_code == 1 and "FAIL: crashed: ZeroDivisionError" in crashed.stdout
    assert "Traceback" in crashed.stderr and "pixels.py" in crashed.stderr

    write_catalogue_folders("cifar-fs", classes=5, per_class=6)
    fsbench.run("centroid", dataset="cifar-fs", data="data", preset="smoke", shots=1, episodes=2, results="baseline")
    for data, cause in (
        ([], "needs a data folder"),
        (["--data", "dta"], "does not exist"),
        (["--data", "baseline"], "is not in"),
    ):
        refused = cli(*CHECK, *data)
        assert refused.exit_code == 2 and cause in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize("churn", [0, 0.15])
def test_the_detectable_drop_is_caught_four_times_in_five(churn):
    """With `churn`, that share of the answers is drawn afresh, as after training on another CPU."""
    generator, (sampling, draws) = np.random.default_rng(0), drawn([50] * 10, 60)
    before = generator.random(len(draws.query)) < 0.7

    def outcome(drop):
        after = np.where(generator.random(len(before)) < churn, generator.random(len(before)) < before.mean(), before)
        after &= generator.random(len(before)) >= drop / 100 / before.mean()
        old, new = (gather([with_hits(result("m", "d", [5]), sampling, draws, hits)]) for hits in (before, after))
        return judge_cells(old, new, {"": 0.5})[0]

    detectable = np.mean([outcome(0).detectable for _ in range(10)])
    assert np.mean([bool(outcome(detectable).failures) for _ in range(300)]) == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(("episodes", "is_weak"), [(1, True), (5, True), (500, False)])
def test_a_gate_too_small_to_see_its_tolerance_says_so(episodes, is_weak):
    for folder in ("baseline", "new"):
        ResultStore(Path(folder)).add(result("m", "d", [5] * episodes))
    checked = cli(*CHECK, "--results", "new", "--format", "json")
    assert checked.exit_code == 0 and ("could pass unseen" in checked.stderr) == is_weak
    assert (json.loads(checked.stdout)[0]["detectable"] is None) == (episodes == 1)


def test_the_committed_baseline_covers_every_method():
    assert set(fsbench.load_results(REPOSITORY / ".ci" / "baseline").method) == set(ON_ANY_BACKBONE)


def test_a_baseline_cannot_run_a_file_outside_the_working_folder(tmp_path, monkeypatch):
    Path("pixels.py").write_text(PIXELS_SOURCE + "\nopen('ran', 'w').close()")
    Path("project").mkdir()
    monkeypatch.chdir("project")
    fsbench.run("../pixels.py:Pixels", dataset="digits", shots=1, episodes=2)
    Path("ran").unlink()
    result = cli("check", "--baseline", "results")
    assert result.exit_code == 2 and "outside the working folder" in result.stderr and not Path("ran").exists()
