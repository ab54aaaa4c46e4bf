"""Against the real Slurm that scripts/test-slurm starts."""

import os
import signal
import subprocess
import sys
import time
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


def test_the_users_own_defaults_reach_sbatch(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "absent")
    result = cli(*run_of("Learner"), *SLURM)
    assert result.exit_code == 2 and "nvalid partition" in result.stderr


def test_a_job_that_gets_a_whole_node_runs_once():
    result = cli(*run_of("Learner"), *SLURM, "--slurm", "partition=whole")
    assert result.exit_code == 0 and events().count("seed 0 step 0") == 1, result.stderr
    logs = list(Path("cache/jobs").glob("*/*_log.out"))
    assert len(logs) == 2 and all(log.read_text().count("Starting with JobEnvironment") == 1 for log in logs)


def test_a_submit_limit_holds_jobs_back_and_cancels_none():
    result = cli(*run_of("Learner"), "--seeds", "0,1,2", *SLURM, "--slurm", "qos=limited")
    assert result.exit_code == 0 and "QOSMaxSubmitJobPerUserLimit" in result.stderr, result.stderr
    assert len(predictions_in("results")) == 6


def test_it_can_be_started_inside_a_job():
    command = [sys.executable, "-m", "fsbench", *run_of("Learner"), *SLURM, "--slurm", "mem=100M"]
    outer = subprocess.run(["srun", "--mem-per-cpu=100M", *command], capture_output=True, text=True, timeout=300)
    assert outer.returncode == 0 and len(predictions_in("results")) == 2, outer.stderr


def test_a_job_that_the_users_squeue_does_not_list_is_not_given_up(monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    monkeypatch.setenv("LOGNAME", "nobody")
    Path("pause step 1").touch()
    process = start(*run_of("Learner"), *SLURM)
    wait_until(lambda: "paused step 1" in events())
    time.sleep(45)
    Path("pause step 1").unlink()
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr


@pytest.mark.parametrize("option", ["gpus-per-task=1", "cpus-per-gpu=1"])
def test_gpus_can_be_asked_for_by_task(option):
    result = cli(*run_of("Learner"), *SLURM, "--slurm", option, *["--slurm", "gpus=1"] * option.startswith("cpus"))
    assert result.exit_code == 0 and len(predictions_in("results")) == 2, result.stderr
