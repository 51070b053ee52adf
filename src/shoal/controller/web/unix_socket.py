"""The API's Unix socket, on which the kernel says which account is calling."""

import asyncio
import errno
import logging
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from starlette.requests import HTTPConnection
from uvicorn.protocols.http.h11_impl import H11Protocol

from shoal.controller.listener import BACKLOG, for_clients
from shoal.errors import InvalidArgument, Unavailable

logger = logging.getLogger(__name__)

_MAX_PATH_BYTES = 107
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid
_PEER = "peer_uid"


class PeerProtocol(H11Protocol):
    """uvicorn's HTTP protocol, which also gives each request the uid of the socket's peer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        peer = transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        # uvicorn copies this into the scope of each request, and hands it on to a WebSocket.
        self.app_state = {_PEER: _CREDENTIALS.unpack(peer)[1]}
        super().connection_made(transport)


def peer_uid(request: HTTPConnection) -> int | None:
    """Return the uid that made a request on the Unix socket, or None for any other request.

    A browser's does not count: if a user forwards a port to the socket, any site could send one.
    """
    uid: int | None = request.scope.get("state", {}).get(_PEER)
    if uid is None or "origin" in request.headers or "sec-fetch-site" in request.headers:
        return None
    return uid


@contextmanager
def listen_at(path: Path) -> Iterator[socket.socket]:
    """Listen at `path` inside the block. Any account that can enter its directory may connect."""
    if (length := len(os.fsencode(path))) > _MAX_PATH_BYTES:
        raise InvalidArgument(
            f"--socket {path} is too long: it has {length} bytes, and Linux takes up to "
            f"{_MAX_PATH_BYTES}. Give a shorter path, such as /run/shoal/api.sock."
        )
    with for_clients(socket.socket(socket.AF_UNIX)) as listener:
        try:
            _remove_if_stale(path)
            listener.bind(str(path))
            listener.listen(BACKLOG)
            path.chmod(0o666)
            bound = path.lstat()
        except OSError as error:
            raise Unavailable(
                f"cannot listen at --socket {path}: {error.strerror}. Give a path in a directory "
                "that exists, and that you can write."
            ) from None
        try:
            _warn_of_directory(path)
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(bound, path.lstat()):
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    """Remove the socket that a killed controller left. Anything else at `path` is an error."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise InvalidArgument(f"--socket {path} exists, and is not a socket. Give another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise Unavailable(
                f"--socket {path} is in use by another program. Stop it, or give another path."
            )
    path.unlink()


def _warn_of_directory(path: Path) -> None:
    for directory in path.resolve().parents:
        if not directory.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            logger.warning(
                "other users cannot reach %s, since they may not enter %s.", path, directory
            )
            return
