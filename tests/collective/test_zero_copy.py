"""A large allreduce by TCP within a host sends no copies, and still gives only right results."""

import os
import signal
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
from support.ranks import Gang

from shoal.collective.algorithms import zero_copy
from shoal.collective.transport import page_pipe
from shoal.errors import PeerLost

LENGTH = zero_copy.MIN_BYTES // 4 + 12_345
OBSTACLES = {
    "vmsplice": lambda: mock.patch.object(page_pipe, "_vmsplice", return_value=-1),
    "splice": lambda: mock.patch("os.splice", side_effect=PermissionError),
    "pipe size": lambda: mock.patch("fcntl.fcntl", side_effect=PermissionError),
    "SIGPIPE": lambda: mock.patch("signal.getsignal", return_value=signal.SIG_DFL),
}


def sum_both_ways(here, obstacle):
    values = np.random.default_rng(here.rank).normal(size=LENGTH).astype(np.float32)
    with mock.patch.object(zero_copy, "MIN_BYTES", 1 << 40):
        expected = here.world.allreduce(values.copy())
    descriptors = len(os.listdir("/proc/self/fd"))
    with ExitStack() as stack:
        splice = stack.enter_context(mock.patch("os.splice", wraps=os.splice))
        if obstacle and here.rank == 0:
            stack.enter_context(OBSTACLES[obstacle]())
        for _ in range(3):
            a = here.world.allreduce(values.copy())
            total, a[:] = a.copy(), 0  # no peer may still be reading this
            assert total.tobytes() == expected.tobytes()
    assert len(os.listdir("/proc/self/fd")) == descriptors
    return splice.called


@pytest.mark.parametrize("layout", ["tcp2", "tcp3"])
def test_the_bits_are_those_of_copies_even_if_one_rank_must_copy(layout):
    with Gang(layout) as gang:
        gang.connect()
        for obstacle in None, *OBSTACLES:
            spliced = gang.run(sum_both_ways, obstacle)
            assert spliced == [obstacle is None] + [True] * (gang.size - 1)


def lend_and_leave(here):
    a = np.ones(1000)
    with pytest.raises(KeyboardInterrupt), zero_copy.lending(here.mesh):  # noqa: PT012
        here.mesh.send(1, a)
        raise KeyboardInterrupt
    here.mesh.send_message(1, b"read")  # as if it had been interrupted even later
    a[:] = 0


def read_late(here):
    with zero_copy.lending(here.mesh):
        here.mesh.recv_into(0, np.empty(1000))


def close_once_the_peer_has_read(here):
    here.mesh.recv_message(1)
    here.mesh.close()


def test_what_was_read_from_a_rank_that_left_early_is_not_a_result():
    with Gang("tcp2") as gang:
        gang.connect()
        gang.start(0, lend_and_leave)
        assert gang.outcome(0) is None
        gang.start(0, close_once_the_peer_has_read)
        gang.start(1, read_late)
        assert isinstance(gang.outcome(1), PeerLost)
