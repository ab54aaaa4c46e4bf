"""Tuning the C allocator for large, short-lived tensors. Only fsbench's own processes do, never a caller's."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**29
# Larger tensors are still mapped, since reusing their space fragments the heap by gigabytes.
# Older glibc accepts only the second limit.
_LARGEST_REUSED = (2**27, 2**25)


def reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults cost a third of a training step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        any(libc.mallopt(_M_MMAP_THRESHOLD, size) for size in _LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
