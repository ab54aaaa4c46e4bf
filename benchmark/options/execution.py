"""Where a run's jobs are run and stored. These options change no score."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsbench.core import distributed
from fsbench.core.device import check_device_name
from fsbench.core.errors import InputError
from fsbench.core.names import canonical
from fsbench.options.fields import assignments, one_of, option, path, switch, whole_number

LOCAL, SLURM = "local", "slurm"
DEFAULT_SLURM_MINUTES = 240
_MOST_WORKERS = 128
# These decide how many processes a job has, or where its outcome goes.
_RESERVED = ("array", "error", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "wrap")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def _sbatch_options(given: Any, flag: str) -> dict[str, str]:
    return {canonical(key).lstrip("-"): str(value) for key, value in assignments(given, flag).items()}


@dataclass(frozen=True)
class ExecutionOptions:
    results: Path = option(path, "DIR", "The folder of result files.", default="results")
    device: str = option(
        lambda name, flag: check_device_name(str(name)), "NAME", "auto, cpu, cuda, cuda:N or mps.", default="auto"
    )
    jobs: int | None = option(
        whole_number(1), "N", "Processes at a time.", otherwise="1 here, and no limit under Slurm"
    )
    workers: int | None = option(
        whole_number(0, _MOST_WORKERS, "workers"),
        "N",
        "Processes that make training tasks ahead.",
        otherwise="0, or on CUDA the spare cores up to 8",
    )
    launcher: str = option(one_of("launcher", (LOCAL, SLURM)), "NAME", "local or slurm.", default=LOCAL)
    slurm: Mapping[str, str] = option(
        _sbatch_options, "KEY=VALUE", "An option of sbatch, such as partition=gpu.", repeatable=True
    )
    rescore: bool = switch("Score again what is stored in result format 1. The old files are kept as *.json.old.")
    quiet: bool = switch("Show warnings and errors, but no progress.")

    def __post_init__(self) -> None:
        if self.slurm and self.launcher != SLURM:
            raise InputError("--slurm has no effect without --launcher slurm.")
        if distributed.under_torchrun() and not self.is_serial:
            raise InputError("torchrun starts the processes itself. Leave out --jobs and --launcher.")
        for key, value in self.slurm.items():
            if not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
                raise InputError(f"--slurm takes a long option of sbatch and one line of text, not {key!r}={value!r}.")
            if key in _RESERVED:
                raise InputError(f"fsbench sets sbatch's --{key} itself. Leave it out of --slurm.")
        if self.slurm_minutes < 2:
            raise InputError("--slurm time must be 2 minutes or more, since a job is requeued before its time is up.")

    @property
    def is_serial(self) -> bool:
        return self.launcher == LOCAL and (self.jobs or 1) == 1

    @property
    def slurm_minutes(self) -> int:
        text = self.slurm.get("time", str(DEFAULT_SLURM_MINUTES))
        match = _SLURM_TIME.fullmatch(text)
        if match is None:
            raise InputError(f"--slurm time takes minutes, H:M:S or D-H:M:S, not '{text}'.")
        days, first, second, third = match.groups()
        starts_with_hours = days is not None or third is not None
        return 1440 * int(days or 0) + (60 * int(first) + int(second or 0) if starts_with_hours else int(first))

    def require_launcher(self) -> None:
        if self.launcher == SLURM and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise InputError("--launcher slurm needs sbatch, squeue and srun on the PATH. Here, use --jobs N.")
