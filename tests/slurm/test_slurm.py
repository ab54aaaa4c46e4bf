"""Against the real Slurm that scripts/test-slurm starts."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from helpers import cli
from staged import events, predictions_in, run_of, serial_predictions, start, wait_until

pytestmark = [
    pytest.mark.skipif("FSBENCH_TEST_SLURM" not in os.environ, reason="scripts/test-slurm runs these"),
    pytest.mark.usefixtures("empty_cache"),
]
SLURM = ["--launcher", "slurm"]


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


def test_results_equal_the_serial_runs_and_a_failure_stops_nothing_else():
    options = ["--method", "protonet", "--preset", "smoke", "--dataset", "digits"]
    hostile = ["--slurm", "comment=$(touch expanded); 'quoted'"]
    result = cli(*run_of("Learner", "FailsToTrain"), *options, *SLURM, *hostile)
    assert result.exit_code == 1 and "4 of 12 results" in result.stderr and "out of luck" in result.stderr
    assert result.stderr.count("Slurm job") == 3 + 2 * 2 and not Path("expanded").exists()
    assert events().count("seed 0 step 0") == 1
    assert predictions_in("results") == serial_predictions("Learner", options=options)


def test_a_preempted_job_resumes():
    Path("pause step 4").touch()
    process = start(*run_of("Learner"), *SLURM)
    wait_until(lambda: "paused step 4" in events())
    subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=2", "rm", "pause step 4"], check=True, timeout=120)
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    logs = "".join(log.read_text() for log in Path("cache/jobs").glob("*/*.out"))
    assert "Resuming from step 4" in logs and events().count("seed 0 step 3") == 1
    assert predictions_in("results") == serial_predictions("Learner")


def test_a_job_that_runs_out_of_time_is_requeued():
    Path("pause step 4").touch()
    process = start(*run_of("Learner"), *SLURM, "--slurm", "time=2")
    wait_until(lambda: events().count("paused step 4") == 2, seconds=300)
    Path("pause step 4").unlink()
    _, stderr = process.communicate()
    assert process.returncode == 0 and events().count("seed 0 step 3") == 1, stderr


def test_a_cancelled_job_is_reported():
    Path("pause step 1").touch()
    process = start(*run_of("Learner"), *SLURM)
    wait_until(lambda: "paused step 1" in events())
    subprocess.run(["scancel", *queue()], check=True)
    _, stderr = process.communicate()
    assert process.returncode == 1 and "was cancelled or died" in stderr


def test_ctrl_c_cancels_running_and_pending_jobs():
    Path("pause step 1").touch()
    process = start(*run_of("Learner"), "--seeds", "0,1,2", *SLURM)
    wait_until(lambda: "paused step 1" in events() and len(queue()) == 3)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    wait_until(lambda: not queue(), seconds=30)


def test_sbatchs_refusal_is_passed_on():
    result = cli(*run_of("Learner"), *SLURM, "--slurm", "partition=absent")
    assert result.exit_code == 2 and "nvalid partition" in result.stderr
