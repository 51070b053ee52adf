"""Elementwise addition with the bits of `np.add`, but faster for float16 and bfloat16.

NumPy and ml_dtypes convert each element to float32, add, and round back, one element at a time.
Here those steps are integer operations on whole blocks, which NumPy runs with vector instructions.
A block for which that would not be exact, such as one with a NaN, is left to `np.add`.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.collective.dtypes import BFLOAT16
from shoal.collective.transport.base import Array, Combine

# Below these lengths, the many calls cost more than they save.
_MIN_LENGTH = 1 << 13
_MIN_BFLOAT16_LENGTH = 1 << 16
_BLOCK_LENGTH = 1 << 16  # the scratch memory for a block stays in the cache

# NumPy would convert a Python integer anew in every call.
_1, _3, _16, _BELOW_HALF, _UPPER, _SIGN, _FLOAT16_FIELDS = (
    np.array(bits, np.uint32).view(np.int32)
    for bits in (1, 3, 16, 0x7FFF, 0xFFFF_0000, 0x8000_0000, 0x8FFF_E000)
)
_UNSIGNED_16 = _16.view(np.uint32)
_SUBNORMAL = np.ones(1, np.int32).view(np.float32)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.words = np.empty(2 * _BLOCK_LENGTH, np.int32)


_scratch = _Scratch()


def adder_for(like: Array) -> Combine:
    """Return the fastest addition for `like` and its parts."""
    return add if like.itemsize == 2 and like.size >= _MIN_LENGTH else np.add


def add(left: Array, right: Array, /, *, out: Array) -> None:
    """Set `out` to `np.add(left, right)`. It may be an operand, but must not overlap one partly."""
    add_block = _block_adder(left, right, out) if out.size >= _MIN_LENGTH else None
    if add_block is None:
        np.add(left, right, out=out)
        return
    left, right, out = left.ravel(), right.ravel(), out.ravel()
    for start in range(0, len(out), _BLOCK_LENGTH):
        block = slice(start, start + _BLOCK_LENGTH)
        a, b, total = left[block], right[block], out[block]
        if len(total) % 2:  # elements are taken in pairs
            np.add(a[-1:], b[-1:], out=total[-1:])
            a, b, total = a[:-1], b[:-1], total[:-1]
        if len(total) and not add_block(a, b, total):
            np.add(a, b, out=total)


def _block_adder(left: Any, right: Any, out: Array) -> Callable[[Array, Array, Array], bool] | None:
    if out.itemsize != 2:
        return None
    for a in left, right, out:
        is_alike = type(a) is np.ndarray and a.dtype == out.dtype and a.shape == out.shape
        if not (is_alike and a.flags.c_contiguous):
            return None
    if out.dtype == np.float16:
        # A thread may flush subnormals to zero, as after `torch.set_flush_denormal(True)`.
        return _add_float16 if (_SUBNORMAL + _SUBNORMAL).view(np.int32)[0] else None
    is_bfloat16 = out.dtype.type.__name__ == BFLOAT16 and out.dtype.isnative
    return _add_bfloat16 if is_bfloat16 and out.size >= _MIN_BFLOAT16_LENGTH else None


def _add_bfloat16(left: Array, right: Array, out: Array) -> bool:
    """Add a block and return True, or leave `out` as it is if a sum is NaN."""
    total, other = operands = _scratch.words[: 2 * len(out)].reshape(2, -1)
    half = len(out) // 2
    for source, wide in (left, total), (right, other):
        pairs = source.view(np.int32)
        np.left_shift(pairs, _16, wide[:half])
        np.bitwise_and(pairs, _UPPER, wide[half:])
    sums, addends = operands.view(np.float32)
    np.add(sums, addends, sums)
    if np.isnan(np.maximum.reduce(sums)):
        return False
    _round_into(out, total, other)
    return True


def _add_float16(left: Array, right: Array, out: Array) -> bool:
    """Add a block and return True, or leave `out` as it is unless all magnitudes are below 2**15.

    Such sums cannot overflow. The exponents keep their bias, so the float32 values are 2**-112 of
    the true ones, and a subnormal float16 is a subnormal float32 that rounds at the same bit.
    """
    total, other = operands = _scratch.words[: 2 * len(out)].reshape(2, -1)
    half, largest = len(out) // 2, np.maximum.reduce
    for source, wide in (left, total), (right, other):
        if largest(source.view(np.int16)) >= 0x7800 or largest(source.view(np.uint16)) >= 0xF800:
            return False
        pairs, lower = source.view(np.int32), wide[:half]
        np.left_shift(pairs, _16, lower)
        np.right_shift(lower, _3, lower)
        np.right_shift(pairs, _3, wide[half:])
        np.bitwise_and(wide, _FLOAT16_FIELDS, wide)
    sums, addends = operands.view(np.float32)
    np.add(sums, addends, sums)
    np.bitwise_and(total, _SIGN, other)
    np.left_shift(total, _3, total)
    np.bitwise_or(total, other, total)
    _round_into(out, total, other)
    return True


def _round_into(out: Array, words: Array, spare: Array) -> None:
    """Round each of `words` to its upper 16 bits, with ties to even, and store those in `out`.

    The first half of `words` holds the lower element of each pair, and the second half the upper.
    """
    np.right_shift(words, _16, spare)
    np.bitwise_and(spare, _1, spare)
    np.add(words, spare, words)
    np.add(words, _BELOW_HALF, words)
    half = len(words) // 2
    lower, upper = words[:half], words[half:]
    unsigned = lower.view(np.uint32)
    np.right_shift(unsigned, _UNSIGNED_16, unsigned)
    np.bitwise_and(upper, _UPPER, upper)
    np.bitwise_or(lower, upper, out.view(np.int32))
