"""`--launcher slurm`: a Slurm job for each group, through submitit."""

import os
import re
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
# A limit on the jobs in the queue, or a scheduler that is busy.
_PASSING_REFUSAL = re.compile(r"MaxSubmit|GrpSubmit|temporarily|timed out|Unable to contact", re.IGNORECASE)
# Which cluster to ask, and the user's own defaults, such as an account.
_USERS_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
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
        cpus = execution.slurm.get("cpus-per-task") or execution.slurm.get("cpus-per-gpu")
        options = {} if cpus else {"cpus-per-task": threads or str(min(_USUAL_CPUS, usable_cores()))}
        cpus = cpus or options["cpus-per-task"]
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
            setup=[f"export OMP_NUM_THREADS={shlex.quote(threads or cpus)}"],
            # Since Slurm 22.05, srun no longer takes the number of CPUs from sbatch.
            srun_args=["--ntasks", "1", *(["--cpus-per-task", cpus] if "cpus-per-task" in options else [])],
            # Without a number of tasks, a job that gets a whole node runs once on each of its CPUs.
            additional_parameters={"requeue": True, "ntasks": 1}
            | {key: value or True for key, value in options.items()},  # submitit quotes them
        )
        self._where = [f"--clusters={options['clusters']}"] if "clusters" in options else []
        self._held: list[_Work] = []  # which sbatch has turned away for now
        self._running: list[_Submitted] = []
        self._next_question = 0.0

    def has_room(self) -> bool:
        return not self._held and (self._most is None or len(self._running) < self._most)

    def start(self, group: JobGroup) -> None:
        if refusal := self._submit(_Work(group, self._device, self._folder / f"{uuid.uuid4().hex}.json")):
            logger.info(f"sbatch takes no more jobs for now: {refusal} Waiting to try again.")

    def _submit(self, work: _Work) -> str:
        """Why it was held back, if it was. Once one job has been taken, a refusal is not the options' fault."""
        kept = {key: value for key, value in os.environ.items() if key.startswith(_USERS_VARIABLES)}
        try:
            with submitit.helpers.clean_env():  # or a job that started this would pass its own sizes on
                os.environ.update(kept)
                job = self._executor.submit(work)
        except submitit.core.utils.FailedJobError as error:
            refusal = " ".join(str(error).split())
            if not (self._running or _PASSING_REFUSAL.search(refusal)):
                raise InputError(f"sbatch refused the job: {refusal} Check --slurm.") from error
            self._held.append(work)
            return refusal
        self._running.append(_Submitted(job, work, time.monotonic()))
        logger.info(f"Slurm job {job.job_id} is {work.group.label}. Its log is {job.paths.stdout}.")
        return ""

    def finished(self) -> dict[JobGroup, Failures]:
        """Waits until a group has ended, or until there is room again."""
        while True:
            is_due = time.monotonic() >= self._next_question
            asked = is_due and self._ask_scheduler()
            if is_due and self._held and not self._submit(self._held.pop()):
                return {}
            ended = {}
            for submitted in self._running:
                job, work = submitted.job, submitted.work
                if work.outcome.exists():
                    ended[work.group] = _OUTCOME.validate_json(work.outcome.read_bytes())
                elif asked and time.monotonic() > submitted.last_seen + _LATE_FILE_SECONDS:
                    self._cancel([job.job_id])  # in case it is only hidden
                    reason = f"Slurm job {job.job_id} was cancelled or died. Its log is {job.paths.stdout}."
                    ended[work.group] = work.group.all_failed(Failure(reason))
            if ended:
                self._running = [submitted for submitted in self._running if submitted.work.group not in ended]
                return ended
            time.sleep(_LOOK_SECONDS)

    def close(self) -> None:
        if self._running:
            self._cancel([submitted.job.job_id for submitted in self._running])

    def _cancel(self, ids: list[str]) -> None:
        # submitit's jobs ignore the usual SIGTERM, and a signal alone does not remove one that is pending.
        self._slurm("scancel", "--quiet", "--full", "--signal=KILL", *ids)
        self._slurm("scancel", "--quiet", *ids)

    def _slurm(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Without the variables, such as SQUEUE_PARTITION, by which a user narrows what these programs see."""
        plain = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
        command = [program, *self._where, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False, env=plain)

    def _ask_scheduler(self) -> bool:
        """Whether it answered. No job is given up while it does not."""
        answer = self._slurm("squeue", "--me", "--all", "--noheader", "--format=%i")
        self._next_question = time.monotonic() + _QUEUE_SECONDS
        for submitted in self._running:
            if submitted.job.job_id in answer.stdout.split():
                submitted.last_seen = time.monotonic()
        return answer.returncode == 0
