"""Rendezvous: connecting the ranks of one generation to each other. Each dials the lower ranks."""

import errno
import math
import os
import select
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from time import monotonic

from shoal.backoff import ExponentialBackoff
from shoal.collective.transport.handshake import Handshake, Steps, WrongSecret, read
from shoal.collective.transport.interrupt import Interrupt
from shoal.collective.transport.listener import Endpoint, Listener, address_family
from shoal.collective.transport.mesh import Mesh, PeerConnection, shared_chunk_bytes
from shoal.collective.transport.shared_segment import RingBuffers
from shoal.collective.transport.tasks import Tasks
from shoal.collective.transport.tcp import PeerSocket
from shoal.collective.transport.topology import group_by_host
from shoal.errors import InvalidArgument, PeerLost, PeerTimeout

_MAX_UNAUTHENTICATED = 64
_WATCH_AFTER_SECONDS = 0.05


def connect(
    listener: Listener,
    rank: int,
    peers: Sequence[Endpoint],
    *,
    generation: int,
    interrupt: Interrupt,
    timeout: float | None,
) -> Mesh:
    """Connect to every other rank. All pass the same `peers`, by rank, and the same `generation`.

    `timeout` limits this call, and then each wait of the mesh. With None, only `interrupt` or a
    peer's death ends a wait.
    """
    if not 0 <= rank < len(peers):
        raise InvalidArgument(f"rank must be from 0 to {len(peers) - 1}, not {rank}")
    if timeout is not None and not timeout > 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, or None, not {timeout}")
    connections = _Rendezvous(listener, rank, peers, generation).run(interrupt, timeout)
    return Mesh(rank, peers, connections, interrupt, timeout)


class _Rendezvous:
    """One rank's attempt to connect to all its peers, dialing and accepting at the same time."""

    def __init__(
        self, listener: Listener, rank: int, peers: Sequence[Endpoint], generation: int
    ) -> None:
        self._listener = listener
        self._rank = rank
        self._peers = peers
        local_ranks = next(host for host in group_by_host(peers) if rank in host)
        self._handshake = Handshake(
            listener.secret, generation, rank, local_ranks, shared_chunk_bytes(peers)
        )
        self._awaited = set(range(len(peers))) - {rank}
        self._connections: dict[int, PeerConnection] = {}
        self._tasks = Tasks()
        self._unauthenticated: dict[PeerSocket, Steps[None]] = {}

    def run(self, interrupt: Interrupt, timeout: float | None) -> dict[int, PeerConnection]:
        deadline = monotonic() + (math.inf if timeout is None else timeout)
        try:
            interrupt.check()
            self._tasks.start(self._accept())
            for peer in sorted(self._awaited):
                self._tasks.start(self._dial_until_connected(peer))
            while self._awaited:
                if monotonic() >= deadline:
                    late = ", ".join(map(self._describe, sorted(self._awaited)))
                    raise PeerTimeout(
                        f"rank {self._rank} waited {timeout:g} s to connect to {late}. Raise "
                        "`timeout` if they are slow to start, or check each node's `address`."
                    )
                self._tasks.advance(interrupt, deadline)
        except BaseException:
            for sock, _ in self._connections.values():
                sock.hang_up()
            raise
        finally:
            self._tasks.cancel_all()
        return self._connections

    def _accept(self) -> Steps[None]:
        while True:
            yield self._listener.socket, select.POLLIN
            try:
                accepted, _ = self._listener.socket.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:
                raise PeerLost(f"rank {self._rank} cannot accept its peers: {error}") from error
            # Unknown callers must not use up the descriptors. A dropped real peer dials again.
            if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED + len(self._peers):
                self._tasks.cancel(next(iter(self._unauthenticated.values())))
            sock = PeerSocket(fileno=accepted.detach())
            self._unauthenticated[sock] = self._authenticate(sock)
            self._tasks.start(self._unauthenticated[sock])

    def _authenticate(self, sock: PeerSocket) -> Steps[None]:
        with ExitStack() as unless_kept, suppress(OSError, WrongSecret):
            unless_kept.enter_context(sock)
            try:
                _configure(sock)
                peer, rings = yield from self._handshake.as_acceptor(sock, self._awaited)
            finally:
                del self._unauthenticated[sock]
            self._add_connection(peer, sock, rings)
            unless_kept.pop_all()

    def _dial_until_connected(self, peer: int) -> Steps[None]:
        """Dial `peer` until connected. A peer rejects us while it is in another generation."""
        if peer > self._rank:
            yield _WATCH_AFTER_SECONDS
        backoff = ExponentialBackoff(initial=0.001, maximum=0.01)
        while peer in self._awaited:
            try:
                yield from self._dial(peer)
            except (ConnectionResetError, BrokenPipeError):
                yield backoff.next_delay()
            except WrongSecret:
                raise PeerLost(
                    f"{self._describe(peer)} does not share this job's secret. "
                    "It may have died, and another job may have its port."
                ) from None
            except OSError as error:
                if peer in self._awaited:
                    raise PeerLost(
                        f"rank {self._rank} cannot reach {self._describe(peer)}: {error}. If it "
                        "is still running, set its node's `address` to one that this node reaches."
                    ) from error

    def _dial(self, peer: int) -> Steps[None]:
        endpoint = self._peers[peer]
        with ExitStack() as unless_kept:
            sock = unless_kept.enter_context(PeerSocket(address_family(endpoint.host)))
            _configure(sock)
            code = sock.connect_ex((endpoint.host, endpoint.port))
            if code == errno.EINPROGRESS:
                yield sock, select.POLLOUT
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            if peer > self._rank:
                # The higher rank dials us. This idle connection only detects that it died first.
                yield from read(sock, 1)
                raise ConnectionResetError
            self._add_connection(peer, sock, (yield from self._handshake.as_dialer(sock, peer)))
            unless_kept.pop_all()

    def _add_connection(self, peer: int, sock: PeerSocket, rings: RingBuffers | None) -> None:
        if self._peers[peer].host == self._peers[self._rank].host:
            # Within a host there is no network to congest, and BBR's pacing only delays data.
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._awaited.remove(peer)
        self._connections[peer] = sock, rings

    def _describe(self, peer: int) -> str:
        return f"rank {peer} at {self._peers[peer].host}:{self._peers[peer].port}"


def _configure(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
