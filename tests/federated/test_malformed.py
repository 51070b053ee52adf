"""Seeded malformed requests get clear errors from the federated server, which keeps serving."""

import random
from collections import Counter

import pytest
from federated.callers import serving, waiting_ranks
from support.cli import wait_until

from shoal.federated import wire

NAMED = {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED", "ABORTED"}


def request(rng, method, sequence, rank):
    """Return an encoded request that is valid, except that a few fields may have extreme values."""
    fields = {"sequence_number": sequence, "rank": rank, "send_buffer": rng.randbytes(16)}
    fields |= {
        "Allreduce": {"data_type": 1, "reduce_operation": 2},
        "Broadcast": {"root": 1},
    }.get(method, {})
    edges = {
        "sequence_number": [0, 1, sequence + 1, 2**63, 2**64 - 1],
        "send_buffer": [b"", b"x", bytes(15), bytes(200), bytes(300)],
    }
    for name in fields:
        if rng.random() < 0.15:
            fields[name] = rng.choice(edges.get(name, [-(2**31), -1, 0, 1, 2, 3, 5, 12, 2**31 - 1]))
    return wire.REQUESTS[method](**fields).SerializeToString()


def damaged(rng, message):
    at = rng.randrange(len(message) + 1)
    return rng.choice(
        [
            message[:at],
            message[:at] + rng.randbytes(1) + message[at + 1 :],
            message + rng.randbytes(rng.randrange(1, 9)),
            rng.randbytes(rng.randrange(64)),
            b"\x1a\xff\xff\xff\xff\x07",  # a length with nothing behind it
            b"\x08" + b"\xff" * 20,  # a number without an end
            b"\x7b" * 5000,  # groups within groups
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_malformed_requests_get_named_errors_and_the_next_job_runs(seed, monkeypatch, caplog):
    monkeypatch.setattr("shoal.federated.rounds.FIRST_ROUND_GRACE", 0.005)
    rng, codes = random.Random(seed), Counter()
    with serving(2, max_message=256) as (server, caller):
        for _ in range(40):
            caller.run_job(2, rounds := rng.randrange(3))
            method, calls = rng.choice(wire.METHODS), []
            for rank in rng.sample(range(2), 2):
                message = request(rng, method, rounds, rank)
                message = damaged(rng, message) if rng.random() < 0.3 else message
                used = rng.choice(wire.METHODS) if rng.random() < 0.1 else method
                calls.append(caller.send_bytes(used, message))
                wait_until(
                    lambda c=calls: sum(not call.done() for call in c) <= len(waiting_ranks(server))
                )
            # A sound request whose partner was refused is rightly still waiting. It gives up.
            for call in calls:
                if not call.cancel():
                    codes[call.code().name] += 1
                    assert call.code().name == "OK" or call.details()
            wait_until(lambda: not waiting_ranks(server))
        caller.run_job(2, rounds=3)
    assert set(codes) <= NAMED
    assert set(codes) >= {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert not [record for record in caplog.records if record.exc_info]
