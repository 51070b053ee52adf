"""The rendezvous of a process group's ranks through torch's store, with no controller."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import msgspec
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from shoal.backoff import ExponentialBackoff
from shoal.collective import Endpoint, Interrupt, Listener, Mesh, connect
from shoal.collective.transport.waiting import format_ranks
from shoal.errors import InvalidArgument, PeerLost, PeerTimeout
from shoal.protocol import environment
from shoal.training.worker_environment import may_share_memory

_LOOPBACK = "127.0.0.1"
_KEYS = "shoal/1"

# Rank 0 hosts the store. Were it to go with a destroyed group, a rank that is quick to make the
# next group would reach the old store, and lose it. torch reuses one that is still there.
_kept_store: Store | None = None


@dataclass(frozen=True)
class GroupConnections:
    """A process group's connections to its peers: one mesh for collectives, one for messages.

    Sends and receives have their own because they are not ordered with collectives.
    """

    collectives: Mesh
    messages: Mesh
    interrupt: Interrupt

    def fail(self, cause: object) -> None:
        """Fail the group, which ends every wait here and on the peers. Safe from any thread."""
        self.interrupt.set(f"this process group has failed: {cause}")
        for sock in [*self.collectives.sockets.values(), *self.messages.sockets.values()]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


@dataclass(frozen=True)
class _RankInfo:
    """What a rank publishes in the store: its endpoint, and a nonce that is new for each group."""

    endpoint: Endpoint
    nonce: str


def join(store: Store, rank: int, size: int, timeout: float) -> GroupConnections:
    """Find the other ranks through `store`, and connect to all of them."""
    global _kept_store
    if timeout <= 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, not {timeout:g}")
    interrupt = Interrupt()
    if size == 1:
        return GroupConnections(Mesh.alone(), Mesh.alone(), interrupt)
    server = _tcp_store_under(store)
    _kept_store = server or _kept_store
    with closing(_listen(server)) as listener, ExitStack() as unless_joined:
        entries = _exchange_rank_info(store, rank, size, listener.endpoint, timeout)
        # Outside a job there is no secret but the nonces, which only the store's users have seen.
        listener.secret = os.environ.get(environment.SECRET, "").encode() + _digest(entries)
        peers = [msgspec.json.decode(entry, type=_RankInfo).endpoint for entry in entries]
        meshes = []
        for number, ends in enumerate([peers, [replace(peer, machine="") for peer in peers]]):
            try:
                mesh = connect(
                    listener, rank, ends, generation=number, interrupt=interrupt, timeout=timeout
                )
            except PeerLost as error:
                if environment.SECRET in os.environ:
                    raise
                raise type(error)(
                    f"{error} Outside a shoal job, {environment.NODE_ADDRESS} sets that address."
                ) from None
            meshes.append(unless_joined.enter_context(closing(mesh)))
        unless_joined.pop_all()
    return GroupConnections(meshes[0], meshes[1], interrupt)


def _exchange_rank_info(
    store: Store, rank: int, size: int, endpoint: Endpoint, timeout: float
) -> list[bytes]:
    """Return every rank's encoded `_RankInfo`, though the store may hold an earlier group's.

    Each rank keeps publishing a digest of the entries that it sees. Its own entry is new, so when
    all the digests equal its own, all the ranks have just written them, and all the entries are
    new.
    """
    entry_keys = [f"{_KEYS}/card/{peer}" for peer in range(size)]
    seen_keys = [f"{_KEYS}/seen/{peer}" for peer in range(size)]
    entries: list[bytes] = []

    def all_agree() -> bool:
        nonlocal entries
        if not store.check(entry_keys):
            return False
        if entries != (latest := store.multi_get(entry_keys)):
            entries = latest
            store.set(seen_keys[rank], _digest(entries).decode())
        return store.check(seen_keys) and set(store.multi_get(seen_keys)) == {_digest(entries)}

    entry = _RankInfo(endpoint, secrets.token_hex(16))
    store.set(entry_keys[rank], msgspec.json.encode(entry).decode())
    if not _wait_until(all_agree, timeout):
        late = [peer for peer, key in enumerate(entry_keys) if not store.check([key])]
        raise PeerTimeout(
            f"rank {rank} waited {timeout:g} s for {format_ranks(late) or 'the other ranks'} to "
            "join the process group. Check that all its ranks make it, or raise `timeout`."
        )
    return entries


def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    backoff = ExponentialBackoff(initial=0.001, maximum=0.1)
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(backoff.next_delay())
    return True


def _digest(entries: list[bytes]) -> bytes:
    return hashlib.sha256(b"\n".join(entries)).hexdigest().encode()


def _listen(server: TCPStore | None) -> Listener:
    # Not `worker_environment()`, which allows one process per worker: one may spawn several ranks.
    address = os.environ.get(environment.NODE_ADDRESS) or _address_towards(server)
    return Listener(address, secrets.token_bytes(), shared_memory=may_share_memory())


def _address_towards(server: TCPStore | None) -> str:
    """Return this machine's address on the route to the store; loopback if all ranks are local."""
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    if server is None or (local_size and local_size == os.environ.get("WORLD_SIZE")):
        return _LOOPBACK
    routes = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _tcp_store_under(store: Store) -> TCPStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None
