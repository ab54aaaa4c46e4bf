"""Progress and warnings. Both go to stderr, which leaves stdout to the tables."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from fsbench.core.team import speaks_for_all

_shows_bars = True


def hide_bars() -> None:
    """For one of several processes that share a terminal."""
    global _shows_bars
    _shows_bars = False
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which a killed process would leave behind


def progress(items: Iterable[Any] | None, description: str, unit: str, **options: Any) -> "tqdm[Any]":
    """A bar for work that lasts; in a log file it is redrawn rarely and kept."""
    in_terminal = sys.stderr.isatty()
    return tqdm(
        items,
        desc=description,
        unit=f" {unit}",
        delay=1 if in_terminal else 5,
        mininterval=0.2 if in_terminal else 20,
        maxinterval=60,
        leave=not in_terminal,
        dynamic_ncols=True,
        disable=not (_shows_bars and speaks_for_all()),
        **options,
    )


def notify(message: str) -> None:
    if speaks_for_all():
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    notify(f"Warning: {message}")
