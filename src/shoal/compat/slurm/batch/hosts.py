"""The host names under which Slurm's commands show nodes.

Scripts connect to the hosts in SLURM_JOB_NODELIST, and a node's name need not resolve. One that
does is kept. Any other node goes by its address, and each node of a one-machine cluster by a
loopback address of its own.
"""

import re
import socket
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

_HOSTS_FILE = Path("/etc/hosts")


class Node(Protocol):
    """A node with its address, such as a `NodeStatus` or a `HeldNode`."""

    @property
    def name(self) -> str: ...

    @property
    def address(self) -> str: ...


def host_of(node: Node) -> str:
    """Return a host name for a node that resolves, and leads to its machine."""
    if node.address.startswith("127.") or node.address in ("localhost", "::1"):
        return node.name if node.name in _local_names() else _loopback_alias(node.name)
    return node.name if node.address in _addresses(node.name) else node.address


def hosts_by_node(nodes: Iterable[Node]) -> dict[str, str]:
    return {node.name: host_of(node) for node in nodes}


def node_of(host: str, nodes: Iterable[Node]) -> str | None:
    """Return the name of the node that `host` stands for: its host name, or its own name.

    What `hostname` prints on a one-machine cluster stands for the first of `nodes`.
    """
    known = list(nodes)
    found = [node for node in known if node.name == host]
    found = found or [node for node in known if host in (host_of(node), node.address)]
    if not found and host in ("localhost", socket.gethostname()):
        found = [node for node in known if node.address.startswith("127.")]
    return found[0].name if found else None


def _loopback_alias(name: str) -> str:
    """Return an address in 127/8 that ends in the name's number, so that host lists still fold."""
    numbered = re.fullmatch(r"(.*?)([1-9]\d?|1\d\d)", name)
    stem, number = (f"{numbered[1]}#", numbered[2]) if numbered else (name, "1")
    second, third = divmod(zlib.crc32(stem.encode()) % (254 * 256), 256)
    return f"127.{second + 1}.{third}.{number}"


@cache
def _local_names() -> frozenset[str]:
    """Return the names that the hosts file gives this machine. A name server could be slow."""
    names = {"localhost"}
    with suppress(OSError):
        for line in _HOSTS_FILE.read_text(errors="replace").splitlines():
            words = line.partition("#")[0].split()
            if words and (words[0].startswith("127.") or socket.gethostname() in words):
                names.update(words[1:])
    return frozenset(names)


@cache
def _addresses(name: str) -> frozenset[str]:
    try:
        return frozenset(str(found[4][0]) for found in socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return frozenset()
