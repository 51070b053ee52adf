"""The server detects departures and mismatches by keepalives and headers from shoal's parties."""

import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from federated.callers import PATIENCE, assert_fail, serving, waiting_ranks
from support.cli import wait_until
from support.ranks import in_thread

from shoal.errors import Mismatch, PeerLost
from shoal.federated import FederatedCommunicator

PARTY = """
import sys
from shoal.federated import FederatedCommunicator
world = FederatedCommunicator(2, 1, sys.argv[1], insecure=True)
world.barrier()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr("shoal.federated.rounds.RECONNECT_GRACE", 0)


def join(server, rank, size=2):
    return FederatedCommunicator(size, rank, server.address, insecure=True, timeout=PATIENCE)


def run_barrier(*parties):
    for done in [in_thread(party.barrier) for party in parties]:
        done.result()


def open_keepalives(server):
    return len(server._coordinator._keepalives)


@pytest.mark.parametrize("how", ["is killed", "exits"])
def test_a_process_that_ends_between_calls_is_named(how):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        serving(2) as (server, _),
        join(server, 0) as stays,
        subprocess.Popen([sys.executable, "-c", PARTY, server.address], **pipes) as process,
    ):
        try:
            stays.barrier()
            process.stdout.readline()
            if how == "exits":
                assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (b"", 0)
        finally:
            process.kill()
        wait_until(lambda: open_keepalives(server) == 1)
        with pytest.raises(PeerLost, match="rank 1 left before round 1"):
            stays.barrier()


def test_a_party_that_closes_ends_the_wait_of_a_stock_party():
    with serving(2) as (server, caller), join(server, 1) as leaves:
        first = caller.add(0, 0)
        leaves.allreduce(np.ones(1))
        first.result()
        waiting = caller.add(1, 0)
        wait_until(lambda: waiting_ranks(server))
        leaves.close()
        assert_fail([waiting], "ABORTED", "rank 1 left before round 1")
        caller.run_job(2, rounds=3)


@pytest.mark.parametrize("leaves_after", [0, 1])
@pytest.mark.parametrize("begins_with_a_mismatch", [False, True])
def test_the_last_jobs_parties_may_leave_during_the_next(leaves_after, begins_with_a_mismatch):
    with serving(2) as (server, _), ExitStack() as stack:
        old = [stack.enter_context(join(server, rank)) for rank in range(2)]
        new = [stack.enter_context(join(server, rank)) for rank in range(2)]
        wait_until(lambda: open_keepalives(server) == 4)
        run_barrier(*old)
        for round in range(2):
            if round == leaves_after:
                for party in old:
                    party.close()
                wait_until(lambda: open_keepalives(server) == 2)
            if round == 0 and begins_with_a_mismatch:
                calls = [in_thread(party.broadcast, np.ones(1 + party.rank)) for party in new]
                assert all(isinstance(call.exception(), Mismatch) for call in calls)
            run_barrier(*new)


def test_a_party_whose_connection_is_cut_between_calls_goes_on():
    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def relay():
        near = stack.enter_context(door.accept()[0])
        far = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        in_thread(carry, near, far), in_thread(carry, far, near)
        return near, far

    with serving(2) as (server, _), ExitStack() as stack:
        door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        door.settimeout(PATIENCE)
        first = in_thread(relay)
        address = f"127.0.0.1:{door.getsockname()[1]}"
        far_away = stack.enter_context(FederatedCommunicator(2, 1, address, insecure=True))
        near_by = stack.enter_context(join(server, 0))
        run_barrier(near_by, far_away)
        wait_until(lambda: open_keepalives(server) == 2)
        for end in first.result():
            end.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: open_keepalives(server) == 1)
        second = relay()
        wait_until(lambda: open_keepalives(server) == 2)
        waiting = in_thread(near_by.barrier)
        wait_until(lambda: waiting_ranks(server) or waiting.done())
        far_away.barrier()
        waiting.result()
        for end in second:
            end.shutdown(socket.SHUT_RDWR)


def test_idle_communicators_cannot_crowd_out_a_job():
    with serving(1) as (server, _), ExitStack() as stack:
        for _ in range(25):
            last = stack.enter_context(join(server, 0, size=1))
        assert last.allreduce(np.ones(1)) == 1
        assert open_keepalives(server) == 2


def test_whole_calls_are_compared_even_if_a_stock_party_comes_first():
    with serving(3) as (server, caller), join(server, 1, 3) as one, join(server, 2, 3) as two:
        stock = caller.add(0, 0, *range(6))
        wait_until(lambda: waiting_ranks(server))
        calls = [in_thread(one.allreduce, np.ones((2, 3))), in_thread(two.allreduce, np.ones(6))]
        assert_fail([stock], "FAILED_PRECONDITION", "(2, 3)", "(6,)")
        assert all(isinstance(call.exception(), Mismatch) for call in calls)
