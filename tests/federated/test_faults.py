"""Each failed round gives every party an error that names the cause, and the next job runs."""

import logging
import threading

import pytest
from federated.callers import PATIENCE, assert_fail, floats, serving, waiting_ranks
from support.cli import wait_until

from shoal.federated import FederatedServer, wire


@pytest.fixture
def midway():
    """A server for three parties that have finished rounds 0 and 1.

    After the test, the server must still serve a new job.
    """
    with serving(3, max_message=1024) as (server, caller):
        caller.run_job(3, rounds=2)
        yield server, caller
        caller.run_job(3, rounds=5)


SUM = {"method": "Allreduce", "data": bytes(8), "data_type": 2, "reduce_operation": 2}
DISAGREE, INVALID = "FAILED_PRECONDITION", "INVALID_ARGUMENT"
FAULTS = {
    "method": (SUM, {"method": "Allgather"}, DISAGREE, "rank 1 sent Allgather"),
    "type": (SUM, SUM | {"data_type": 7}, DISAGREE, "rank 1 sent INT64"),
    "operation": (SUM, SUM | {"reduce_operation": 0}, DISAGREE, "rank 1 sent MAX"),
    "length": (SUM, SUM | {"data": bytes(16)}, DISAGREE, "rank 1 sent 16 bytes"),
    "gathered length": (
        {"method": "Allgather"},
        {"method": "Allgather", "data": b"x"},
        DISAGREE,
        "rank 1 sent 1 byte",
    ),
    "root": ({"method": "Broadcast"}, {"method": "Broadcast", "root": 2}, DISAGREE, "sent root 2"),
    "no such root": (SUM, {"method": "Broadcast", "root": 3}, INVALID, "rank 1 named root 3"),
    "negative root": (SUM, {"method": "Broadcast", "root": -1}, INVALID, "rank 1 named root -1"),
    "no such type": (SUM, SUM | {"data_type": 12}, INVALID, "rank 1 named the unknown data type"),
    "no such operation": (SUM, SUM | {"reduce_operation": -1}, INVALID, "unknown operation -1"),
    "bitwise on floats": (SUM, SUM | {"reduce_operation": 4}, INVALID, "BITWISE_OR of DOUBLE"),
    "half an element": (SUM, SUM | {"data": bytes(12)}, INVALID, "rank 1 sent 12 bytes, which"),
    "too large": (SUM, SUM | {"data": bytes(1032)}, "RESOURCE_EXHAUSTED", "--max-message"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_reaches_those_who_wait_and_those_who_come_later(midway, name):
    _, caller = midway
    usual, odd, code, words = FAULTS[name]
    calls = [caller.send(sequence=2, rank=0, **usual), caller.send(sequence=2, rank=1, **odd)]
    assert_fail(calls, code, words, "rank 1")
    assert_fail([caller.send(sequence=2, rank=2, **usual)], code, words)
    # Parties count failed calls too, so they can go on.
    assert [floats(call) for call in [caller.add(3, rank) for rank in range(3)]] == [[3]] * 3


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_round_0_reaches_all_and_spares_the_next_job(midway, name):
    server, caller = midway
    usual, odd, code, words = FAULTS[name]
    calls = [caller.send(sequence=0, rank=1, **odd)]
    wait_until(lambda: waiting_ranks(server))
    calls += [caller.send(sequence=0, rank=rank, **usual) for rank in (0, 2)]
    assert_fail(calls, code, words)


def test_a_fault_in_round_0_does_not_wait_for_a_party_that_never_comes(midway, monkeypatch):
    monkeypatch.setattr("shoal.federated.rounds.FIRST_ROUND_GRACE", 0.05)
    _, caller = midway
    assert_fail([caller.add(0, 0), caller.add(0, 1, 1, 2)], DISAGREE, "rank 1 sent 16 bytes")


def test_two_parties_claim_one_rank(midway):
    _, caller = midway
    assert_fail([caller.add(2, 1), caller.add(2, 1)], DISAGREE, "two parties claim rank 1")
    assert_fail([caller.add(2, 0), caller.add(2, 2)], DISAGREE, "two parties claim rank 1")


@pytest.mark.parametrize("rank", [3, -1, 2**31 - 1])
@pytest.mark.parametrize("is_open", [True, False])
def test_a_rank_out_of_range_fails_the_job(midway, rank, is_open):
    server, caller = midway
    calls = [caller.add(2, 0)] if is_open else []
    wait_until(lambda: len(waiting_ranks(server)) == len(calls))
    assert_fail([caller.add(2, rank), *calls], INVALID, f"rank {rank} is out of range", "--parties")
    assert_fail([caller.add(2, 1)], INVALID, f"rank {rank} is out of range")


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("restarted_comes_first", [True, False])
def test_a_party_restarts(midway, rounds, restarted_comes_first):
    server, caller = midway
    caller.run_job(3, rounds)
    first, second = [(0, 1), (rounds, 0)][:: 1 if restarted_comes_first else -1]
    calls = [caller.add(*first)]
    wait_until(lambda: waiting_ranks(server))
    assert_fail([*calls, caller.add(*second)], "ABORTED", "rank 1 started again")
    assert_fail([caller.add(rounds, 2)], "ABORTED", "rank 1 started again")


def test_a_party_skips_a_round(midway):
    _, caller = midway
    assert_fail([caller.add(2, 0), caller.add(3, 1)], DISAGREE, "rank 1 in round 3")
    assert_fail([caller.add(2, 2)], DISAGREE, "out of step")


def test_a_party_leaves_while_it_waits(midway):
    server, caller = midway
    stays, leaves = caller.add(2, 0), caller.add(2, 1)
    wait_until(lambda: waiting_ranks(server) == {0, 1})
    leaves.cancel()
    assert_fail([stays], "ABORTED", "rank 1 left during round 2")
    assert_fail([caller.add(2, 2)], "ABORTED", "rank 1 left during round 2")


def test_a_straggler_from_a_failed_job_does_not_disturb_the_next(midway):
    server, caller = midway
    assert_fail([caller.add(2, 0), caller.add(2, 0)], DISAGREE)
    calls = [caller.add(0, 0), caller.add(0, 2)]
    wait_until(lambda: waiting_ranks(server) == {0, 2})
    assert_fail([caller.add(2, 2)], DISAGREE, "two parties claim rank 0")
    assert [floats(call) for call in [*calls, caller.add(0, 1)]] == [[3]] * 3


def test_the_limit_holds_for_replies_too(midway):
    _, caller = midway
    calls = [caller.send("AllgatherV", 2, rank, bytes(400)) for rank in range(3)]
    assert_fail(calls, "RESOURCE_EXHAUSTED", "gathered pieces", "--max-message")


def test_a_request_so_large_that_grpc_refuses_it(monkeypatch):
    monkeypatch.setattr("shoal.federated.server._OVERSHOOT", 1024)
    with serving(2, max_message=1024) as (server, caller):
        caller.run_job(2)
        waiting = caller.add(1, 0)
        wait_until(lambda: waiting_ranks(server))
        assert_fail([caller.send("Allgather", 1, 1, bytes(1 << 20))], "RESOURCE_EXHAUSTED")
        assert_fail([waiting], "ABORTED", "--max-message of 1 KiB")
        caller.run_job(2)


def test_a_call_that_ends_without_a_request(midway):
    server, caller = midway
    waiting = caller.add(2, 0)
    wait_until(lambda: waiting_ranks(server))
    empty = caller.channel.stream_unary(wire.PATHS["Allreduce"]).future(iter([]))
    assert_fail([waiting, empty], "ABORTED", "broke off")


def test_a_request_that_breaks_off_late_spares_the_job_that_has_begun_since(monkeypatch):
    began, ended, handle = threading.Event(), threading.Event(), FederatedServer._handle
    monkeypatch.setattr(FederatedServer, "_handle", lambda *given: handle(*given) or began.set())
    with serving(2) as (_, caller):
        caller.run_job(2)
        began.clear()
        send = caller.channel.stream_unary(wire.PATHS["Allreduce"])
        stalled = send.future(iter(lambda: ended.wait(PATIENCE), True))
        assert began.wait(PATIENCE)
        caller.run_job(2)
        ended.set()
        assert_fail([stalled], "ABORTED", "broke off")
        assert [floats(call) for call in [caller.add(1, 0), caller.add(1, 1)]] == [[2], [2]]


def test_the_log_and_then_the_error_name_who_is_missing(monkeypatch, caplog):
    monkeypatch.setattr("shoal.federated.coordinator._FIRST_NOTICE", 0.05)
    caplog.set_level(logging.INFO, "shoal.federated")
    with serving(40, round_timeout=0.5) as (_, caller):
        words = ["rank 0, rank 2, rank 3", "and 29 more did not come", "0.5s", "--round-timeout"]
        assert_fail([caller.add(0, 1)], "DEADLINE_EXCEEDED", *words)
    assert "round 0: waiting for rank 0, rank 2" in caplog.text
    assert "round 0 failed: rank 0, rank 2" in caplog.text


def test_closing_tells_the_parties_and_leaves_no_thread():
    with serving(2) as (server, caller):
        waiting = caller.add(0, 0)
        wait_until(lambda: waiting_ranks(server))
        assert server._loop._thread in threading.enumerate()
        server.close()
        assert_fail([waiting], "UNAVAILABLE", "stopping")
    assert server._loop._thread not in threading.enumerate()


@pytest.mark.parametrize("where", ["server.parse", "coordinator.combine"])
def test_an_error_in_the_server_fails_the_calls_and_the_next_job_runs(where, monkeypatch):
    with serving(2) as (_, caller):
        with monkeypatch.context() as patch:
            patch.setattr(f"shoal.federated.{where}", lambda *_: 1 / 0)
            assert_fail([caller.add(0, 0), caller.add(0, 1)], "INTERNAL", "the server failed")
        caller.run_job(2)


def test_an_unknown_method_is_refused(midway):
    call = midway[1].channel.unary_unary(f"/{wire.SERVICE}/Other").future(b"")
    assert_fail([call], "UNIMPLEMENTED", "no such method")


def test_calls_past_the_limit_are_refused_and_closing_ends_stalled_ones(monkeypatch):
    monkeypatch.setattr("shoal.federated.server._STOP_GRACE", 0.05)
    ended = threading.Event()
    with serving(1) as (server, caller):
        send = caller.channel.stream_unary(wire.PATHS["Allreduce"])
        limit = server._loop._max_calls
        stalled = [send.future(iter(lambda: ended.wait(PATIENCE), True)) for _ in range(limit)]
        wait_until(lambda: server._loop._open_calls == limit)
        assert_fail([caller.add(0, 0)], "RESOURCE_EXHAUSTED", "too many calls")
        server.close()
        assert all(call.exception() for call in stalled)
        ended.set()
