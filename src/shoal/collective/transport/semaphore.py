"""POSIX semaphores that live in shared memory.

Posting and taking one are memory fences, so what was written before a post is visible after the
take, on ARM as on x86. Neither enters the kernel unless somebody is asleep.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from functools import partial

# Large enough for any libc's sem_t, and far enough apart that two never share a cache line.
SEMAPHORE_BYTES = 128

_libc = ctypes.CDLL(None, use_errno=True)
_libc_holding_gil = ctypes.PyDLL(None)  # for calls that never block: it is cheaper to keep the GIL


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Semaphore:
    """A POSIX semaphore at `offset` in shared memory, which stays mapped while this object lives.

    `post()` adds one. `missed()` tries to take one without waiting, and is false if it did. Both
    are bare C calls, because a Python method around them would cost as much as they do.
    """

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory, offset))
        self.post: Callable[[], int] = partial(_libc_holding_gil.sem_post, self._pointer)
        self.missed: Callable[[], int] = partial(_libc_holding_gil.sem_trywait, self._pointer)

    def initialize(self, value: int) -> None:
        if _libc.sem_init(self._pointer, 1, value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def take(self, seconds: float) -> bool:
        """Decrement the semaphore, and return whether that succeeded within `seconds`.

        A signal ends the wait early.
        """
        # sem_timedwait, the only choice on musl, oversleeps if the wall clock is set back.
        steady = hasattr(_libc, "sem_clockwait")
        now = time.monotonic_ns() if steady else time.time_ns()
        deadline = ctypes.byref(_Timespec(*divmod(now + int(seconds * 1e9), 10**9)))
        if steady:
            return not _libc.sem_clockwait(self._pointer, time.CLOCK_MONOTONIC, deadline)
        return not _libc.sem_timedwait(self._pointer, deadline)
