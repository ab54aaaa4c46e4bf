"""Why a job gave no result."""

import traceback
from dataclasses import dataclass
from typing import Self

from fsbench.core.errors import FsbenchError, FullDiskError, first_line
from fsbench.core.log import logger


@dataclass(frozen=True)
class Failure:
    reason: str
    is_crash: bool = True  # and not bad input

    @classmethod
    def report(cls, error: Exception, label: str) -> Self:
        """Says it at once, since the run may go on for hours. A full disk would fail every job, so it stops the run."""
        if isinstance(error, FullDiskError):
            raise error
        is_crash = not isinstance(error, FsbenchError)
        if is_crash and not hasattr(error, "was_shown"):
            logger.error("".join(traceback.format_exception(error)).rstrip())
            vars(error)["was_shown"] = True
        # The frames hold the failed model's tensors, whose memory the next job needs.
        traceback.clear_frames(error.__traceback__)
        failure = cls(f"{type(error).__name__}: {first_line(error)}" if is_crash else str(error), is_crash)
        logger.error(f"Failed: {label}. {failure.reason}")
        return failure


Failures = dict[str, Failure]  # by the name of the result's file
