"""The Ray head of `shoal up --ray new`, which outlives its controller as local agents do."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from shoal.engines.ray.managed.addresses import with_port
from shoal.engines.ray.managed.process import (
    NodeDirectory,
    NodeSettings,
    RayNode,
    stored_secret,
    this_machine,
)
from shoal.errors import Unavailable
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private
from shoal.protocol.home import Home
from shoal.protocol.joining import Admission, RayCredentials, Versions

logger = logging.getLogger(__name__)

_COUNT_WORKERS = """
import sys, ray
ray.init(sys.argv[1], _node_ip_address=sys.argv[2], log_to_driver=False)
print(sum(group["state"] == "CREATED" for group in ray.util.placement_group_table().values()))
"""


class _Setup(Struct, frozen=True):
    """What cannot change while a head runs."""

    address: str
    has_tls: bool
    versions: Versions


class _Record(Struct, frozen=True):
    """The file by which the next controller finds the head."""

    format: int
    pid: int
    directory: str
    setup: _Setup
    authority: str


class Head:
    """A running Ray head, with the secrets that admit machines to it."""

    def __init__(self, home: Home, node: RayNode, record: _Record, *, is_new: bool) -> None:
        self.pid, self.is_new = node.pid, is_new
        self._node, self._authority = node, record.authority
        self.directory = self.record_file(home).parent
        self.host, self.versions = record.setup.address, record.setup.versions
        self.name = this_machine(self.directory).node
        self.port = node.await_start(self.directory / "head.log")
        self._token = (node.directory.private / "token").read_text()

    @staticmethod
    def record_file(home: Home) -> Path:
        return home.root / "ray" / "head.json"

    @classmethod
    def is_recorded(cls, home: Home, pid: int) -> bool:
        """Return whether a controller in `home` would find the head whose daemon has this id."""
        found = _find(cls.record_file(home))
        return found is not None and found[0].pid == pid

    @classmethod
    def find_or_start(cls, home: Home, address: str, *, has_tls: bool) -> Self:
        """Return the head that an earlier controller left, or else a new one at an IP address."""
        setup, file = _Setup(address, has_tls, Versions.installed()), cls.record_file(home)
        file.parent.mkdir(mode=0o700, exist_ok=True)
        if found := _find(file):
            node, record = found
            if record.setup == setup and node.directory.settings.exists():
                return cls(home, node, record, is_new=False)
            if has_workers(node.directory):
                raise Unavailable(
                    f"jobs still run on the Ray head at {record.setup.address}, which was started "
                    "with another --host, TLS setting or version. Start shoal as before until "
                    f"they end, or end them and the head with `kill {node.pid}`."
                )
            logger.info("replacing the Ray head, since its address or a version has changed")
            node.stop()
        authority = ""
        if has_tls:
            from shoal.engines.ray.managed.certificates import new_authority

            authority = new_authority()
        name = this_machine(file.parent).node
        settings = NodeSettings(name=name, address=address, home=str(home.root))
        credentials = _credentials(authority, stored_secret(file.parent / "token"), [address])
        node = RayNode.start(settings, credentials, file.parent / "head.log")
        try:
            record = _Record(1, node.pid, str(node.directory.root), setup, authority)
            write_private(file, encode(record))
            return cls(home, node, record, is_new=True)
        except BaseException:
            node.stop()
            raise

    @property
    def address(self) -> str:
        return with_port(self.host, self.port)

    def configure_driver(self) -> None:
        """Set this process's variables for the head. Ray reads them when it is imported."""
        environment = self._node.directory.environment()
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)

    def admit(self, addresses: list[str]) -> Admission:
        """Return what the machine with these IP addresses needs to become a node."""
        return Admission(
            self.host, self.port, _credentials(self._authority, self._token, addresses)
        )

    def stop(self) -> None:
        self._node.stop()


def has_workers(directory: NodeDirectory) -> bool | None:
    """Return whether any node of a head holds resources for a worker, or None if it does not say.

    Another process asks, since Ray ends a driver whose head goes away.
    """
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        host = decode(directory.settings.read_bytes(), NodeSettings).address
        address = with_port(host, int(directory.port.read_text()))
        answer = subprocess.run(
            [sys.executable, "-c", _COUNT_WORKERS, address, host],
            env=directory.environment(),
            cwd="/",
            capture_output=True,
            timeout=60,
        )
        return int(answer.stdout) > 0
    return None


def _find(file: Path) -> tuple[RayNode, _Record] | None:
    with suppress(FileNotFoundError, ValueError):
        record = decode(file.read_bytes(), _Record)
        if node := RayNode.find(record.directory, record.pid):
            return node, record
    return None


def _credentials(authority: str, token: str, addresses: list[str]) -> RayCredentials:
    if not authority:
        return RayCredentials(token)
    from shoal.engines.ray.managed.certificates import issue

    return issue(authority, token, addresses)
