"""An outside method trains with the tasks and the loop that the built-in ones use."""

import ast
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fsbench
from fsbench.core import processes
from fsbench.storage.checkpoints import read_header
from helpers import REPOSITORY, TINY_BACKBONE, Pixels, cli, cli_rows, python, same_weights
from staged import events, start, wait_until

MANUAL = (REPOSITORY / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
HEAD = next(block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "class Head" in block)
OPTIONS = ["--method", "head.py:Head", "--dataset", "glyphs", "--preset", "smoke"]
TRAIN = [
    "train",
    "--method",
    "head.py:Head",
    "--train-on",
    "glyphs",
    "--preset",
    "smoke",
    "--backbone",
    str(TINY_BACKBONE),
]


@pytest.fixture(autouse=True)
def head_file(in_scratch_folder):
    Path("head.py").write_text(HEAD)


def test_the_manuals_head_beats_its_untrained_self_and_passes_audit():
    trained, untrained = (cli_rows("run", *OPTIONS, "--shots", 1, *more)[0] for more in ([], ["--set", "steps=0"]))
    assert float(trained["accuracy"]) - float(trained["ci95"]) > float(untrained["accuracy"]) + float(untrained["ci95"])
    assert (trained["selected_on"], trained["note"]) == ("", "")
    result = cli("audit", "--method", "head.py:Head", "--backbone", TINY_BACKBONE, "--set", "steps=3")
    assert result.exit_code == 0 and "not tested" not in result.stdout


@pytest.mark.slow
def test_it_resumes_to_the_same_weights_after_a_kill():
    pausing = HEAD.replace("def loss(step):\n", "def loss(step):\n            staged.pause_on_cue(f'step {step}')\n")
    support = str(REPOSITORY / "tests" / "support")
    Path("head.py").write_text(
        f"import sys; sys.path.append({support!r})\nimport staged\n{pausing}\n"
        "staged.training.SNAPSHOT_SECONDS, staged.training._SNAPSHOT_TIME_SHARE = 0, 1e9\n"
    )
    command = [*TRAIN, "--set", "steps=20", "--output"]
    Path("pause step 12").touch()
    killed = start(*command, "resumed.safetensors")
    wait_until(lambda: "paused step 12" in events())
    killed.kill()
    killed.communicate()
    Path("pause step 12").unlink()
    assert "Resuming from step 12" in start(*command, "resumed.safetensors").communicate()[1]
    Path("head.py").write_text(HEAD)  # other code, so the cache has no model of it
    assert "Training head" in cli(*command, "unbroken.safetensors").stderr
    assert same_weights(load_file("resumed.safetensors"), load_file("unbroken.safetensors"))


@pytest.mark.sweep
def test_it_is_validated_and_has_a_curve():
    steps = ["--set", "steps=40"]
    (row, _) = cli_rows("run", *OPTIONS, *steps, "--shots", 1, "--set", "validate_every=20", "--set", "keep_best=true")
    assert row["selected_on"] == "glyphs:val"
    assert cli("plot", "curves", *OPTIONS, *steps, "--shots", 1, "--episodes", 20, "--output", "c.svg").exit_code == 0
    assert "on glyphs (val)" in Path("c.svg").read_text()
    assert Path("c.svg").stat().st_size > 5000


@pytest.mark.slow
def test_two_processes_train_it_to_the_weights_of_one():
    command = [*TRAIN, "--set", "steps=10", "--output"]
    cli(*command, "one.safetensors")
    Path("head.py").write_text(f"{HEAD}\nTRAINED_AGAIN = True\n")  # a new model, on the same cached features
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, "-m", "fsbench", *command, "two.safetensors"], check=True)
    # The bias cancels in every distance, so Adam moves it by rounding alone.
    one, two = (load_file(f"{name}.safetensors")["weight"] for name in ("one", "two"))
    assert read_header(Path("two.safetensors")).report.processes == 2
    assert (one - two).norm() < 1e-3 * one.norm()
    (row, _) = cli_rows(
        "run", *OPTIONS, "--backbone", TINY_BACKBONE, "--checkpoint", "two.safetensors", "--episodes", 2, "--shots", 1
    )
    assert row["method"] == "head"


@pytest.mark.parametrize(("supervised", "frozen"), [(True, True), (True, False), (False, True), (False, False)])
def test_tasks_have_the_shape_that_was_asked_for_and_labels_that_hold(supervised, frozen):
    drawn = []

    class Drawing(Pixels):
        frozen_backbone, image_size = frozen, 16

        def fit(self, data, context):
            drawn.extend([context.tasks(ways=3, shots=2, queries=4).draw(40), frozen and self.backbone.width])

    Drawing.supervised = supervised
    options = {"backbone": TINY_BACKBONE, "image_size": 16, "no_control": True} if frozen else {}
    fsbench.run(Drawing, dataset="digits", train_on="glyphs", preset="smoke", shots=1, episodes=1, **options)
    batch, width = drawn
    assert batch.support.shape == (40, 6, *([width] if frozen else [3, 16, 16]))
    assert batch.query.shape == (40, 12, *batch.support.shape[2:])
    for labels, count in ((batch.support_labels, 2), (batch.query_labels, 4)):
        assert (torch.nn.functional.one_hot(labels).sum(dim=1) == count).all() and len(labels.unique(dim=0)) > 10
    nearest = torch.cdist(batch.query.flatten(2), batch.support.flatten(2)).argmin(dim=-1)
    assert (batch.support_labels.gather(1, nearest) == batch.query_labels).float().mean() > 0.4  # chance is a third


def test_messages_go_through_logging_and_can_be_silenced(caplog, capfd, empty_cache):
    options = {"dataset": "glyphs", "preset": "smoke", "shots": 1, "episodes": 2, "backbone": TINY_BACKBONE}
    with caplog.at_level(logging.INFO):
        fsbench.run("head.py:Head", set={"steps": 2}, quiet=True, **options)
        assert "fsbench" not in {record.name for record in caplog.records}
        fsbench.run("head.py:Head", set={"steps": 3}, **options)
    assert [record.name for record in caplog.records if "Training head" in record.message] == ["fsbench"]
    assert "Training head" not in "".join(capfd.readouterr())
    assert (
        cli("run", *OPTIONS, "--backbone", TINY_BACKBONE, "--set", "steps=4", "--episodes", 2, "--quiet").stderr == ""
    )


@pytest.mark.sweep
def test_the_callers_allocator_is_left_alone():
    source = f"""
        import sys
        calls = []
        sys.addaudithook(lambda event, values: calls.append(values[1]) if event == "ctypes.dlsym" else None)
        import fsbench
        fsbench.run("protonet", dataset="glyphs", preset="smoke", episodes=2, set={{"steps": 1}})
        print("mallopt" in calls)
        from {processes.__name__} import reuse_freed_memory
        reuse_freed_memory()
        print("mallopt" in calls or sys.platform != "linux")
    """
    assert python(source).split() == ["False", "True"]


def test_the_harness_names_no_private_member_of_another_object():
    found = [
        f"{path.name}:{node.lineno}"
        for path in (REPOSITORY / "benchmark").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and re.match("_[^_]", node.attr)
        and ast.unparse(node.value) not in ("self", "cls", "os")
    ]
    assert found == []
