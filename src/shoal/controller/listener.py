"""The controller's listening sockets, which turn callers away when open files run short."""

import errno
import logging
import math
import resource
import socket
import time
from typing import Any

logger = logging.getLogger(__name__)

BACKLOG = 1024
_WARNING_INTERVAL = 3600.0


class Listener(socket.socket):
    """A listening socket that closes new connections while the process is near its `ulimit -n`.

    That leaves the controller descriptors for its own files. It also keeps the error from asyncio,
    which would log a traceback for each of thousands of attempts a second.
    """

    callers = "clients"
    spare_files = 48
    _warned_at = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            connection, address = super().accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        else:
            # A new descriptor is the lowest that is free, so all below it are in use.
            if connection.fileno() < limit - min(self.spare_files, limit // 4):
                return connection, address
            connection.close()
        if time.monotonic() > self._warned_at + _WARNING_INTERVAL:
            self._warned_at = time.monotonic()
            logger.error(
                "the controller has nearly all of the %d open files that it may, and turns %s "
                "away. Raise the hard limit (`ulimit -Hn`, or systemd's LimitNOFILE), and start "
                "it again.",
                limit,
                self.callers,
            )
        raise ConnectionAbortedError


def for_clients(plain: socket.socket) -> Listener:
    """Turn a socket into a `Listener` for the API's clients."""
    return Listener(fileno=plain.detach())


def listen(host: str, port: int, *, for_nodes: bool = False) -> Listener:
    """Open a listening socket for the API's clients, or with `for_nodes` for agents and workers.

    Clients are turned away first, so that they cannot crowd out running jobs.
    """
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    bound = socket.create_server((host, port), family=family, backlog=BACKLOG)
    listener = for_clients(bound)
    if for_nodes:
        listener.callers, listener.spare_files = "agents and workers", 16
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
