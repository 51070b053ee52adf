"""The federated server's replies, for every method, data type and operation, down to the bytes."""

import itertools
import operator
from functools import reduce

import numpy as np
import pytest
from federated.callers import floats, reply, serving, waiting_ranks
from support.cli import wait_until

TYPES = "float16 float32 float64 longdouble int8 int16 int32 int64 uint8 uint16 uint32 uint64"
OPERATIONS = [max, min, operator.add, operator.and_, operator.or_, operator.xor]


@pytest.fixture(scope="module")
def three():
    with serving(3) as pair:
        yield pair


@pytest.mark.parametrize(("code", "dtype"), list(enumerate(TYPES.split())))
def test_every_type_with_every_operation_that_fits_it(three, code, dtype):
    _, caller = three
    least = 0 if dtype.startswith("u") else -40
    arrays = np.random.default_rng(code).integers(least, 40, (3, 17))
    for op, function in enumerate(OPERATIONS if "int" in dtype else OPERATIONS[:3]):
        fields = {"data_type": code, "reduce_operation": op}
        calls = [
            caller.send("Allreduce", op, rank, array.astype(dtype).tobytes(), **fields)
            for rank, array in enumerate(arrays)
        ]
        expected = [reduce(function, column) for column in arrays.T.tolist()]
        assert [np.frombuffer(reply(call), dtype).tolist() for call in calls] == [expected] * 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_sums_follow_rank_order_whoever_comes_first(three, order):
    server, caller = three
    # Each pair of ranks is the wrong one to add first in some column.
    values = [[1e17, 1e17, 1], [-1e17, 1, 1e17], [1, -1e17, -1e17]]
    calls = []
    for rank in order:
        wait_until(lambda: len(waiting_ranks(server)) == len(calls))
        calls.append(caller.add(0, rank, *values[rank]))
    assert [floats(call) for call in calls] == [[1, 0, 0]] * 3


@pytest.mark.parametrize(
    ("method", "pieces", "fields", "expected"),
    [
        ("Broadcast", [b"", b"", b"root"], {"root": 2}, b"root"),
        ("Broadcast", [b"", b"noise", b""], {}, b""),
        ("Allgather", [b"ab", b"cd", b"ef"], {}, b"abcdef"),
        ("Allgather", [b"", b"", b""], {}, b""),
        ("AllgatherV", [b"abc", b"", b"d"], {}, b"abcd"),
        ("Allreduce", [b"", b"", b""], {}, b""),
        ("Allreduce", [b"\x7f", b"\1", b"\1"], {"data_type": 4, "reduce_operation": 2}, b"\x81"),
    ],
)
def test_replies_have_exactly_the_right_bytes(three, method, pieces, fields, expected):
    calls = [three[1].send(method, 0, rank, pieces[rank], **fields) for rank in (2, 0, 1)]
    assert [reply(call) for call in calls] == [expected] * 3


@pytest.mark.parametrize("size", [1, 127, 128, 16383, 16384, 2**21 - 1, 2**21, 5 << 20])
def test_lengths_on_either_side_of_each_step_in_their_encoding(three, size):
    data = np.random.default_rng(size).bytes(size)
    calls = [three[1].send("Broadcast", 0, rank, b"" if rank else data) for rank in range(3)]
    assert all(reply(call) == data for call in calls)


def test_the_bytes_on_the_wire_and_fields_that_a_later_client_may_add(three):
    _, caller = three
    unknown = b"\x78\x05" + b"\x82\x01\x02hi"
    ranks = [b"", b"\x10\x01", b"\x10\x02"]
    sum_of_uint8 = b"\x1a\x02\x01\x02" + b"\x20\x08" + b"\x28\x02"
    calls = [caller.send_bytes("Allreduce", rank + unknown + sum_of_uint8) for rank in ranks]
    assert [call.result() for call in calls] == [b"\x0a\x02\x03\x06"] * 3


@pytest.mark.parametrize("parties", [1, 2, 64])
def test_one_job_follows_another(parties):
    with serving(parties) as (_, caller):
        for rounds in [3, 1, 1, 5]:
            caller.run_job(parties, rounds)


def test_a_job_can_move_to_a_new_server_between_rounds():
    with serving(2) as (_, caller):
        assert [floats(call) for call in [caller.add(41, 0), caller.add(41, 1)]] == [[2], [2]]
