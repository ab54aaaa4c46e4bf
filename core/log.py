"""Messages go to the logger "fsbench", and progress bars to stderr. That leaves stdout to the tables."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tqdm import tqdm

from fsbench.core.distributed import is_main_process

logger = logging.getLogger("fsbench")
logger.addFilter(lambda record: is_main_process())

_shows_bars = True


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


@contextmanager
def warning_once() -> Iterator[None]:
    """Drops repeated warnings, which each method and each point of a grid would give."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeated = record.levelno == logging.WARNING and record.getMessage() in said
        said.add(record.getMessage())
        return not is_repeated

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def log_level(level: int) -> Iterator[None]:
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


def quietly(is_quiet: bool) -> AbstractContextManager[None]:
    return log_level(max(logger.getEffectiveLevel(), logging.WARNING) if is_quiet else logger.level)


@contextmanager
def log_to_stderr(level: int = logging.INFO) -> Iterator[None]:
    """For fsbench's own processes. A program that imports fsbench sets up logging itself."""
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_AboveBars()], False
    try:
        with log_level(level), warning_once():
            yield
    finally:
        logger.handlers, logger.propagate = before


def hide_bars() -> None:
    """For one of several processes that share a terminal."""
    global _shows_bars
    _shows_bars = False
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which a killed process would leave behind


def progress(items: Iterable[Any] | None, description: str, unit: str, **options: Any) -> "tqdm[Any]":
    """A bar for work that lasts; in a log file it is redrawn rarely and kept. A level above INFO hides it."""
    in_terminal = sys.stderr.isatty()
    is_quiet = logger.level > logging.INFO or logger.manager.disable >= logging.INFO
    if is_quiet or not (_shows_bars and is_main_process()):
        options["disable"] = True  # otherwise left out, so that TQDM_DISABLE counts
    return tqdm(
        items,
        desc=description,
        unit=f" {unit}",
        delay=1 if in_terminal else 5,
        mininterval=0.2 if in_terminal else 20,
        maxinterval=60,
        leave=not in_terminal,
        dynamic_ncols=True,
        **options,
    )
