"""Ports for a gang's rank 0 to listen on, as torchrun's MASTER_PORT."""

import errno
import functools
import itertools
import random
import socket
from collections.abc import Iterator

# Below the range from which Linux serves outgoing connections and port 0, so that nobody is
# handed the port by chance before rank 0 binds it; and clear of torchrun's 29400 and 29500.
_PORTS = range(20_000, 29_000)


@functools.cache
def _candidates() -> Iterator[int]:
    """Return an endless cycle of the ports in random order.

    No port repeats before all others have come up, so a new attempt never gets the last one's.
    """
    return itertools.cycle(random.sample(_PORTS, len(_PORTS)))


class ReservedPort:
    """A free TCP port that no other agent on this machine picks until this object is closed."""

    def __init__(self) -> None:
        for port in itertools.islice(_candidates(), 100):
            # A name in the abstract namespace is a lock that dies with its process.
            self._lock = socket.socket(socket.AF_UNIX)
            try:
                self._lock.bind(f"\0shoal-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("", port))
            except OSError:
                self._lock.close()
            else:
                self.port = port
                return
        raise OSError(errno.EADDRINUSE, f"no port is free from {_PORTS[0]} to {_PORTS[-1]}")

    def close(self) -> None:
        self._lock.close()
