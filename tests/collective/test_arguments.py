"""Which arguments a communicator accepts and refuses, and what importing the package loads."""

import array
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from shoal.collective import Communicator
from shoal.errors import InvalidArgument

FLOATS = np.ones(3)
FROZEN = np.frombuffer(FLOATS.tobytes())
OVERLAPPING = np.lib.stride_tricks.as_strided(FLOATS, (3,), (0,))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("allreduce", [[1, 2]], "cannot view this list"),
        ("allgather", [None], "cannot view this NoneType"),
        ("allreduce", [FROZEN], "read-only"),
        ("reduce", [FROZEN], "read-only"),
        ("allreduce", [np.float32(1)], "read-only"),
        ("allreduce", [OVERLAPPING], "overlap"),
        ("allgather", [np.array(["a"])], "not dtype <U1"),
        ("broadcast", [np.array([None])], "not dtype object"),
        ("allreduce", [FLOATS, "mean"], "op must be one of sum, prod"),
        ("allreduce", [FLOATS, ["sum"]], "op must be one of"),
        ("allreduce", [FLOATS, "xor"], "'xor' has no meaning for float64"),
        ("allreduce", [np.ones(1, ml_dtypes.bfloat16), "or"], "no meaning for bfloat16"),
        ("allreduce", [np.ones(1, complex), "max"], "Use one of sum, prod,"),
        ("allreduce", [np.ones(1, bool), "sum"], "no meaning for bool"),
        *[("broadcast", [FLOATS, root], "root must be") for root in (1, -1, 0.0, False, None)],
        ("allgatherv", [np.array(1)], "axis 0"),
        ("reduce_scatter", [np.array(1)], "axis 0"),
    ],
)
def test_refusals(name, arguments, message):
    world = Communicator.alone()
    # Accepted calls are remembered, and must not let a similar bad one through.
    world.broadcast(world.reduce(world.allreduce(FLOATS)), 0)
    with pytest.raises(InvalidArgument, match=message):
        getattr(world, name)(*arguments)


@pytest.mark.parametrize(
    ("a", "values"),
    [(FROZEN, [1, 1, 1]), (b"ab", [97, 98]), (array.array("i", [4, 5]), [4, 5]), (np.int8(3), 3)],
)
def test_what_is_only_read_may_be_any_buffer(a, values):
    world = Communicator.alone()
    assert world.broadcast(a) is a
    assert world.allgather(a).tolist() == [values]


def test_a_closed_communicator_says_so():
    world = Communicator.alone()
    world.close()
    world.close()
    with pytest.raises(InvalidArgument, match="closed"):
        world.barrier()


def test_tensors_are_viewed_without_a_copy():
    torch = pytest.importorskip("torch")
    from shoal.collective.arguments import as_array

    for dtype, name in ((torch.float32, "float32"), (torch.bfloat16, "bfloat16")):
        tensor = torch.zeros(2, 3, dtype=dtype, requires_grad=True)
        view = as_array(tensor.T)
        view[2, 0] = 1.5
        assert view.dtype.name == name
        assert tensor.tolist() == [[0, 0, 1.5], [0, 0, 0]]
    with pytest.raises(InvalidArgument, match="CPU tensor"):
        as_array(torch.zeros(1, device="meta"))


def test_importing_loads_only_numpy():
    script = """
import sys
before = set(sys.modules)
import shoal.collective
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(name for name in loaded - sys.stdlib_module_names if name[0] != "_"))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert set(output.split()) - {"cython_runtime"} == {"numpy", "shoal"}


def test_the_scripts_own_settings_for_float_errors_stay():
    with np.errstate(all="raise"):
        Communicator.alone().allreduce(np.ones(3))
        assert set(np.geterr().values()) == {"raise"}
