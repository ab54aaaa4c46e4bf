"""The errors that users are meant to read."""


class FsbenchError(Exception):
    """A failure whose message names the cause and the remedy; the command line shows no traceback."""


class InputError(FsbenchError, ValueError):
    """An option, file or plug-in cannot be used as given."""


class UnreadableImageError(InputError):
    """An image file whose content cannot be used, which `--skip-unreadable` may leave out."""


class MethodFaultError(InputError):
    """The checker found that a method's score would be wrong."""


class StaleResultError(InputError):
    """A method no longer gives the scores of a result that was about to be served."""


class NoMemoryError(InputError):
    """The chosen sizes do not fit in the memory."""


class FullDiskError(FsbenchError):
    """A write found no room."""


class TrainingDivergedError(FsbenchError):
    """Training reached a loss or weights that are not finite."""


class FailedJobsError(FsbenchError):
    """Some of a run's results could not be computed. The others are stored."""

    def __init__(self, message: str, has_crash: bool = False) -> None:
        super().__init__(message)
        self.has_crash = has_crash  # whether a job raised an unexpected exception, and not only bad input


def no_effect(option: str, where: str) -> InputError:
    return InputError(f"{option} has no effect {where}. Leave it out.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
