"""One rank's connections to all the other ranks of a generation, with transfers over them."""

import copy
import os
from collections.abc import Mapping, Sequence

import numpy as np

from shoal.collective.transport.base import Array, Combine, Transport
from shoal.collective.transport.interrupt import Interrupt
from shoal.collective.transport.listener import Endpoint
from shoal.collective.transport.shared_memory import SharedMemoryTransport
from shoal.collective.transport.shared_segment import RingBuffers, slot_bytes_for
from shoal.collective.transport.tcp import PeerSocket, TcpTransport
from shoal.collective.transport.topology import (
    TreePosition,
    group_by_host,
    tree_position_across_hosts,
)
from shoal.collective.transport.waiting import Waiter
from shoal.errors import InvalidArgument, PeerLost

# How much is received before it is combined or passed on: small enough to stay in the cache.
PIPELINE_BYTES = 256 << 10
# From here on, filling a chain of hosts takes less time than a tree's repeated sends.
CHAIN_BYTES = 1 << 20
# Larger than a shared slot, because each chunk costs several system calls.
_SOCKET_CHUNK_BYTES = 512 << 10

PeerConnection = tuple[PeerSocket, RingBuffers | None]


def shared_chunk_bytes(peers: Sequence[Endpoint]) -> int:
    """Return the size of a shared-memory slot. All hosts get the same, so they chunk data alike."""
    return slot_bytes_for(max(map(len, group_by_host(peers))))


class _Transports(dict[int, Transport]):
    """The transport to each peer, by rank. A missing key raises an error that says why."""

    def __missing__(self, peer: int) -> Transport:
        if self:
            raise InvalidArgument(f"{peer!r} is not one of this rank's peers, {sorted(self)}")
        raise PeerLost(f"there is no connection to rank {peer}: the mesh is closed")


class Mesh:
    """One rank's connections to all the others, with ordered, blocking transfers over them.

    `connect` makes one, for use by one thread at a time. Nothing is checked: both sides pass the
    same sizes in the same order, and arrays are flat and contiguous. A send may wait until the peer
    receives. After an error, only `close` may be called. A mesh that is never closed keeps its
    connections until the process ends.
    """

    def __init__(
        self,
        rank: int,
        peers: Sequence[Endpoint],
        connections: Mapping[int, PeerConnection],
        interrupt: Interrupt,
        timeout: float | None,
    ) -> None:
        self.rank = rank
        self.size = len(peers)
        self.on_one_host = len({peer.host for peer in peers}) == 1
        self.hosts = group_by_host(peers)
        sharing = len(self.hosts) < self.size
        self.chunk_bytes = shared_chunk_bytes(peers) if sharing else _SOCKET_CHUNK_BYTES
        self.transports = self._all_transports = _Transports()
        self._sockets = {peer: sock for peer, (sock, _) in connections.items()}
        self._tree_positions: dict[tuple[int, bool], TreePosition] = {}
        self._owner = os.getpid()

        neighbours = sum(peer.host == peers[rank].host for peer in peers)
        oversubscribed = neighbours > len(os.sched_getaffinity(0))
        self._waiter = Waiter(rank, self._sockets, interrupt, timeout, oversubscribed)
        scratch = np.empty(PIPELINE_BYTES, np.uint8)
        for peer, (sock, rings) in connections.items():
            self.transports[peer] = (
                SharedMemoryTransport(peer, rings, self._waiter)
                if rings
                else TcpTransport(peer, sock, scratch, self._waiter)
            )

    @classmethod
    def alone(cls) -> "Mesh":
        """Return a mesh of one rank, which opens no port."""
        return cls(0, [Endpoint("", 0, "")], {}, Interrupt(), None)

    def subset(self, ranks: Sequence[int]) -> "Mesh":
        """Return a view of this mesh among `ranks`, which include this one, numbered from 0."""
        if len(ranks) == self.size:
            return self
        view, new = copy.copy(self), {old: new for new, old in enumerate(ranks)}
        view.rank, view.size, view._tree_positions = new[self.rank], len(ranks), {}
        view.hosts = [kept for host in self.hosts if (kept := [new[r] for r in host if r in new])]
        view.transports = _Transports({new[r]: t for r, t in self.transports.items() if r in new})
        view._sockets = {new[r]: sock for r, sock in self._sockets.items() if r in new}
        return view

    @property
    def sockets(self) -> Mapping[int, PeerSocket]:
        """The socket to each peer, for a caller that uses it directly instead of the transports."""
        return self._sockets

    def set_timeout(self, timeout: float | None) -> None:
        self._waiter.timeout = timeout

    def shares_memory_with(self, peer: int) -> bool:
        return isinstance(self.transports[peer], SharedMemoryTransport)

    def send(self, peer: int, a: Array) -> None:
        transport = self.transports[peer]
        transport.post(a)
        transport.flush()

    def recv_into(self, peer: int, a: Array) -> None:
        self.transports[peer].recv_into(a)

    def recv_combine(self, peer: int, left: Array, out: Array, ufunc: Combine) -> None:
        """Set `out`, which may be `left`, to ufunc(left, what the peer sends)."""
        self.transports[peer].recv_combine(left, out, ufunc)

    def send_message(self, peer: int, data: bytes) -> None:
        transport = self.transports[peer]
        transport.post_message(data)
        transport.flush()

    def recv_message(self, peer: int) -> bytes:
        return self.transports[peer].recv_message()

    def broadcast(self, a: Array, root: int) -> None:
        self.relay(a, self.place(root, a.nbytes))

    def broadcast_message(self, data: bytes | None, root: int) -> bytes:
        """Return the root's `data` on every rank."""
        place = self.place(root)
        if place.parent is not None:
            data = self.recv_message(place.parent)
        elif data is None:
            raise InvalidArgument(f"rank {root} is the root, so it must pass the message")
        for child in place.children:
            self.send_message(child, data)
        return data

    def place(self, root: int, nbytes: int = 0) -> TreePosition:
        """Return this rank's parent and children in a tree for `nbytes` from or to `root`.

        The tree's shape is chosen to suit that size.
        """
        key = root, nbytes >= CHAIN_BYTES
        if key not in self._tree_positions:
            self._tree_positions[key] = tree_position_across_hosts(
                self.hosts, self.rank, root, chain=key[1]
            )
        return self._tree_positions[key]

    def relay(self, a: Array, place: TreePosition) -> None:
        """Receive `a` from the parent in a tree, and pass each piece on to the children."""
        step = PIPELINE_BYTES // a.itemsize
        for start in range(0, len(a), step):
            piece = a[start : start + step]
            if place.parent is not None:
                self.transports[place.parent].recv_into(piece)
            for child in place.children:
                self.transports[child].post(piece)
        self.flush()

    def send_more(self) -> bool:
        """Send what the sockets take of the queued data, and return whether any is left."""
        self._waiter.send_more()
        return bool(self._waiter.unsent)

    def flush(self) -> None:
        """Wait until all the data queued for any peer has been sent."""
        while self._waiter.unsent:
            self._all_transports[next(iter(self._waiter.unsent))].flush()

    def close(self) -> None:
        """Close every connection. Peers still get what was sent, and then `PeerLost`."""
        self.transports.clear()
        self._waiter.unsent.clear()
        for sock in self._sockets.values():
            if os.getpid() == self._owner:
                sock.hang_up()
            else:  # a forked child must leave its parent connected
                sock.close()
