"""Connecting ranks into a mesh. Most ranks here are threads, which shows they share no state."""

import errno
import gc
import os
import resource
import select
import socket
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support.ranks import PATIENCE, SECRET, Gang, in_thread, join

from shoal.collective import Communicator, Interrupt, Listener, connect
from shoal.errors import InvalidArgument, PeerLost, PeerTimeout


@pytest.fixture
def listen():
    with ExitStack() as stack:
        yield lambda host="127.0.0.1", secret=SECRET: stack.enter_context(
            closing(Listener(host, secret))
        )


def begin(listeners, rank, generation=0, interrupt=None, timeout=PATIENCE):
    peers = [listener.endpoint for listener in listeners]
    options = {"generation": generation, "interrupt": interrupt or Interrupt(), "timeout": timeout}
    return in_thread(connect, listeners[rank], rank, peers, **options)


def assert_working(attempts):
    meshes = [attempt.result(PATIENCE) for attempt in attempts]
    ramp = np.arange(200_000)
    sums = [in_thread(Communicator(mesh).allreduce, ramp + mesh.rank) for mesh in meshes]
    for total in sums:
        assert np.array_equal(total.result(PATIENCE), ramp * len(sums) + sum(range(len(sums))))
    for mesh in meshes:
        mesh.close()


def await_caller(listener):
    assert select.select([listener.socket], [], [], PATIENCE)[0]


def test_a_listener_binds_only_its_address_and_never_asks_for_the_hostname(listen, monkeypatch):
    for name in ("gethostname", "gethostbyname", "getfqdn", "getaddrinfo"):
        monkeypatch.delattr(socket, name)
    listeners = [listen("127.0.0.2"), listen("127.0.0.3")]
    assert [each.socket.getsockname()[0] for each in listeners] == ["127.0.0.2", "127.0.0.3"]
    assert_working([begin(listeners, rank) for rank in range(2)])


def test_a_refused_connection_names_the_address_and_the_setting(listen):
    listeners = [listen("127.0.0.2"), listen()]
    listeners[0].close()
    with pytest.raises(PeerLost, match=f"rank 0 at 127.0.0.2:{listeners[0].endpoint.port}.*`addr"):
        begin(listeners, 1, timeout=None).result(PATIENCE)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_peer_that_dies_before_it_connects_is_noticed(listen, absent):
    listeners = [listen(), listen()]
    attempt = begin(listeners, 1 - absent, timeout=None)
    await_caller(listeners[absent])
    listeners[absent].close()
    with pytest.raises(PeerLost, match=f"cannot reach rank {absent}"):
        attempt.result(PATIENCE)


@pytest.mark.parametrize("absent", [0, 1])
def test_waiting_for_an_absent_peer_ends_by_timeout_or_interrupt(listen, absent):
    listeners, interrupt = [listen(), listen()], Interrupt()
    attempt = begin(listeners, 1 - absent, interrupt=interrupt, timeout=None)
    await_caller(listeners[absent])
    interrupt.set("a new generation")
    with pytest.raises(PeerLost, match=r"^a new generation$"):
        attempt.result(PATIENCE)
    with pytest.raises(PeerTimeout, match=f"to connect to rank {absent}"):
        begin(listeners, 1 - absent, timeout=0.02).result(PATIENCE)


@pytest.mark.parametrize("behind", [0, 1])
def test_a_peer_that_is_a_generation_ahead_gets_in_once_we_catch_up(listen, behind):
    listeners = [listen(), listen()]
    early = begin(listeners, 1 - behind, generation=2)
    await_caller(listeners[behind])
    with pytest.raises(PeerTimeout):
        begin(listeners, behind, generation=1, timeout=0.1).result(PATIENCE)
    assert_working([early, begin(listeners, behind, generation=2)])


def test_a_stale_rank_cannot_take_its_replacements_place(listen):
    first, old, new = listen(), listen(), listen()
    interrupt = Interrupt()
    stale = begin([first, old], 1, generation=1, interrupt=interrupt)
    await_caller(first)
    assert_working([begin([first, new], rank, generation=2) for rank in range(2)])
    interrupt.set("still waiting")
    with pytest.raises(PeerLost, match="still waiting"):
        stale.result(PATIENCE)


def test_another_jobs_rank_is_turned_away(listen):
    listeners = [listen(), listen()]
    first = begin(listeners, 0)
    with pytest.raises(PeerLost, match="secret"):
        begin([listeners[0], listen(secret=b"another job")], 1).result(PATIENCE)
    assert_working([first, begin(listeners, 1)])


def test_strangers_are_dropped_and_hold_nobody_up(listen):
    listeners = [listen(), listen()]
    with ExitStack() as stack:
        address = listeners[0].socket.getsockname()
        strangers = [
            stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(100)
        ]
        strangers[-1].sendall(b"GET / HTTP/1.1\r\n\r\n".ljust(40))
        strangers[-2].sendall(b"sho")
        assert_working([begin(listeners, rank) for rank in range(2)])
        assert all(stranger.recv(1) == b"" for stranger in strangers)


def test_generations_leak_no_descriptors(listen):
    listeners = [listen() for _ in range(3)]

    def open_after(generation):
        assert_working([begin(listeners, rank, generation) for rank in range(3)])
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    # A thread that has just finished may hold its mesh's interrupt a moment longer.
    first, *_, last = map(open_after, range(12))
    assert last <= first + len(listeners)


def join_with_tiny_file_limit(here):
    if here.rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    join(here)
    ramp = np.arange(1_000_000)
    assert np.array_equal(here.world.allreduce(ramp + here.rank), 3 * ramp + 3)
    return [peer for peer in here.mesh.transports if here.mesh.shares_memory_with(peer)]


def test_a_pair_without_space_for_shared_memory_uses_tcp():
    with Gang("shm3") as gang:
        assert gang.run(join_with_tiny_file_limit) == [[1], [0], []]


def test_a_pair_that_may_not_share_memory_uses_tcp(listen, monkeypatch):
    def forbidden(*args, **kwargs):
        raise PermissionError(errno.EACCES, "forbidden")

    monkeypatch.setattr("shoal.collective.transport.shared_segment.open", forbidden, raising=False)
    listeners = [listen(), listen()]
    attempts = [begin(listeners, rank) for rank in range(2)]
    for rank, attempt in enumerate(attempts):
        assert not attempt.result(PATIENCE).shares_memory_with(1 - rank)
    assert_working(attempts)


def test_only_connections_between_hosts_keep_the_systems_congestion_control(listen):
    def control(sock):
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    listeners = [listen(), listen(), listen("127.0.0.2")]
    attempts = [begin(listeners, rank) for rank in range(3)]
    first, second, _ = (attempt.result(PATIENCE).sockets for attempt in attempts)
    assert control(first[1]) == control(second[0]) == b"reno"
    assert control(first[2]) == control(listeners[0].socket)
    assert_working(attempts)


def test_bad_settings_are_refused(listen):
    with pytest.raises(InvalidArgument, match="address"):
        Listener("", SECRET)
    with pytest.raises(InvalidArgument, match="secret"):
        Listener("127.0.0.1", b"")
    with pytest.raises(InvalidArgument, match="timeout"):
        begin([listen()], 0, timeout=float("nan")).result(PATIENCE)
    with pytest.raises(InvalidArgument, match="rank"):
        begin([listen()], -1).result(PATIENCE)
