import json
import re
import shutil
from pathlib import Path

import pytest

import fsbench
from fsbench import score
from helpers import KNOB_SOURCE, cli, cli_rows, write_folder

KNOB = ("--method", "knob.py:Knob", "--episodes", 6)


@pytest.fixture(autouse=True)
def knob(in_scratch_folder):
    Path("knob.py").write_text(KNOB_SOURCE)


@pytest.fixture
def scored(monkeypatch):
    """The dataset, split, shots and settings of every evaluation, whether or not it is stored."""
    seen, answer = [], score.Scorer._answer

    def spy(self, job, *arguments):
        test = job.episode_set.config
        seen.append((test.dataset, test.split, test.shots, job.model.values))
        return answer(self, job, *arguments)

    monkeypatch.setattr(score.Scorer, "_answer", spy)
    return seen


def test_only_each_contests_winner_is_scored_on_test_classes(scored, capsys):
    """`side` spoils the episodes of that many shots, so that each number of shots has another winner."""
    frame = fsbench.tune("knob.py:Knob", episodes=6, grid={"wrong": [3, 0], "side": [1, 5]})
    winners = {1: {"wrong": 0, "side": 5}, 5: {"wrong": 0, "side": 1}}
    assert [entry for entry in scored if entry[1] != "val"] == [
        (dataset, "test", shots, winners[shots]) for shots in (1, 5) for dataset in ("glyphs", "digits")
    ]
    assert [entry[:2] for entry in scored[:8]] == [("glyphs", "val")] * 8 and len(scored) == 12
    assert list(frame.split) == ["test"] * 4 and set(frame.selected_on) == {"glyphs:val"}
    assert json.loads(frame.grid[0]) == {"wrong": [3, 0], "side": [1, 5]}
    assert capsys.readouterr().err.count("wrong=") == 8


def test_the_winner_is_the_best_on_validation_and_scores_as_a_plain_run():
    tuned = cli("tune", *KNOB, "--dataset", "glyphs", "--shots", 1, "--grid", "wrong=2,0,1")
    on_val = cli_rows("run", *KNOB, "--dataset", "glyphs", "--shots", 1, "--grid", "wrong=0,1,2", "--split", "val")
    ranked = [f"{float(row['accuracy']):.2f}" for row in on_val]
    assert [line.split()[-1] for line in tuned.stderr.splitlines() if "wrong=" in line] == ranked
    (plain,) = cli_rows("run", *KNOB, "--dataset", "glyphs", "--shots", 1)
    assert f"{float(plain['accuracy']):.2f} ±" in tuned.stdout and not plain["selected_on"] + plain["grid"]
    assert "knob (tuned)" in tuned.stdout and "Rank" not in tuned.stdout
    assert (
        "chosen on glyphs:val over wrong in {2, 0, 1}: wrong=0 for glyphs 5w1s."
        in cli("table", "--notes", "all").stdout
    )


def test_tables_show_the_newest_winners_in_one_row_and_csv_keeps_the_rest(scored):
    cli("tune", *KNOB, "--grid", "wrong=2,1")
    del scored[:]
    cli("tune", *KNOB, "--grid", "wrong=2,1,0")
    assert {entry[3]["wrong"] for entry in scored} == {0}
    table = cli("table").stdout
    assert (
        table.count("\nknob") == 1 and "(val)" not in table and "}: wrong=0." in cli("table", "--notes", "all").stdout
    )
    assert "earlier tune" in table and cli("table", "--split", "val").stdout.count("knob (wrong=") == 3
    assert len(cli_rows("table")) == 6 + 4 + 4


def test_validation_classes_are_the_tested_datasets_or_else_the_training_datas():
    write_folder(Path("mine"), classes=15)
    options = [*KNOB, "--shots", 1, "--ways", 3, "--grid", "wrong=0,1", "--dataset", "mine"]
    refused = cli("tune", *options)
    assert refused.exit_code == 2 and "--class-split" in refused.stderr and not Path("results").exists()
    borrowed = cli("tune", *options, "--train-on", "glyphs", "--format", "json")
    assert json.loads(borrowed.stdout)[0]["selected_on"] == "glyphs:val" and "no effect" not in borrowed.stderr
    assert (
        cli_rows("tune", *options, "--train-on", "glyphs", "--class-split", "60,20,20")[0]["selected_on"] == "mine:val"
    )
    assert "--class-split" in cli("tune", *options, "--class-split", "60,10,30").stderr


def test_validation_classes_that_are_the_tested_ones_are_a_leak():
    write_folder(Path("tested"))
    write_folder(Path("other/train"), first_label=50)
    shutil.copytree("tested", "other/val")
    (row,) = cli_rows("tune", *KNOB, "--shots", 1, "--grid", "wrong=0,1", "--dataset", "tested", "--train-on", "other")
    assert row["leakage"] == "leaked" and "tuning on other" in row["leakage_reason"]


def test_a_failed_candidate_leaves_no_winner(scored):
    failed = cli("tune", *KNOB, "--shots", 1, "--grid", "wrong=0,-1")
    assert failed.exit_code == 1 and "wrong=-1" in failed.stderr and "no winner" in failed.stderr
    assert {entry[1] for entry in scored} == {"val"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "something to choose from"),
        (["--ways", "3,5"], "something to choose from"),
        (["--grid", "wrong=0,1", "--split", "val"], "Leave out --split"),
    ],
)
def test_what_cannot_be_tuned_is_refused(options, message):
    refused = cli("tune", *KNOB, *options)
    assert refused.exit_code == 2 and message in refused.stderr


@pytest.mark.slow
def test_other_processes_and_the_gate_keep_the_record_of_the_tuning():
    options = [*KNOB, "--shots", 1, "--grid", "wrong=1,0"]
    rows = cli_rows("tune", *options, "--jobs", 2, "--results", "parallel")
    assert rows == cli_rows("tune", *options)
    assert cli("check", "--baseline", "results", "--update").exit_code == 0
    assert sorted(map(str, cli_rows("table", "--split", "test"))) == sorted(map(str, rows))


def test_the_control_joins_on_the_winning_backbone_alone(scored):
    for name, steps in (("weak", 1), ("strong", 30)):
        cli(
            "train",
            "--method",
            "protonet",
            "--preset",
            "smoke",
            "--set",
            f"steps={steps}",
            "--output",
            f"{name}.safetensors",
        )
    frame = fsbench.tune(
        "centroid", backbone="weak.safetensors,strong.safetensors", dataset="glyphs", shots=1, episodes=20
    )
    best = fsbench.load_results().query("split == 'val'").sort_values("accuracy").backbone.iloc[-1]
    assert list(frame.method) == ["centroid", "simpleshot"] and set(frame.backbone) == {best}
    assert [entry[1] for entry in scored] == ["val", "val", "test", "test"]


def test_going_back_to_earlier_code_or_an_earlier_grid_brings_its_winners_back():
    def scores(*command):
        return re.findall(r"\d+\.\d+ ±", cli(*command).stdout)

    command = ["tune", *KNOB, "--shots", 1, "--dataset", "glyphs", "--grid"]
    first = scores(*command, "wrong=2,1")
    assert scores(*command, "wrong=1,0") == scores("table") != first
    assert scores(*command, "wrong=2,1") == scores("table") == first
    Path("knob.py").write_text(KNOB_SOURCE.replace("-torch", "+torch"))
    assert scores(*command, "wrong=2,1") == scores("table") != first
    Path("knob.py").write_text(KNOB_SOURCE)
    assert scores(*command, "wrong=2,1") == scores("table", "--method", "knob:tuned=true") == first
    assert "Only its winners" in cli("table", "--method", "knob:wrong=2").stdout


def test_new_names_reach_every_note():
    write_folder(Path("细胞"), classes=15)
    options = ["--dataset", "细胞", "--class-split", "34,33,33", "--shots", 1, "--episodes", 2, "--preset", "smoke"]
    cli("tune", "--method", "protonet", *options, "--grid", "steps=1,2")
    for notes in ("few", "all"):
        shown = cli("table", "--rename", "细胞=Cells", "--rename", "protonet=Ours", "--notes", notes).stdout
        assert (
            ("Cells:val" if notes == "all" else "on Cells") in shown and "细胞" not in shown and "ProtoNet" not in shown
        )


@pytest.mark.usefixtures("empty_cache")
def test_a_backbone_that_saw_the_validation_classes_is_marked_and_does_not_win():
    for place, split in enumerate(("train", "val", "test")):
        write_folder(Path("shapes", split), first_label=10 * place)
    for split, steps in (("train", 0), ("val", 30)):
        options = ["--preset", "smoke", "--train-on", f"shapes/{split}", "--set", f"steps={steps}"]
        assert cli("train", "--method", "supervised", *options, "--output", f"{split}.safetensors").exit_code == 0
    tune = ["tune", "--method", "simpleshot", "--dataset", "shapes", "--shots", 1, "--episodes", 10]
    result = cli(*tune, "--backbone", "val.safetensors,train.safetensors")
    fair, leaked = (line for line in result.stderr.splitlines() if re.match(r" *[12] ", line))
    assert "train.safetensors" in fair and leaked.endswith("†") and "† Leaked" in result.stderr
    assert float(leaked.split()[-1][:-1]) >= float(fair.split()[-1].rstrip("?‡"))
