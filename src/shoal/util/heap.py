"""Has glibc's `malloc` keep freed memory that is soon needed again.

It returns the free top of its heap to the system, and each page of that costs a fault when it is
next used. A loop that frees a model's gradients for each batch spends a quarter of its time so.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The largest thresholds that glibc reaches by itself. It stops adjusting them once one is set.
_LARGEST_BLOCK, _USUALLY_KEPT = 32 << 20, 64 << 20
_MOST_KEPT = 2**31 - 1  # `mallopt` takes an int
_LEAST_KEPT = 1 << 20  # for less, the process's settings are not worth changing
_USERS_SETTINGS = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"


@contextmanager
def keeping_freed_memory(nbytes: int) -> Iterator[None]:
    """Keep about `nbytes` of freed memory in the block, unless the user has tuned `malloc`."""
    is_tuned = any(name in os.environ for name in _USERS_SETTINGS)
    if nbytes < _LEAST_KEPT or is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, min(_USUALLY_KEPT + nbytes, _MOST_KEPT))
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _USUALLY_KEPT)
        libc.malloc_trim(0)
