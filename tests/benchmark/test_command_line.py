import inspect
from pathlib import Path

import pytest
import torch
from torchvision import models as torchvision_models

import fsbench
from fsbench.cli.running import run_command
from helpers import cli, cli_rows, python, write_folder

SMOKE = ["run", "--method", "camelu", "--preset", "smoke", "--episodes", 5]


def files_below(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in Path(folder).rglob("*")}


def test_a_second_run_prints_the_same_changes_nothing_and_like_list_and_table_needs_no_torch(empty_cache):
    first = cli(*SMOKE)
    before = files_below("results", empty_cache)
    source = """
        import sys
        from fsbench.cli.main import main
        for arguments in (sys.argv[1:], ["--help"], ["list"], ["list", "methods"], ["table"]):
            main(arguments, standalone_mode=False)
        assert "torch" not in sys.modules
    """
    assert python(source, *SMOKE).startswith(first.stdout)
    assert files_below("results", empty_cache) == before
    assert "Training" in first.stderr and "Training" not in first.stdout


def test_new_episodes_reuse_the_checkpoint():
    cli(*SMOKE)
    assert "Training" not in cli(*SMOKE, "--shots", 2, "--episode-seed", 1).stderr


def test_python_and_the_command_line_take_the_same_options_and_give_the_same_rows():
    keywords = set(inspect.signature(fsbench.run).parameters)
    for_printing = {"format_name", "notes", "over", "dry_run"}
    assert keywords == {parameter.name for parameter in run_command.params} - for_printing
    table = fsbench.run(method="CAMeLU", preset="smoke", episodes=5, shots="1,5", results="other")
    rows = cli_rows(*SMOKE)
    assert list(table.columns) == list(rows[0])
    assert table.accuracy.tolist() == pytest.approx([float(row["accuracy"]) for row in rows])
    assert table.method.tolist() == ["camelu"] * 4 + ["simpleshot"] * 4
    assert {row["method"] for row in cli_rows(*SMOKE, "--no-control")} == {"camelu"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "camlu"], "Unknown method 'camlu'. Did you mean 'camelu'?"),
        (["--dataset", "glyph"], "Did you mean 'glyphs'?"),
        (["--dataset", "cub"], "needs a data folder"),
        (["--dataset", "cub", "--data", "absent"], "absent does not exist"),
        (["--dataset", "digits"], "digits has no train classes to train on. Name other data with --train-on"),
        (["--dataset", "digits", "--split", "val"], "digits has no val classes"),
        (["--set", "step=3"], "Unknown setting 'step' for camelu. Did you mean 'steps'?"),
        (["--set", "steps"], "key=value"),
        (["--set", "steps=-1"], "greater than or equal to 0"),
        (["--set", "learning_rate=nan"], "learning_rate"),
        (["--set", "train_shots=9"], "bank_views=9"),
        (["--set", "heads=7"], "heads=7 does not divide"),
        (["--method", "caml", "--set", "caml.heads=7"], "heads=7 does not divide"),
        (["--shots", "0"], "--shots must be at least 1"),
        (["--shots", "1;5"], "--shots takes whole numbers"),
        (["--ways", "11"], "11-way episodes need 11 classes, but digits's test split has 10"),
        (["--dataset", "uneven"], "Class 'rare' of uneven's test split has 7 images, but 10 are needed"),
        (["--dataset", "corrupt", "--train-on", "glyphs"], "broken.png"),
        (["--preset", "fast"], "Unknown preset"),
        (["--protocol", "other"], "Unknown protocol"),
        (["--backbone", "resnet188"], "Unknown backbone"),
        (["--backbone", "absent.pth"], "does not exist"),
        (["--checkpoint", "absent.pth"], "does not exist"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--results", "a-file/results"], "Cannot write"),
    ],
)
def test_bad_input_exits_2_before_any_training(arguments, message, tmp_path, monkeypatch):
    write_folder(write_folder(tmp_path / "uneven"), names=["rare"], per_class=7, first_label=9)
    (write_folder(tmp_path / "corrupt") / "class0" / "broken.png").write_text("<html>")
    Path("a-file").touch()
    monkeypatch.setattr("fsbench.training.seeded", lambda *parts: pytest.fail("training began"))
    result = cli("run", "--method", "camelu", "--preset", "smoke", "--seeds", 77, *arguments)
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


@pytest.fixture
def checkpoint():
    assert cli("train", "--method", "camelu", "--preset", "smoke", "--output", "model.safetensors").exit_code == 0
    return ["run", "--method", "camelu", "--checkpoint", "model.safetensors", "--episodes", 5]


def test_a_checkpoint_scores_as_the_run_that_trained_it(checkpoint):
    facts = ["accuracy", "leakage", "preset", "settings", "train_on", "image_size", "backbone"]
    loaded, fresh = ([[row[fact] for fact in facts] for row in cli_rows(*run)] for run in (checkpoint, SMOKE))
    assert loaded == fresh


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ways", 3], "5-way model, but --ways is 3"),
        (["--set", "layers=3"], "trained with layers=2"),
        (["--image-size", 64], "trained with --image-size 32"),
        (["--backbone", "other.pth"], "other.pth has other weights"),
        (["--seeds", "0,1"], "one trained model"),
    ],
)
def test_a_checkpoint_is_not_scored_under_other_conditions(arguments, message, checkpoint):
    torch.save(torchvision_models.resnet18().state_dict(), "other.pth")
    result = cli(*checkpoint, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_checkpoint_is_not_scored_as_another_method_or_overwritten(checkpoint):
    assert "a camelu model, not caml" in cli("run", "--method", "caml", "--checkpoint", "model.safetensors").stderr
    assert "--overwrite" in cli("train", "--method", "caml", "--output", "model.safetensors").stderr


def test_a_test_time_setting_needs_no_new_training():
    run = ["run", "--method", "simclr", "--preset", "smoke", "--episodes", 5]
    cli(*run)
    assert "Training" not in cli(*run, "--set", "classifier=knn").stderr
    assert "SimCLR (classifier=knn)" in cli("table").stdout


def test_list_shows_where_presets_depart_from_the_paper():
    lines = [line.split() for line in cli("list", "methods", "camelu").stdout.splitlines()]
    assert ["layers", "8", "2", "2", "2"] in lines and ["augmentations_per_view", "3", "=", "=", "="] in lines


def test_a_table_names_changed_settings_and_a_checkpoint_keeps_only_those_of_training():
    model = ["--method", "simclr", "--preset", "smoke", "--set", "steps=3", "--set", "batch_size=32"]
    scoring = ["--dataset", "glyphs", "--shots", 1, "--episodes", 2, "--format", "markdown"]
    assert "on glyphs, steps=3, classifier=knn." in cli("run", *model, *scoring, "--set", "classifier=knn").stdout
    assert "Training" not in cli("train", *model, "--output", "net.safetensors").stderr
    scoring += ["--method", "simclr", "--checkpoint", "net.safetensors", "--notes", "all"]
    assert "preset smoke, steps=3, checkpoint" in cli("run", *scoring).stdout
    assert "steps=3, classifier=knn, checkpoint" in cli("run", *scoring, "--set", "classifier=knn").stdout
