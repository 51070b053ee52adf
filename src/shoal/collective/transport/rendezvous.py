"""Joining the ranks of one generation into a mesh. Each rank dials those below it."""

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

_MOST_STRANGERS = 64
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
    connections = _Rendezvous(listener, rank, peers, generation).hold(interrupt, timeout)
    return Mesh(rank, peers, connections, interrupt, timeout)


class _Rendezvous:
    def __init__(
        self, listener: Listener, rank: int, peers: Sequence[Endpoint], generation: int
    ) -> None:
        self._listener = listener
        self._rank = rank
        self._peers = peers
        home = next(host for host in group_by_host(peers) if rank in host)
        self._handshake = Handshake(
            listener.secret, generation, rank, home, shared_chunk_bytes(peers)
        )
        self._awaited = set(range(len(peers))) - {rank}
        self._connections: dict[int, PeerConnection] = {}
        self._tasks = Tasks()
        self._unproven: dict[PeerSocket, Steps[None]] = {}

    def hold(self, interrupt: Interrupt, timeout: float | None) -> dict[int, PeerConnection]:
        deadline = monotonic() + (math.inf if timeout is None else timeout)
        try:
            interrupt.check()
            self._tasks.start(self._accept())
            for peer in sorted(self._awaited):
                self._tasks.start(self._reach(peer))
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
            # Strangers must not use up the descriptors. A real peer that is dropped dials again.
            if len(self._unproven) >= _MOST_STRANGERS + len(self._peers):
                self._tasks.cancel(next(iter(self._unproven.values())))
            sock = PeerSocket(fileno=accepted.detach())
            self._unproven[sock] = self._admit(sock)
            self._tasks.start(self._unproven[sock])

    def _admit(self, sock: PeerSocket) -> Steps[None]:
        with ExitStack() as unless_kept, suppress(OSError, WrongSecret):
            unless_kept.enter_context(sock)
            try:
                _configure(sock)
                peer, rings = yield from self._handshake.as_acceptor(sock, self._awaited)
            finally:
                del self._unproven[sock]
            self._keep(peer, sock, rings)
            unless_kept.pop_all()

    def _reach(self, peer: int) -> Steps[None]:
        """Dial until connected. A peer hangs up on us while it is in another generation."""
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
                # It is for the peer to dial. This silent connection only shows if it dies first.
                yield from read(sock, 1)
                raise ConnectionResetError
            self._keep(peer, sock, (yield from self._handshake.as_dialer(sock, peer)))
            unless_kept.pop_all()

    def _keep(self, peer: int, sock: PeerSocket, rings: RingBuffers | None) -> None:
        if self._peers[peer].host == self._peers[self._rank].host:
            # Within a host there is no network to spare, and BBR's pacing only holds data back.
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._awaited.remove(peer)
        self._connections[peer] = sock, rings

    def _describe(self, peer: int) -> str:
        return f"rank {peer} at {self._peers[peer].host}:{self._peers[peer].port}"


def _configure(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
