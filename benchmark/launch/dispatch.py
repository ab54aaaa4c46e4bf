"""Starting each group once its model is trained and there is room: here under `--jobs N`, or on Slurm."""

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import closing, suppress

import torch
from loky import ProcessPoolExecutor

from fsbench.core.device import devices_in_turn
from fsbench.core.log import hide_bars, logger
from fsbench.core.processes import follow_parent, interrupts_ignored, usable_cores
from fsbench.launch.groups import JobGroup, group_jobs
from fsbench.launch.slurm import SlurmLauncher
from fsbench.options import SLURM, ExecutionOptions
from fsbench.plan.jobs import Failure, Failures, Job


def dispatch(jobs: Sequence[Job]) -> Failures:
    execution = jobs[0].options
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
                        failures |= dependent.all_failed(next(iter(failed.values())))
                        waiting.remove(dependent)
                        ended += 1
                logger.info(f"[{ended}/{total}] {'Failed' if failed else 'Done'}: {group.label}.")
    return failures


class LocalLauncher:
    """Each process is a pool of its own, so that its death takes no other group with it."""

    def __init__(self, execution: ExecutionOptions, group_count: int) -> None:
        processes = min(execution.jobs or 1, group_count)
        self._devices = devices_in_turn(execution.device, processes)
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._running: dict[int, tuple[JobGroup, Future[Failures]]] = {}
        # Trained weights depend on the number of threads, so each process has as many as a serial run.
        self._threads = torch.get_num_threads()
        if self._threads > 1 and self._threads * processes > usable_cores() and "cuda" not in self._devices[0]:
            logger.info(
                f"Each process takes {self._threads} threads, so that it scores what a serial run would. "
                "OMP_NUM_THREADS=1 is faster with --jobs, and trains to other weights."
            )

    def has_room(self) -> bool:
        return len(self._running) < len(self._devices)

    def start(self, group: JobGroup) -> None:
        slot = min(set(range(len(self._devices))) - self._running.keys())
        if slot in self._pools:
            with suppress(BrokenExecutor):
                self._running[slot] = group, self._pools[slot].submit(group.run, self._devices[slot])
                return
        # Threads that spin while they wait would starve the other processes.
        environment = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
        self._pools[slot] = ProcessPoolExecutor(
            1, initializer=_become_worker, initargs=(os.getpid(), self._threads), env=environment
        )
        with interrupts_ignored():
            self._running[slot] = group, self._pools[slot].submit(group.run, self._devices[slot])

    def finished(self) -> dict[JobGroup, Failures]:
        """Waits until at least one started group has ended."""
        wait([future for _, future in self._running.values()], return_when=FIRST_COMPLETED)
        ended = {}
        for slot in [slot for slot, (_, future) in self._running.items() if future.done()]:
            group, future = self._running.pop(slot)
            try:
                ended[group] = future.result()
            except BrokenExecutor as error:
                if error.__cause__:  # it lives, but could not read the group
                    raise
                ended[group] = group.all_failed(Failure("Its process died, perhaps for want of memory."))
        return ended

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)


def _become_worker(parent: int, threads: int) -> None:
    follow_parent(parent)
    hide_bars()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
