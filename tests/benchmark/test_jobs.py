import re
from pathlib import Path

import pytest

import fsbench
from fake_device import fake_device
from fsbench.core.device import devices_in_turn
from fsbench.launch.groups import group_jobs
from fsbench.launch.slurm import SlurmLauncher
from fsbench.options import Options
from fsbench.plan.jobs import plan_jobs
from helpers import PIXELS_SOURCE, cli
from staged import Learner, events, predictions_in, run_of, serial_predictions


@pytest.mark.sweep
def test_processes_train_each_model_once_and_score_what_a_serial_run_does(empty_cache):
    options = ["--method", "protonet", "--preset", "smoke", "--dataset", "digits", "--seeds", "0,1"]
    result = cli(*run_of("Learner", "FailsToTrain"), *options, "--jobs", "2")
    assert result.exit_code == 1 and "8 of 24 results" in result.stderr and "out of luck" in result.stderr
    assert [events().count(event) for event in ("seed 0 step 0", "seed 1 step 0", "failed to train")] == [1, 1, 2]
    assert predictions_in("results") == serial_predictions("Learner", options=options)


def test_a_process_that_dies_takes_no_other_cell_with_it():
    class Local(fsbench.Method):
        """No other process can import it."""

        def predict(self, support, labels, query):
            return query.flatten(1)[:, 26:31] + query.mean(dim=(1, 2, 3))[:, None] * query.new_tensor(range(5))

    dies = run_of("Dies")[2]
    with pytest.raises(fsbench.FsbenchError, match=r"1 of 2 results(?s:.*)Its process died"):
        fsbench.run([dies, Local], dataset="digits", shots=1, episodes=5, image_size=8, jobs=2)
    assert fsbench.load_results()["method"].tolist() == ["local"]


def test_only_models_that_are_not_in_the_cache_get_a_training_order(empty_cache):
    keywords = {"method": [Learner, "simpleshot"], "dataset": "glyphs,digits", "preset": "smoke", "episodes": 2}
    fsbench.run(Learner, dataset="glyphs", preset="smoke", episodes=1, shots=1, seeds=0)
    groups = group_jobs(plan_jobs(Options.parse(**keywords, seeds="0,1")))
    assert [group.label for group in groups if group.only_trains] == ["training learner (seed 1)"]
    assert [group.checkpoint == groups[0].checkpoint for group in groups[1:]] == [0, 0, 1, 1, 0, 0, 0, 0]


def test_a_method_edited_while_its_order_waits_gives_no_result():
    Path("mine.py").write_text(PIXELS_SOURCE)
    (group,) = group_jobs(plan_jobs(Options.parse(method="mine.py:Pixels", dataset="digits", episodes=2, shots=1)))
    Path("mine.py").write_text(PIXELS_SOURCE.replace("-torch", "torch"))
    (failure,) = group.run("cpu").values()
    assert "changed after the run began" in failure.reason and not Path("results").exists()
    Path("mine.py").write_text(PIXELS_SOURCE)
    assert group.run("cpu") == {} and len(predictions_in("results")) == 1


def test_processes_take_the_gpus_in_turn():
    with fake_device("cuda", gpus=2):
        assert devices_in_turn("auto", 3) == devices_in_turn("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
        assert devices_in_turn("cuda:1", 2) == ["cuda:1"] * 2 and devices_in_turn("cpu", 2) == ["cpu"] * 2


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("90:30", 90), ("2:30:00", 150), ("1-2", 1560), ("1-2:05", 1565), ("2-0:1:59", 2881)],
)
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes):
    assert Options.parse(launcher="slurm", slurm={"time": text}).slurm_minutes == minutes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--launcher", "slrum"], "Did you mean 'slurm'"),
        (["--slurm", "partition=gpu"], "no effect without --launcher slurm"),
        (["--launcher", "slurm"], "needs sbatch"),
        (["--launcher", "slurm", "--slurm", "gpu"], "--slurm takes key=value"),
        (["--launcher", "slurm", "--slurm", "comment=a\nreboot"], "one line of text"),
        (["--launcher", "slurm", "--slurm", "nodes=2"], "sets sbatch's --nodes itself"),
        (["--launcher", "slurm", "--slurm", "time=soon"], "--slurm time takes minutes"),
    ],
)
def test_bad_launch_options_are_refused(arguments, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = cli(*run_of("FailsAtOneShot"), *arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("given", "expected"),
    [([], ["--job-name=fsbench"]), (["job-name=mine", "wckey=lab"], ["--job-name=mine", "--wckey=lab"])],
)
def test_a_slurm_job_has_one_name_and_no_wckey_unless_one_is_given(given, expected, tmp_path, monkeypatch):
    (tmp_path / "srun").touch(0o755)  # submitit only looks for it
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    launcher = SlurmLauncher(Options.parse(launcher="slurm", slurm=given))
    script = launcher._executor._make_submission_file_text("command", "uid")
    assert re.findall(r"#SBATCH (--(?:job-name|wckey)=.*)", script) == expected
