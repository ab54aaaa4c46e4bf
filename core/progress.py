"""Progress and warnings. Both go to stderr, which leaves stdout to the tables."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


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
        **options,
    )


def notify(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    notify(f"Warning: {message}")
