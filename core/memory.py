"""Running out of memory, and tuning the C allocator for large, short-lived tensors."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fsbench.core.errors import NoMemoryError

_NO_MEMORY = "can't allocate memory|out of memory|size calculation overflowed"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**29
# Larger tensors are still mapped, since reusing their space fragments the heap by gigabytes.
# Older glibc accepts only the second limit.
_LARGEST_REUSED = (2**27, 2**25)


@contextmanager
def reporting_no_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has a class for this on a GPU alone.
        if not (isinstance(error, MemoryError) or re.search(_NO_MEMORY, str(error))):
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
