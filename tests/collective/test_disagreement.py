"""Ranks that make different calls all get an error, and stay in step."""

import numpy as np
import pytest

from shoal.errors import InvalidArgument, Mismatch


def assert_in_step(world):
    assert world.allgather(np.array(world.rank)).tolist() == list(range(world.size))


def disagree(here, odd_rank, usual, odd):
    name, shape, dtype, options = odd if here.rank == odd_rank else usual
    a = np.ones(shape, dtype)
    with pytest.raises(Mismatch) as caught:
        getattr(here.world, name)(*([] if name == "barrier" else [a]), **options)
    assert (a == 1).all()
    assert_in_step(here.world)
    return str(caught.value)


def call(name="allreduce", shape=10, dtype="float32", **options):
    return name, shape, dtype, options


@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        pytest.param(call(shape=100_000), call(shape=99_998), ["100000", "99998"], id="length"),
        pytest.param(call(), call(shape=5_000_000), ["(10,)", "5000000"], id="small and large"),
        pytest.param(call(), call(shape=0), ["(10,)", "(0,)"], id="empty"),
        pytest.param(call(), call(dtype="int32"), ["float32", "int32"], id="dtype"),
        pytest.param(call(shape=(2, 3)), call(shape=(3, 2)), ["(2, 3)", "(3, 2)"], id="shape"),
        pytest.param(call(), call(op="max"), ["'sum'", "'max'"], id="op"),
        pytest.param(call(), call("barrier"), ["allreduce(", "barrier()"], id="collective"),
        pytest.param(call("broadcast"), call("broadcast", root=1), ["root=0", "root=1"], id="root"),
        pytest.param(
            call("allgatherv", (1, 2)),
            call("allgatherv", (4, 3)),
            ["(any, 2)", "(any, 3)"],
            id="rows",
        ),
    ],
)
def test_every_rank_is_shown_both_sides(gang, usual, odd, shown):
    for odd_rank in (0, gang.size - 1):
        (message,) = set(gang.run(disagree, odd_rank, usual, odd))
        (odd_line,) = [line for line in message.splitlines() if f"rank {odd_rank}" in line]
        assert shown[1] in odd_line
        assert shown[0] in message.replace(odd_line, "")


def refuse(here, why):
    good = np.ones(3)
    bad = {
        "read-only": (np.frombuffer(good.tobytes()), "sum"),
        "list": ([1.0, 1.0, 1.0], "sum"),
        "mean": (good, "mean"),
    }[why]
    with pytest.raises(InvalidArgument if here.rank == 1 else Mismatch, match=why):
        here.world.allreduce(*(bad if here.rank == 1 else (good, "sum")))
    with pytest.raises(InvalidArgument, match=why):
        here.world.allreduce(*bad)
    assert_in_step(here.world)


@pytest.mark.parametrize("why", ["read-only", "list", "mean"])
def test_a_refused_argument_is_explained_to_the_others(gang, why):
    gang.run(refuse, why)
