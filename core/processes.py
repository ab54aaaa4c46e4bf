"""This process's cores, memory and signals, and work in several threads."""

import ctypes
import os
import platform
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from typing import Any, TypeVar

from fsbench.core.errors import NoMemoryError

_PARENT_CHECK_SECONDS = 0.5
_TASKS_AHEAD = 3  # for each worker
_is_one_of_many = False
_Task = TypeVar("_Task")
_Value = TypeVar("_Value")
_NO_MEMORY = "can't allocate memory|out of memory|size calculation overflowed"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**29
# Larger tensors are still mapped, since reusing their space fragments the heap by gigabytes.
# Older glibc accepts only the second limit.
_LARGEST_REUSED = (2**27, 2**25)


def in_new_process(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """It starts afresh, and inherits neither memory nor the state of any module."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def usable_cores() -> int:
    """Those that the scheduler, such as Slurm, lets this process run on."""
    if _is_one_of_many:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_to_one_core() -> None:
    """For a worker, whose siblings have the other cores."""
    global _is_one_of_many
    _is_one_of_many = True


def pieces(values: Any, length: int) -> list[Any]:
    """Slices of a list, a range or an array."""
    return [values[start : start + length] for start in range(0, len(values), length)]


def in_parallel(work: Callable[[_Task], _Value], tasks: Iterable[_Task], *, in_processes: bool) -> Iterator[_Value]:
    """`map` on every core. Only a few tasks are taken ahead, since they may hold whole files."""
    cores = usable_cores()
    if cores == 1:
        yield from map(work, tasks)
        return
    running: deque[Future[_Value]] = deque()
    with _processes(cores) if in_processes else ThreadPoolExecutor(cores) as pool:
        for task in tasks:
            running.append(pool.submit(work, task))
            if len(running) > _TASKS_AHEAD * cores:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _processes(count: int) -> Executor:
    import loky  # unlike multiprocessing, it does not run the caller's script again

    pool = loky.ProcessPoolExecutor(
        count,
        initializer=follow_parent,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"},
    )
    with interrupts_ignored():
        pool.submit(int)  # starts them
    return pool


@contextmanager
def interrupts_ignored() -> Iterator[None]:
    """A process started inside the block ignores Ctrl-C from its first line on. The parent answers it for all."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def follow_parent(parent: int) -> None:
    """If the parent is killed, this process ends too, and so frees its locks and its GPU."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def lacks_memory(error: BaseException) -> bool:
    """torch has a class for this on a GPU alone."""
    return isinstance(error, MemoryError | NoMemoryError) or bool(re.search(_NO_MEMORY, str(error)))


@contextmanager
def reporting_no_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not lacks_memory(error):
            raise
        asked = re.search(r"(?i)allocate ([\d.]+ \w+)", str(error))
        raise NoMemoryError(
            f"There is not enough memory{f' for {asked[1]} more' if asked else ''}. Lower a size with --set, such as "
            "a batch's or a network's, or lower --image-size."
        ) from error


def reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults cost a third of a training step on a CPU.

    Only fsbench's own processes call this, never a caller's.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        any(libc.mallopt(_M_MMAP_THRESHOLD, size) for size in _LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
