"""The listening socket on which a rank accepts its peers, and its address."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from shoal.errors import InvalidArgument


@dataclass(frozen=True)
class Endpoint:
    """A listener's address. Ranks with the same `machine`, unless it is "", can share memory."""

    host: str
    port: int
    machine: str


class Listener:
    """A process's one listening port for its peers, kept when the job's membership changes.

    Connections are accepted only inside `connect`. Until then they wait in the kernel's backlog, so
    a peer that is early gets in the moment this process catches up.
    """

    def __init__(self, host: str, secret: bytes, *, shared_memory: bool = True) -> None:
        if not host:
            raise InvalidArgument("a listener needs the address to bind, such as 127.0.0.1")
        if not secret:
            raise InvalidArgument("a listener needs a secret, or anyone could join the job")
        try:
            self.socket = socket.create_server(
                (host, 0), family=address_family(host), backlog=socket.SOMAXCONN
            )
        except OSError as error:
            raise InvalidArgument(
                f"cannot listen on {host}: {error}. "
                "The node's `address` setting must be one of this machine's addresses."
            ) from error
        self.socket.setblocking(False)
        self.secret = secret
        machine = _machine_id(host) if shared_memory else ""
        self.endpoint = Endpoint(host, self.socket.getsockname()[1], machine)

    def close(self) -> None:
        self.socket.close()


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _machine_id(host: str) -> str:
    """Return an id that two processes share if one can open the other's memory through /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "user")]
    except OSError:
        return ""
    return "/".join(map(str, [boot, *namespaces, os.geteuid(), host]))
