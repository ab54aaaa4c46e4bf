import os
import resource
import signal
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fsbench
from fsbench.core.errors import FullDiskError
from fsbench.core.files import atomic_path
from helpers import cli
from staged import FailsAtOneShot, events, predictions_in, run_of, serial_predictions, start, wait_until

pytestmark = pytest.mark.usefixtures("empty_cache")
ALL_STEPS = [f"seed 0 step {step}" for step in range(6)]


def work():
    """The events, with each unbroken stretch of scoring as one."""
    return [event for event, _ in groupby(events())]


def is_gone(pid):
    status = Path(f"/proc/{pid}/status")
    try:
        return "zombie" in status.read_text()
    except OSError:
        return True


@pytest.mark.sweep
def test_after_sigkill_in_training_a_rerun_takes_only_the_remaining_steps():
    Path("pause step 4").touch()
    process = start(*run_of("Learner"), "--jobs", "2")
    wait_until(lambda: "paused step 4" in events())
    process.kill()
    wait_until(lambda: is_gone(Path("pid").read_text()))  # the worker follows its parent
    process.communicate()
    Path("pause step 4").unlink()

    rerun = cli(*run_of("Learner"))
    assert rerun.exit_code == 0 and "Resuming from step 4" in rerun.stderr
    assert [event for event in events() if event.startswith("seed")] == ALL_STEPS
    assert predictions_in("results") == serial_predictions("Learner")


@pytest.mark.sweep
def test_after_ctrl_c_in_scoring_a_rerun_takes_only_the_remaining_cell():
    Path("pause 5 shots").touch()
    process = start(*run_of("Learner"))
    wait_until(lambda: "paused 5 shots" in events())
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate()
    assert process.returncode == 130 and "Interrupted" in stderr and "Traceback" not in stderr
    (first,) = Path("results").glob("*.json")
    stored_at = first.stat().st_mtime_ns
    Path("pause 5 shots").unlink()

    assert cli(*run_of("Learner")).exit_code == 0
    assert work() == [*ALL_STEPS, "scored 1 shots", "paused 5 shots", "scored 1 shots", "scored 5 shots"]
    assert first.stat().st_mtime_ns == stored_at, "it is replayed, and not scored again"


@pytest.mark.slow
def test_two_runs_that_share_a_cache_and_results_do_each_thing_once():
    Path("pause step 2").touch()
    first = start(*run_of("Learner"))
    wait_until(lambda: "paused step 2" in events())
    refused = cli("cache", "clear")
    assert refused.exit_code == 2 and "A run is using the cache" in refused.stderr
    second = start(*run_of("Learner"))
    assert "Waiting for another process" in next(line for line in second.stderr if not line.startswith("Read "))
    Path("pause step 2").unlink()

    tables = [process.communicate()[0] for process in (first, second)]
    assert first.returncode == second.returncode == 0 and tables[0] == tables[1] != ""
    assert [event for event in events() if "seed" in event] == ALL_STEPS
    together = sorted(event for event in events() if "scored" in event)
    Path("events").unlink()
    serial_predictions("Learner")
    assert together == sorted(event for event in events() if "scored" in event)


@contextmanager
def files_limited_to(size):
    """The kernel then refuses longer writes, as it does on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def through_a_file(save):
    def write(path):
        with path.open("wb") as file:
            save(file)

    return write


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(10**6)),
        lambda path: save_file({"value": torch.zeros(10**6)}, path),
        through_a_file(lambda file: torch.save(torch.zeros(10**6), file)),
        through_a_file(lambda file: np.save(file, np.zeros(10**6))),
    ],
    ids=["python", "safetensors", "torch", "numpy"],
)
def test_every_writer_reports_a_full_disk_and_leaves_the_old_file(write):
    kept = Path("folder/kept")
    kept.parent.mkdir()
    kept.write_text("old")
    with (
        pytest.raises(FullDiskError, match="Cannot write folder/kept"),
        files_limited_to(10**5),
        atomic_path(kept) as new,
    ):
        write(new)
    assert list(kept.parent.iterdir()) == [kept] and kept.read_text() == "old"


def test_a_full_disk_stops_the_run_and_keeps_what_was_finished(empty_cache):
    assert cli(*run_of("Learner")).exit_code == 0
    with files_limited_to(10**5):  # less than a snapshot
        stopped = cli(*run_of("Learner"), "--seeds", "0,1,2")
    assert stopped.exit_code == 2 and "Make room" in stopped.stderr and "Traceback" not in stopped.stderr
    assert not list(empty_cache.rglob("*.partial")) and "seed 2 step 0" not in events()

    assert cli(*run_of("Learner"), "--seeds", "0,1,2").exit_code == 0
    assert events().count("seed 0 step 0") == 1
    assert predictions_in("results") == serial_predictions("Learner", options=["--seeds", "0,1,2"])


def test_a_failing_cell_is_reported_and_stops_no_other():
    result = cli(*run_of("FailsToTrain", "FailsAtOneShot", "Learner"))
    assert result.exit_code == 1 and "3 of 6 results could not be computed" in result.stderr
    assert "fails-at-one-shot (seed 0) on glyphs 5w1s: ZeroDivisionError: no variance" in result.stderr
    assert result.stderr.count("Traceback") == 2 and events().count("failed to train") == 1
    stored = [name.split("_")[:3:2] for name in predictions_in("results")]
    assert stored == [["fails-at-one-shot", "5w5s"], ["learner", "5w1s"], ["learner", "5w5s"]]
    assert "learner" in result.stdout


def test_python_callers_get_an_error_once_the_other_cells_are_stored():
    with pytest.raises(fsbench.FsbenchError, match="no variance in one image"):
        fsbench.run(FailsAtOneShot, dataset="glyphs", episodes=5)
    assert fsbench.load_results()["shots"].tolist() == [5]
