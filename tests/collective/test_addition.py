"""Sums of 16-bit floats have the bits of `np.add`, whatever the values and the layout."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shoal.collective import addition
from shoal.collective.addition import add
from shoal.collective.dtypes import dtype_named

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EVERY = np.arange(1 << 16, dtype=np.uint16)
# Zeros, subnormals, ones, the largest numbers, infinities and NaNs of both types.
EDGES = [0, 1, 0x7F, 0x80, 0x3FF, 0x400, 0x3C00, 0x3F80, 0x77FF, 0x7800, 0x7BFF, 0x7C00, 0x7C01]
EDGES += [0x7E00, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF]


@pytest.fixture(params=["float16", "bfloat16"])
def dtype(request):
    return dtype_named(request.param)


def assert_like_numpy(left, right, out=None):
    expected = np.add(left, right)
    out = np.empty_like(expected) if out is None else out
    add(left, right, out=out)
    assert np.array_equal(out.view(np.uint16), expected.view(np.uint16))


def assert_sums_with_every_value(dtype, others):
    # One special value sends its whole block to NumPy, so the ordinary ones are also tried alone.
    limit = 0x7800 if dtype == np.float16 else 0x7F80
    for values in EVERY, np.where(limit > EVERY & 0x7FFF, EVERY, EVERY & 0x8000):
        for other in others:
            constant = np.full_like(values, other).view(dtype)
            assert_like_numpy(values.view(dtype), constant)
            assert_like_numpy(constant, values[::-1].copy().view(dtype))


def test_every_value_plus_the_edges_and_many_others(dtype):
    drawn = np.random.default_rng(0).integers(1 << 16, size=150)
    assert_sums_with_every_value(dtype, [*EDGES, *(edge | 0x8000 for edge in EDGES), *drawn])


def test_ordinary_values_are_not_left_to_numpy(dtype):
    a = np.random.default_rng(0).normal(size=1 << 16).astype(dtype)
    assert addition._block_adder(a, a, a)(a, a, a)


@pytest.mark.parametrize("length", [0, 1, 8193, 65536, 65537, 200_001])
@pytest.mark.parametrize("offset", [0, 1])
def test_any_length_and_alignment_in_place_and_with_one_nan(dtype, length, offset):
    rows = np.random.default_rng(length).normal(size=(2, length + offset)).astype(dtype)
    rows[1, 70_000:70_001] = np.nan
    left, right = rows[:, offset:]
    assert_like_numpy(left, right)
    assert_like_numpy(left, right, out=left)
    assert_like_numpy(left, right, out=right)


def test_other_layouts_and_types(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 300, 300)).astype(dtype)
    assert_like_numpy(a, b)
    assert_like_numpy(a, b.T)
    assert_like_numpy(a, b[0])
    assert_like_numpy(a, b, out=np.empty_like(a).T)
    assert_like_numpy(a.view(np.int16), b.view(np.int16))


def test_threads_add_at_once(dtype):
    pairs = np.random.default_rng(0).normal(size=(4, 2, 1 << 19)).astype(dtype)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda pair: assert_like_numpy(*pair), pairs))


def test_flushing_subnormals_in_torch_changes_nothing(dtype):
    import torch

    torch.set_flush_denormal(True)
    try:
        assert_sums_with_every_value(dtype, [0, 1, 0x8400])
    finally:
        torch.set_flush_denormal(False)


def test_float16_needs_neither_torch_nor_ml_dtypes():
    program = """
import sys, numpy as np
from shoal.collective.addition import add
a = np.ones(1 << 17, np.float16)
add(a, a, out=a)
assert (a == 2).all() and not {"torch", "ml_dtypes"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
