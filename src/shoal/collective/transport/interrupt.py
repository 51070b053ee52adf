"""A way for one thread to end another's waits."""

import os
import weakref

from shoal.errors import PeerLost


class Interrupt:
    """Once set, makes every current and future wait that was given it raise `PeerLost`."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._fd = os.eventfd(0, os.EFD_CLOEXEC)
        # Not at exit: a daemon thread may still call `set`, and must not hit a reused descriptor.
        weakref.finalize(self, os.close, self._fd).atexit = False

    def set(self, reason: str) -> None:
        """End the waits. Safe from any thread; the first reason is the one that is reported."""
        if self._reason is None:
            self._reason = reason
            os.eventfd_write(self._fd, 1)

    def is_set(self) -> bool:
        return self._reason is not None

    def check(self) -> None:
        """Raise `PeerLost` if set."""
        if self._reason is not None:
            raise PeerLost(self._reason)

    def fileno(self) -> int:
        """A descriptor that is readable once set."""
        return self._fd
