"""Starting each group once its model is trained and the launcher has room."""

from collections.abc import Sequence
from contextlib import closing

from fsbench.core.log import logger
from fsbench.launch.job_groups import group_jobs
from fsbench.launch.local import LocalLauncher
from fsbench.launch.slurm import SlurmLauncher
from fsbench.options.execution import SLURM
from fsbench.plan.jobs import Job
from fsbench.results.failure import Failures


def dispatch(jobs: Sequence[Job]) -> Failures:
    execution = jobs[0].options.execution
    waiting = group_jobs(jobs)
    untrained = {group.checkpoint for group in waiting if group.only_trains}
    total, ended, failures = len(waiting), 0, Failures()
    launcher = SlurmLauncher(execution) if execution.launcher == SLURM else LocalLauncher(execution, total)
    with closing(launcher):
        while ended < total:
            for group in list(waiting):
                if (group.only_trains or group.checkpoint not in untrained) and launcher.has_room():
                    launcher.start(group)
                    waiting.remove(group)
            for group, failed in launcher.finished().items():
                ended += 1
                failures |= failed
                if group.only_trains:
                    untrained.remove(group.checkpoint)
                    for dependent in [other for other in waiting if failed and other.checkpoint == group.checkpoint]:
                        failures |= dependent.all_failed(failed[group.files[0]])
                        waiting.remove(dependent)
                        ended += 1
                logger.info(f"[{ended}/{total}] {'Failed' if failed else 'Done'}: {group.label}.")
    return failures
