"""Making a training step's images ahead of time, in worker processes.

The workers assume that later steps repeat the first step's calls of `prefetch`. Any other call is served on the spot.
Either way a call has the same random numbers, so the weights do not depend on the number of workers.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from fsbench.core.errors import FsbenchError
from fsbench.core.log import hide_bars, logger
from fsbench.core.processes import follow_parent, interrupts_ignored, keep_to_one_core, usable_cores
from fsbench.methods.toolkit.parallel import dividing, may_divide
from fsbench.methods.toolkit.seeding import GeneratorStates, seeded

_MOST_BY_DEFAULT = 8

_Value = TypeVar("_Value")
_active: "ContextVar[TaskLoader | None]" = ContextVar("supply", default=None)


def prefetch(make: Callable[..., _Value], *arguments: int) -> _Value:
    """`make(*arguments)`, which within a training step a worker may have called already.

    `make` must stay on the CPU, and read nothing that changes, other than the global random generators.
    """
    task_loader = _active.get()
    return make(*arguments) if task_loader is None else task_loader.take(make, arguments)


def worker_count(asked: int | None, device: torch.device) -> int:
    """By default a CPU's cores are left to the network, and a GPU's host keeps one for each training process."""
    if "fork" not in multiprocessing.get_all_start_methods() or multiprocessing.current_process().daemon:
        if asked:
            logger.info("This process cannot fork workers, so it prepares the images itself.")
        return 0
    if asked is not None:
        return asked
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
    return max(0, min(spare, _MOST_BY_DEFAULT)) if device.type == "cuda" else 0


@dataclass(frozen=True)
class _Call:
    make: Callable[..., Any]
    arguments: tuple[int, ...]
    number: int  # within its step
    opens_step: bool  # whether it is the step's first draw. That uses the step's seed, and later ones their own
    divides: bool

    def run(self, step_seed: tuple[int, str, int]) -> Any:
        with _loading(None), dividing(self.divides):  # noqa: SIM117
            with nullcontext() if self.opens_step else seeded(*step_seed, self.number):
                return self.make(*self.arguments)


@dataclass(frozen=True)
class _Steps(Dataset[Any]):
    calls: list[_Call]
    seed: int
    stage: str

    def __getitem__(self, step: int) -> dict[int, tuple[Any, GeneratorStates]]:
        made = {}
        # Bad input is met again on the spot, where its message has no worker's traceback around it.
        with seeded(self.seed, self.stage, step), suppress(FsbenchError):
            for call in self.calls:
                made[call.number] = call.run((self.seed, self.stage, step)), GeneratorStates.now()
        return made


class TaskLoader:
    """Serves the `steps` of one stage, which must be taken in order. `close` ends the workers."""

    def __init__(self, seed: int, stage: str, steps: range, workers: int) -> None:
        self._seed, self._stage, self._steps, self._workers = seed, stage, steps, workers
        self._expected: list[_Call] = []
        self._loader: Any = None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Seeds the global generators, too."""
        self._step_seed, self._calls = (self._seed, self._stage, step), list[_Call]()
        self._made = next(self._loader) if self._loader is not None else {}
        with seeded(*self._step_seed), _loading(self):
            self._untouched = GeneratorStates.now()
            yield
        if step == self._steps[0] and self._calls and self._workers and len(self._steps) > 1:
            self._start()

    def take(self, make: Callable[..., Any], arguments: tuple[int, ...]) -> Any:
        number = len(self._calls)
        call = _Call(make, arguments, number, not number and GeneratorStates.now() == self._untouched, may_divide())
        self._calls.append(call)
        if number not in self._made or call != self._expected[number]:
            return call.run(self._step_seed)
        value, states = self._made.pop(number)
        if call.opens_step:
            states.restore()
        return value

    def close(self) -> None:
        if self._loader is not None:
            # torch has no public way, and waits for the iterator's deletion, which a traceback would put off.
            self._loader._shutdown_workers()

    def _start(self) -> None:
        self._expected = self._calls
        loader = DataLoader(
            _Steps(self._expected, self._seed, self._stage),
            batch_size=None,
            sampler=self._steps[1:],
            num_workers=min(self._workers, len(self._steps) - 1),
            collate_fn=lambda made: made,
            worker_init_fn=partial(_become_worker, os.getpid()),
            multiprocessing_context="fork",  # a plug-in's closures and a user's dataset need not pickle
            generator=torch.Generator(),  # or starting would draw from the global one
        )
        with interrupts_ignored():
            self._loader = iter(loader)


@contextmanager
def _loading(task_loader: TaskLoader | None) -> Iterator[None]:
    token = _active.set(task_loader)
    try:
        yield
    finally:
        _active.reset(token)


def _become_worker(parent: int, number: int) -> None:
    follow_parent(parent)
    hide_bars()
    keep_to_one_core()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning, on which only the parent may requeue the job
