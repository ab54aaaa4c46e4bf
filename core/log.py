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
_said: set[str] | None = None


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


def warn_once(message: str) -> None:
    """Within a `planning` block, where each method of a run would say the same."""
    if _said is None or message not in _said:
        logger.warning(message)
    if _said is not None:
        _said.add(message)


@contextmanager
def planning() -> Iterator[None]:
    global _said
    before, _said = _said, set() if _said is None else _said
    try:
        yield
    finally:
        _said = before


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
        with log_level(level):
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
