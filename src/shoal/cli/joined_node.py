"""The life of a node under `shoal join`: joining, coming back after Ray ends, and leaving."""

import fcntl
import itertools
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.cli.terminal import say
from shoal.client.joining import JoinClient
from shoal.engines.ray.managed.addresses import (
    address_towards,
    is_loopback,
    own_addresses,
    with_port,
)
from shoal.engines.ray.managed.process import NodeSettings, RayNode, this_machine
from shoal.errors import ShoalError, Unavailable
from shoal.protocol import environment
from shoal.protocol.home import Home
from shoal.protocol.joining import Admission, JoinRequest, Versions

# For how long a machine whose Ray has ended waits for a controller to let it in again.
_PATIENCE = 30.0
_AGENT_TIMEOUT = 60.0


class JoinedNode:
    """Keeps this machine in a cluster until SIGINT, SIGTERM or SIGHUP."""

    def __init__(self, client: JoinClient, directory: Path, label: str) -> None:
        self._client, self._label = client, label
        self._machine, self._log = this_machine(directory), directory / "ray.log"
        self._versions = Versions.installed()
        self._signals = 0

    def run(self) -> None:
        admission = self._ask()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_signal)
        while True:
            self._serve(admission)
            if self._signals:
                break
            say(f"Ray has ended on this machine or on its head (see {self._log}). Joining again.")
            if (again := self._ask_patiently()) is None:
                break
            admission = again
        say(f"node {self._machine.node} has left the cluster")

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _ask(self) -> Admission:
        admission = self._client.join(JoinRequest(self._machine, self._versions, own_addresses()))
        try:
            socket.create_connection((admission.host, admission.port), timeout=10).close()
        except OSError as error:
            raise Unavailable(
                f"the controller answers, but Ray's head at "
                f"{with_port(admission.host, admission.port)} does not: {error}. Machines must "
                "reach each other on all TCP ports, at the --host of `shoal up`."
            ) from None
        return admission

    def _ask_patiently(self) -> Admission | None:
        deadline = time.monotonic() + _PATIENCE
        while not self._signals:
            time.sleep(1)
            try:
                return self._ask()
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
        return None

    def _serve(self, admission: Admission) -> None:
        """Run a Ray node until it ends, or until a signal has come and its workers have left."""
        head = admission.host, admission.port
        address = admission.host if is_loopback(admission.host) else address_towards(*head)
        name = self._machine.node
        settings = NodeSettings(name=name, address=address, label=self._label, head=head)
        node = RayNode.start(settings, admission.credentials, self._log)
        try:
            node.await_start(self._log, lambda: self._signals > 0)
            self._announce(node)
            while node.is_running() and not self._signals:
                time.sleep(0.2)
            if node.is_running():
                self._drain(node)
        finally:
            node.stop()

    def _announce(self, node: RayNode) -> None:
        deadline = time.monotonic() + _AGENT_TIMEOUT
        while node.is_running() and not self._signals:
            with suppress(Unavailable):
                if self._client.presence(self._machine).is_up:
                    print(f"joined {self._client.url} as node {self._machine.node}", flush=True)
                    return
            if time.monotonic() > deadline:
                say("this machine is in Ray, but its node is not up yet. See the controller's log.")
                return
            time.sleep(0.3)

    def _drain(self, node: RayNode) -> None:
        """Have the controller evict the node's workers, and wait out their grace."""
        try:
            if self._client.presence(self._machine, leave=True).has_workers:
                say("waiting for this node's workers to stop. A second Ctrl-C kills them.")
            while self._signals < 2 and node.is_running():
                if not self._client.presence(self._machine).has_workers:
                    return
                time.sleep(0.2)
        except ShoalError as error:
            say(f"leaving without notice to any workers: {error}")


@contextmanager
def node_directory(home: Home) -> Iterator[Path]:
    """Lock and yield the first of this machine's directories that no `shoal join` is using.

    So a machine comes back as the node that it was, and several can run on it at once.
    """
    for number in itertools.count():
        # Machines may share a home directory.
        directory = home.root / "joined" / f"{socket.gethostname()}-{number}"
        try:
            for each in (home.root, directory.parent, directory):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (directory / "lock").open("w")
        except OSError as error:
            raise Unavailable(
                f"cannot keep this machine's key in {directory}: {error.strerror}. Set "
                f"{environment.HOME} to a directory that you can write."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield directory
            return
