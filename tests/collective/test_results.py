"""Every collective gives NumPy's answer, in every layout of ranks."""

import hashlib
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shoal.collective import Communicator
from shoal.collective.transport.base import SMALL_BYTES

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
OPS_BY_DTYPE = {
    "?": ["min", "max", "and", "or", "xor"],
    **{code: list(UFUNCS) for code in [*"bBhHiIlL", ">i4"]},
    **{code: ["sum", "prod", "min", "max"] for code in [*"efdg", ml_dtypes.bfloat16]},
    **{code: ["sum", "prod"] for code in "FDG"},
}
VIEWS = {
    "every second": lambda base, rank: base.reshape(-1)[::2],
    "one column": lambda base, rank: base[:, 1],
    "transposed": lambda base, rank: base.T,
    "reversed": lambda base, rank: base[::-1],
    "Fortran order on rank 1": lambda base, rank: base.reshape(4, -1) if rank != 1 else base.T,
}


def distinct(shape, rank):
    """Return an array whose values differ between all elements and ranks, and add up exactly."""
    return np.array(np.arange(np.prod(shape)).reshape(shape) * 8.0 + rank)


def same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected)


def check_all(world, make, op="sum", roots=None):
    """Run every collective on `make(rank)`, which returns a new array each time."""
    rank, size = world.rank, world.size
    inputs = [np.array(make(other)) for other in range(size)]
    total = inputs[0].copy()
    for other in inputs[1:]:
        UFUNCS[op](total, other, out=total)

    a = make(rank)
    assert world.allreduce(a, op) is a
    same(a, total)
    for root in roots or range(size):
        same(world.reduce(make(rank), op, root), total if rank == root else inputs[rank])
        same(world.broadcast(make(rank), root), inputs[root])
    a = make(rank)
    same(world.allgather(a), np.array(inputs, a.dtype))
    if a.ndim:
        same(world.reduce_scatter(a, op), np.array_split(total, size)[rank])
        lengths = [len(a) * other // size for other in range(size)]
        joined, reported = world.allgatherv(a[: lengths[rank]])
        assert reported == lengths
        parts = [each[:length] for each, length in zip(inputs, lengths, strict=True)]
        same(joined, np.concatenate(parts, dtype=a.dtype))
    same(a, inputs[rank])


def check_shape(here, shape):
    check_all(here.world, lambda rank: distinct(shape, rank))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((), id="0-d"),
        pytest.param((0,), id="empty"),
        pytest.param((5, 0), id="empty rows"),
        pytest.param((1,), id="fewer elements than ranks"),
        pytest.param((11, 3), id="a small matrix"),
        pytest.param((SMALL_BYTES // 8,), id="the largest small array"),
        pytest.param((SMALL_BYTES // 8 + 1,), id="the smallest large array"),
        pytest.param((1, 40_001), id="one long row"),
        pytest.param((65_537,), id="one element past a whole chunk"),
        pytest.param((100_003, 7), id="more than rings and socket buffers hold"),
    ],
)
def test_shapes(gang, shape):
    gang.run(check_shape, shape)


def check_dtypes(here, nbytes):
    for dtype, ops in OPS_BY_DTYPE.items():

        def make(rank, dtype=np.dtype(dtype)):  # noqa: B008
            # Small enough that even bfloat16 is exact, whatever the order.
            choices = [-2, -1, 1, 2, 4] if dtype.kind != "b" else [0, 1, 1]
            real, imaginary = np.random.default_rng(rank).choice(
                choices, (2, nbytes // dtype.itemsize)
            )
            return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

        for op in ops:
            check_all(here.world, make, op, roots=[1])


@pytest.mark.parametrize("nbytes", [320, SMALL_BYTES + 320])
def test_every_dtype_and_op(gang, nbytes):
    gang.run(check_dtypes, nbytes)


def check_view(here, name, rows):
    view = VIEWS[name]
    check_all(here.world, lambda rank: view(distinct((rows, 4), rank), rank), roots=[0, 1])

    base, expected = distinct((rows, 4), here.rank), distinct((rows, 4), here.rank)
    here.world.allreduce(view(base, here.rank))
    view(expected, here.rank)[...] = sum(
        view(distinct((rows, 4), rank), rank) for rank in range(here.size)
    )
    assert_array_equal(base, expected)


@pytest.mark.parametrize("rows", [6, 20_000])
@pytest.mark.parametrize("name", VIEWS)
def test_views_are_updated_in_place_and_nothing_between(gang, name, rows):
    gang.run(check_view, name, rows)


def digest_of_inexact_sum(here, length):
    rng = np.random.default_rng(here.rank)
    a = (rng.standard_normal(length) * 10.0 ** rng.integers(-4, 4, length)).astype(np.float32)
    a[:1].view(np.uint32)[0] = 0x7FC00001 + here.rank  # NaNs that differ in their payload
    before = hashlib.sha256(a).digest()
    return before, hashlib.sha256(here.world.allreduce(a)).digest()


@pytest.mark.parametrize("length", [1, 1000, 10_000, 300_000])
def test_all_ranks_get_bitwise_identical_results(gang, length):
    before, after = zip(*gang.run(digest_of_inexact_sum, length), strict=True)
    assert len(set(before)) == gang.size
    assert len(set(after)) == 1


def overflow(here, length):
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        a = here.world.allreduce(np.full(length, 60_000, np.float16))
    assert np.isposinf(a).all()


@pytest.mark.parametrize("length", [1, 50_000])
def test_overflow_raises_on_no_rank(gang, length):
    gang.run(overflow, length)


def touch_file_then_barrier(here, directory):
    (directory / str(here.rank)).touch()
    here.world.barrier()
    return len(list(directory.iterdir()))


def test_nobody_leaves_a_barrier_before_all_have_entered(gang, tmp_path):
    assert gang.run(touch_file_then_barrier, tmp_path) == [gang.size] * gang.size


@pytest.mark.parametrize("shape", [(), (0,), (5, 2), (50_000, 2)])
def test_a_world_of_one(shape):
    check_all(Communicator.alone(), lambda rank: distinct(shape, rank))


def awkward_results(here):
    """Return the bytes of products that NumPy's packed and strided loops round differently."""
    results = []
    for seed in range(20):
        rng = np.random.default_rng([seed, here.rank])
        numbers = rng.normal(size=2).view(np.complex128), rng.choice([np.nan, -np.nan], (37, 3))
        for values in numbers:
            unaligned = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
            strided = np.zeros((*values.shape, 2), values.dtype)[..., 0]
            for a in unaligned, strided, values.copy()[::-1], values.copy("F"):
                a = a if here.rank else values.copy()
                a[...] = values
                results.append(here.world.allreduce(a, "prod").tobytes())
    return b"".join(results)


def test_ranks_with_different_layouts_get_bitwise_identical_results(gang):
    assert len(set(gang.run(awkward_results))) == 1


def sum_halves(here, dtype):
    def make(rank):  # two ranks have values, so that the order of the sum does not matter
        values = np.random.default_rng(rank).normal(size=600_001).astype(dtype)
        values[-2:] = np.inf
        return values if rank < 2 else np.full_like(values, -0.0)

    total = here.world.allreduce(make(here.rank))
    assert total.tobytes() == np.add(make(0), make(1)).tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_large_sums_of_16_bit_floats_round_as_numpy_does(gang, dtype):
    gang.run(sum_halves, dtype)
