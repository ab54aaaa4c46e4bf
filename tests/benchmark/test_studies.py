"""Grids and study files."""

import logging
from pathlib import Path

import pytest

import fsbench
from fsbench.study import Study
from helpers import KNOB_SOURCE, cli, cli_rows, write_folder

SMALL = ("--dataset", "digits", "--shots", 1, "--episodes", 4)
STUDY = 'method = ["knob.py:Knob"]\ndataset = "digits"\nshots = 1\nepisodes = 4\n\n[grid]\nknob.wrong = [0, 1]\n'


@pytest.fixture(autouse=True)
def knob(in_scratch_folder):
    Path("knob.py").write_text(KNOB_SOURCE)


def test_a_grid_gives_what_its_points_give_alone():
    rows = cli_rows("run", "--method", "knob.py:Knob", *SMALL, "--ways", "3,5", "--grid", "wrong=0,1")
    alone = [
        row
        for ways in (3, 5)
        for wrong in (0, 1)
        for row in cli_rows(
            "run", "--method", "knob.py:Knob", *SMALL, "--ways", ways, "--set", f"wrong={wrong}", "--results", "alone"
        )
    ]
    assert rows == alone and len({row["accuracy"] for row in rows}) == 4


def test_the_default_value_of_a_grid_is_named_in_its_label():
    table = cli("run", "--method", "knob.py:Knob", *SMALL, "--grid", "wrong=0,1").stdout
    assert "knob (wrong=0)" in table and "knob (wrong=1)" in table


def test_each_backbone_gets_its_control_and_a_method_without_one_runs_once(tmp_path):
    made = ("train", "--method", "protonet", "--preset", "smoke", "--output")
    cli(*made, "a,b.safetensors"), cli(*made, "c.safetensors", "--seed", 1)
    frame = fsbench.run(
        "centroid,knob.py:Knob", backbone=["a,b.safetensors", "c.safetensors"], dataset="digits", shots=1, episodes=2
    )
    assert sorted(frame.method) == ["centroid", "centroid", "knob", "simpleshot", "simpleshot"]
    assert frame.backbone.nunique() == 3


def test_a_dry_run_counts_and_computes_nothing(empty_cache):
    options = ["--method", "protonet,knob.py:Knob", "--preset", "smoke", "--seeds", "0,1,2", "--shots", "1,5"]
    options += ["--episodes", 2, "--grid", "protonet.steps=1,2", "--dry-run"]
    counts = {row["method"]: (row["cells"], row["trainings"]) for row in cli_rows("run", *options)}
    assert counts == {"protonet": ("8", "6"), "knob": ("4", "0")}
    assert "12 cells (0 stored) and 6 trainings" in cli("run", *options).stdout
    assert not Path("results").exists() and not list(empty_cache.glob("checkpoints/*"))
    cli("run", "--method", "protonet", "--preset", "smoke", "--shots", 1, "--episodes", 2, "--set", "steps=1")
    (row, _) = cli_rows("run", *options[:4], *options[6:])
    assert (row["cells"], row["stored"], row["trainings"], row["cached"]) == ("8", "2", "2", "1")


@pytest.mark.parametrize(
    ("repeated", "remedy", "column", "last"),
    [
        (["--ways", 5, "--ways=3"], "--ways 5,3", "ways", "3"),
        (["--queries", 2, "--queries", 3], "one value", "queries", "3"),
        (["--set", "wrong=1", "--set", "wrong=0"], "--grid wrong=1,0", "settings", '{"side": 0, "wrong": 0}'),
    ],
)
def test_the_last_of_a_repeated_flag_wins_with_a_warning(repeated, remedy, column, last):
    command = ["run", "--method", "knob.py:Knob", *SMALL, *repeated]
    assert [row[column] for row in cli_rows(*command)] == [last]
    assert cli(*command).stderr.count(remedy) == 1


@pytest.mark.parametrize(
    "option",
    [
        ["--train-on", "glyphs"],
        ["--backbone", "resnet18.a1_in1k"],
        ["--weights-key", "teacher"],
        ["--preprocess", "native"],
        ["--precision", "bfloat16"],
        ["--fixed-from", "noise"],
        ["--sampler", "meta-dataset", "--shots", 1],
        ["--max-ways", 7],
        ["--fixed-size", 3],
    ],
)
def test_an_option_with_no_effect_is_refused(option):
    result = cli("run", "--method", "knob.py:Knob", "--dataset", "digits", "--episodes", 2, *option)
    assert result.exit_code == 2 and "has no effect" in result.stderr and not Path("results").exists()


@pytest.mark.sweep
def test_an_option_that_acts_on_one_method_is_taken_without_a_word(caplog):
    options = {"dataset": "digits", "episodes": 2, "shots": 1, "preset": "smoke", "set": {"steps": 1}}
    with caplog.at_level(logging.WARNING):
        fsbench.run("knob.py:Knob,protonet", train_on="glyphs", precision="bfloat16", jobs=2, **options)
    assert not caplog.text and cli("check", "--baseline", "results").exit_code == 0


@pytest.mark.parametrize(
    "text",
    [f"method = {'[' * 5000}{']' * 5000}", f"[set]\n{'a.' * 5000}a = 1", f"set = {'{a = ' * 5000}1{'}' * 5000}"],
    ids=["lists", "keys", "tables"],
)
def test_a_deeply_nested_study_file_is_refused_in_a_line(text):
    Path("deep.toml").write_text(text)
    result = cli("run", "--config", "deep.toml")
    assert result.exit_code == 2 and "nested" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("method", "setting", "cause"),
    [("camelu", "mlp_width", "65536"), ("caml", "layers", "256"), ("maml", "hidden_width", "not enough memory")],
)
def test_a_huge_network_is_refused_without_a_traceback(method, setting, cause):
    result = cli("run", "--method", method, "--preset", "smoke", "--set", f"{setting}={10**12}")
    assert result.exit_code == 2 and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "wrong=0,x"], "With wrong=x"),
        (["--grid", "wrnog=0,1"], "Did you mean 'wrong'"),
        (["--grid", "ways=3,5"], "Write --ways"),
        (["--grid", "wrong="], "lists no value"),
        (["--grid", "wrong=0,1", "--set", "wrong=2"], "Both --set and --grid"),
        (["--grid", "wrong=0,1", "--set", "knob.wrong=2"], "changes nothing"),
        (["--ways", "5,11"], "With --ways 11"),
        (["--grid", f"wrong={','.join(map(str, range(1001)))}"], "1,001 combinations"),
    ],
)
def test_a_bad_point_is_refused_before_any_is_run(options, message):
    refused = cli("run", "--method", "knob.py:Knob", *SMALL, *options)
    assert refused.exit_code == 2 and message in refused.stderr and not Path("results").exists()


def test_a_value_in_brackets_keeps_its_commas():
    assert Study.parse(method="x", grid=["size=[1,2], [3,4],5"]).grid == {"size": ("[1,2]", "[3,4]", "5")}


@pytest.mark.parametrize("saved", [STUDY.encode(), STUDY.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_study_file_is_its_flags(saved):
    Path("study.toml").write_bytes(saved)
    flags = cli_rows("run", "--method", "knob.py:Knob", *SMALL, "--grid", "wrong=0,1", "--results", "flags")
    assert cli_rows("run", "--config", "study.toml") == flags
    assert list(fsbench.run(config="study.toml").accuracy) == pytest.approx([float(row["accuracy"]) for row in flags])


def test_flags_win_over_the_file_even_at_their_default():
    Path("study.toml").write_text(f"episode-seed = 3\n{STUDY}")
    (row,) = cli_rows("run", "--config", "study.toml", "--episode-seed", 0, "--set", "wrong=2")
    assert (row["episode_seed"], row["episodes"], row["settings"]) == ("0", "4", '{"side": 0, "wrong": 2}')


def test_a_method_flag_narrows_a_study_file():
    Path("study.toml").write_text(STUDY)
    assert [
        row["cells"] for row in cli_rows("run", "--config", "study.toml", "--method", "simpleshot", "--dry-run")
    ] == ["1"]
    Path("study.toml").write_text(STUDY.replace("knob.wrong", "knbo.wrong"))
    assert "Did you mean 'knob'" in cli("run", "--config", "study.toml").stderr


def test_inputs_are_found_beside_the_file_unless_that_is_ambiguous():
    write_folder(Path("paper/shapes"))
    Path("paper/study.toml").write_text(STUDY.replace("digits", "shapes"))
    Path("paper/knob.py").write_text(KNOB_SOURCE)
    assert "both here and beside" in cli("run", "--config", "paper/study.toml").stderr
    Path("knob.py").unlink()
    assert {row["dataset"] for row in cli_rows("run", "--config", "paper/study.toml")} == {"shapes"}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (f"seed = [0, 1]\n{STUDY}".encode(), "Did you mean 'seeds'"),
        (f"{STUDY}seeds = [0, 1]".encode(), "above [set] and [grid]"),
        (f'no_control = "false"\n{STUDY}'.encode(), "true or false"),
        (f"queries = [1, 2]\n{STUDY}".encode(), "one value"),
        (f"queries = 2.5\n{STUDY}".encode(), "whole numbers"),
        (f"queries = true\n{STUDY}".encode(), "queries takes N"),
        (f"train_on = 'a'\ntrain-on = 'b'\n{STUDY}".encode(), "twice"),
        (f'data = "C:\\Users\\me"\n{STUDY}'.encode(), "single quotes"),
        (STUDY.replace('"digits"', "“digits”").encode(), "curly"),
        (STUDY.encode("utf-16"), "UTF-8"),
        (b"", "Name a method"),
    ],
)
def test_a_bad_study_file_is_refused_with_its_cause(saved, message):
    Path("study.toml").write_bytes(saved)
    refused = cli("run", "--config", "study.toml")
    assert refused.exit_code == 2 and message in refused.stderr and not Path("results").exists()
