"""A flag by which one thread cancels another thread's waits for peers."""

import os
import weakref

from shoal.errors import PeerLost


class Interrupt:
    """A cancellation flag. Once set, current and future waits that use it raise `PeerLost`."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._fd = os.eventfd(0, os.EFD_CLOEXEC)
        # Not at exit: a daemon thread may still call `set`, and must not hit a reused descriptor.
        weakref.finalize(self, os.close, self._fd).atexit = False

    def set(self, reason: str) -> None:
        """Set the flag, from any thread. The first `reason` becomes the message of `PeerLost`."""
        if self._reason is None:
            self._reason = reason
            os.eventfd_write(self._fd, 1)

    def is_set(self) -> bool:
        return self._reason is not None

    def check(self) -> None:
        """Raise `PeerLost` if the flag is set."""
        if self._reason is not None:
            raise PeerLost(self._reason)

    def fileno(self) -> int:
        """Return a file descriptor that becomes readable once the flag is set."""
        return self._fd
