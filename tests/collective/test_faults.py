"""Collectives end with a clear error when a rank dies, leaves, stalls or is interrupted."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.ranks import Gang

from shoal.backoff import FixedBackoff
from shoal.collective.transport.semaphore import Semaphore
from shoal.collective.transport.waiting import Waiter
from shoal.errors import InvalidArgument, PeerLost, PeerTimeout

LARGE = 4_000_000  # elements: more than a ring or a socket holds


@pytest.fixture(params=["shm2", "tcp2"])
def pair(request):
    with Gang(request.param) as ranks:
        yield ranks.connect()


def allreduce(here, length=1):
    here.world.allreduce(np.zeros(length))


def allreduce_for_ever(here, length):
    a = np.zeros(length)
    while True:
        here.world.allreduce(a)


def send(here, length):
    here.mesh.send(1 - here.rank, np.arange(length))


def receive(here, length):
    a = np.empty(length, int)
    here.mesh.recv_into(1 - here.rank, a)
    return np.array_equal(a, np.arange(length))


def close(here):
    here.mesh.close()
    here.mesh.close()


def on(gang, rank, function, *args):
    gang.start(rank, function, *args)
    return gang.outcome(rank)


def once_waiting(action):
    """Run `action` in another thread as soon as this thread is waiting for a peer."""
    waiting = threading.get_ident()
    waits = Semaphore.take.__code__, Waiter._sleep.__code__

    pause = FixedBackoff(0.001)

    def watch():
        while sys._current_frames()[waiting].f_code not in waits:
            pause.sleep()
        action()

    threading.Thread(target=watch).start()


@pytest.mark.parametrize("length", [1, LARGE // 10])
@pytest.mark.parametrize("layout", ["shm2", "tcp2", "shm3", "mixed"])
def test_a_death_ends_every_survivors_call_for_good(layout, length):
    with Gang(layout) as gang:
        gang.connect(timeout=None).run(allreduce, length)
        for rank in range(gang.size):
            gang.start(rank, allreduce_for_ever, length)
        gang.processes[1].kill()
        survivors = [0, *range(2, gang.size)]
        errors = [gang.outcome(rank) for rank in survivors]
        assert all(type(error) is PeerLost for error in errors), errors
        assert any("lost rank 1," in str(error) for error in errors)
        for rank in survivors:
            error = on(gang, rank, allreduce)
            assert type(error) is PeerLost
            assert "cannot be used since allreduce failed" in str(error)


@pytest.mark.parametrize("blocked", [send, receive])
def test_closing_ends_a_peers_wait(pair, blocked):
    pair.start(0, blocked, LARGE)
    assert on(pair, 1, close) is None
    assert "lost rank 1" in str(pair.outcome(0))
    assert "closed" in str(on(pair, 1, send, 1))


def fork_and_close(here):
    readable, here.keeps_child_alive = os.pipe()
    if os.fork() == 0:
        os.close(here.keeps_child_alive)
        os.read(readable, 1)
        os._exit(0)
    here.mesh.close()


def test_a_forked_child_does_not_hide_a_close(pair):
    assert on(pair, 1, fork_and_close) is None
    assert type(on(pair, 0, receive, 1)) is PeerLost


def close_in_a_child(here):
    if (child := os.fork()) == 0:
        here.mesh.close()
        os._exit(0)
    os.waitpid(child, 0)
    allreduce(here)


def test_a_forked_child_cannot_disconnect_its_parent(pair):
    pair.run(close_in_a_child)


@pytest.mark.parametrize("how", ["closes", "is killed"])
def test_what_was_sent_before_leaving_is_delivered(pair, how):
    assert on(pair, 1, send, 4000) is None
    if how == "closes":
        on(pair, 1, close)
    else:
        pair.processes[1].kill()
        pair.processes[1].join()
    assert on(pair, 0, receive, 4000) is True
    assert type(on(pair, 0, receive, 1)) is PeerLost


def be_interrupted(here, blocked):
    once_waiting(lambda: here.interrupt.set("rank 9 died"))
    for _ in ("now", "and later"):
        with pytest.raises(PeerLost, match=r"^rank 9 died$"):
            {"send": send, "receive": receive}[blocked](here, LARGE)


@pytest.mark.parametrize("blocked", ["send", "receive"])
def test_an_interrupt_ends_waits(pair, blocked):
    assert on(pair, 0, be_interrupted, blocked) is None


def press_ctrl_c(here):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    once_waiting(lambda: os.kill(os.getpid(), signal.SIGINT))
    here.world.barrier()


def test_ctrl_c_ends_a_wait(pair):
    assert type(on(pair, 0, press_ctrl_c)) is KeyboardInterrupt
    assert "KeyboardInterrupt" in str(on(pair, 0, allreduce))


def call_from_two_threads(here):
    refusals = []

    def intrude():
        try:
            here.world.barrier()
        except InvalidArgument as error:
            refusals.append(str(error))
        here.world.close()

    once_waiting(intrude)
    with pytest.raises(PeerLost):
        here.world.barrier()
    return refusals


def test_a_second_thread_may_close_but_not_call(pair):
    (refusal,) = on(pair, 0, call_from_two_threads)
    assert "one call at a time" in refusal


def wait_briefly(here):
    here.mesh.set_timeout(0.05)  # connecting with so little could fail on a loaded machine
    here.world.barrier()


def test_a_timeout_names_who_was_awaited(pair):
    error = on(pair, 0, wait_briefly)
    assert type(error) is PeerTimeout
    assert "waited 0.05 s for rank 1" in str(error)


def test_shared_memory_has_no_name():
    with Gang("shm2") as gang:
        gang.connect()
        maps = Path(f"/proc/{gang.processes[0].pid}/maps").read_text()
    (ours,) = [line for line in maps.splitlines() if "memfd:shoal" in line]
    assert ours.endswith("(deleted)")
    assert "/dev/shm" not in maps


def sockets_of_a_child(here):
    command = ["ls", "-l", "/proc/self/fd"]
    listing = subprocess.check_output(command, close_fds=False, text=True)
    ours = [here.listener.socket, *here.mesh._sockets.values()]
    return [sock for sock in ours if f"[{os.fstat(sock.fileno()).st_ino}]" in listing] == []


def test_a_program_that_a_rank_starts_inherits_no_socket(pair):
    assert pair.run(sockets_of_a_child) == [True, True]


def drop_the_mesh(here):
    descriptor = here.mesh._sockets[1 - here.rank].fileno()
    del here.mesh, here.world
    gc.collect()
    return os.readlink(f"/proc/self/fd/{descriptor}")


def test_collecting_a_mesh_as_finalisation_does_leaves_it_connected(pair):
    assert on(pair, 0, drop_the_mesh).startswith("socket:")
