"""`--launcher slurm`: a Slurm job for each group, through submitit."""

import getpass
import os
import shlex
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from pydantic import TypeAdapter

from fsbench.core.cache import cache_path
from fsbench.core.errors import FullDiskError, InputError
from fsbench.core.files import write_text
from fsbench.core.log import logger
from fsbench.core.processes import usable_cores
from fsbench.launch.groups import JobGroup
from fsbench.options import ExecutionOptions
from fsbench.plan.jobs import Failure, Failures

_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
_USUAL_CPUS = 4
_WARNING_SECONDS = 30  # before the time limit; a job has nothing to save, only to requeue itself
_MOST_TIMEOUTS = 50
_QUEUE_SECONDS = 10  # between questions to the scheduler, which many users share
_LOOK_SECONDS = 1
_LATE_FILE_SECONDS = 30  # a network file system may show a new file this late
_OUTCOME = TypeAdapter(Failures)


@dataclass(frozen=True)
class _Work:
    group: JobGroup
    device: str
    outcome: Path

    def __call__(self) -> None:
        try:
            failures = self.group.run(self.device)
        except FullDiskError as error:
            failures = self.group.all_failed(Failure(str(error), is_crash=False))
        write_text(self.outcome, _OUTCOME.dump_json(failures).decode())

    def checkpoint(self) -> Any:
        """submitit requeues a job with this. Training finds its own snapshot, and stored results are skipped."""
        return submitit.helpers.DelayedSubmission(self)


@dataclass
class _Submitted:
    job: Any
    work: _Work
    last_seen: float


class SlurmLauncher:
    """A job's end is read from its outcome file and from squeue, since sacct needs an accounting database."""

    def __init__(self, execution: ExecutionOptions) -> None:
        self._most, self._device = execution.jobs, execution.device
        self._folder = cache_path("jobs", uuid.uuid4().hex).absolute()
        self._folder.mkdir(mode=0o700, parents=True)  # the jobs unpickle their groups from here
        wants_gpu = execution.device.startswith("cuda") and not _GPU_OPTIONS & execution.slurm.keys()
        threads = os.environ.get("OMP_NUM_THREADS")
        options = {"cpus-per-task": threads or str(min(_USUAL_CPUS, usable_cores()))}
        options |= ({"gpus-per-node": "1"} if wants_gpu else {}) | dict(execution.slurm)
        options.pop("time", None)
        self._executor = submitit.SlurmExecutor(self._folder, max_num_timeout=_MOST_TIMEOUTS)
        self._executor.update_parameters(
            time=execution.slurm_minutes,
            # submitit would write its own name after ours, and a wckey that some clusters reject.
            job_name=options.pop("job-name", "fsbench"),
            wckey=options.pop("wckey", None),
            signal_delay_s=_WARNING_SECONDS,
            stderr_to_stdout=True,
            # Trained weights depend on the number of threads, which must not change with the node.
            setup=[f"export OMP_NUM_THREADS={shlex.quote(threads or options['cpus-per-task'])}"],
            # Since Slurm 22.05, srun no longer takes the number of CPUs from sbatch.
            srun_args=["--cpus-per-task", options["cpus-per-task"]],
            # submitit quotes the values.
            additional_parameters={"requeue": True} | {key: value or True for key, value in options.items()},
        )
        self._running: list[_Submitted] = []
        self._next_question = 0.0

    def has_room(self) -> bool:
        return self._most is None or len(self._running) < self._most

    def start(self, group: JobGroup) -> None:
        work = _Work(group, self._device, self._folder / f"{uuid.uuid4().hex}.json")
        try:
            job = self._executor.submit(work)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"sbatch refused the job: {str(error).strip()} Check --slurm.") from error
        self._running.append(_Submitted(job, work, time.monotonic()))
        logger.info(f"Slurm job {job.job_id} is {group.label}. Its log is {job.paths.stdout}.")

    def finished(self) -> dict[JobGroup, Failures]:
        while True:
            asked = time.monotonic() >= self._next_question and self._ask_scheduler()
            ended = {}
            for submitted in self._running:
                job, work = submitted.job, submitted.work
                if work.outcome.exists():
                    ended[work.group] = _OUTCOME.validate_json(work.outcome.read_bytes())
                elif asked and time.monotonic() > submitted.last_seen + _LATE_FILE_SECONDS:
                    reason = f"Slurm job {job.job_id} was cancelled or died. Its log is {job.paths.stdout}."
                    ended[work.group] = work.group.all_failed(Failure(reason))
            if ended:
                self._running = [submitted for submitted in self._running if submitted.work.group not in ended]
                return ended
            time.sleep(_LOOK_SECONDS)

    def close(self) -> None:
        ids = [submitted.job.job_id for submitted in self._running]
        if ids:
            # submitit's jobs ignore the usual SIGTERM, and a signal alone does not remove one that is pending.
            subprocess.run(["scancel", "--quiet", "--full", "--signal=KILL", *ids], check=False)
            subprocess.run(["scancel", "--quiet", *ids], check=False)

    def _ask_scheduler(self) -> bool:
        """Whether it answered. No job is given up while it does not."""
        command = ["squeue", "--all", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        self._next_question = time.monotonic() + _QUEUE_SECONDS
        for submitted in self._running:
            if submitted.job.job_id in answer.stdout.split():
                submitted.last_seen = time.monotonic()
        return answer.returncode == 0
