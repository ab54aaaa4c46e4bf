"""Starting each order once its model is trained and the launcher has room."""

from collections.abc import Sequence
from contextlib import closing

from fsbench.core.log import logger
from fsbench.launch.local import LocalLauncher
from fsbench.launch.orders import Launcher, orders_for
from fsbench.launch.slurm import SlurmLauncher
from fsbench.options.execution import SLURM
from fsbench.plan.jobs import Job
from fsbench.results.failure import Failures


def dispatch(jobs: Sequence[Job]) -> Failures:
    launch, device = jobs[0].options.execution, jobs[0].options.execution.device
    waiting = orders_for(jobs)
    untrained = {order.checkpoint for order in waiting if order.only_trains}
    total, ended, failures = len(waiting), 0, Failures()
    launcher: Launcher = (
        SlurmLauncher(launch, device)
        if launch.launcher == SLURM
        else LocalLauncher(min(launch.jobs or 1, total), device)
    )
    with closing(launcher):
        while ended < total:
            for order in list(waiting):
                if (order.only_trains or order.checkpoint not in untrained) and launcher.has_room():
                    launcher.start(order)
                    waiting.remove(order)
            for order, failed in launcher.finished().items():
                ended += 1
                failures |= failed
                if order.only_trains:
                    untrained.remove(order.checkpoint)
                    for dependent in [other for other in waiting if failed and other.checkpoint == order.checkpoint]:
                        failures |= dependent.all_failed(failed[order.files[0]])
                        waiting.remove(dependent)
                        ended += 1
                logger.info(f"[{ended}/{total}] {'Failed' if failed else 'Done'}: {order.label}.")
    return failures
