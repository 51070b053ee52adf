"""Validation of a collective's arguments, and the signature by which ranks compare their calls."""

import contextvars
import hashlib
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from shoal.collective.addition import adder_for
from shoal.collective.dtypes import BFLOAT16, dtype_named
from shoal.collective.transport.base import HEADER_BYTES, Array, Combine
from shoal.errors import InvalidArgument

DIGEST_BYTES = HEADER_BYTES - 8  # the rest of a header is the call's number

_IS_NUMPY_1 = np.__version__.startswith("1.")
_MAX_CACHED = 1024
# Each op, and the kinds of dtype for which it has a meaning.
_OPS: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "iufc"),
    "prod": (np.multiply, "iufc"),
    "min": (np.minimum, "biuf"),
    "max": (np.maximum, "biuf"),
    "and": (np.bitwise_and, "biu"),
    "or": (np.bitwise_or, "biu"),
    "xor": (np.bitwise_xor, "biu"),
}
_REDUCING = ("allreduce", "reduce", "reduce_scatter")
_ROOTED = ("reduce", "broadcast")


@dataclass(frozen=True, slots=True)
class CallSignature:
    """A description of one rank's collective call.

    `text` states everything that the ranks must agree on, and `digest` is the hash of it that they
    exchange.
    """

    text: str
    digest: bytes
    combine: Combine
    root: int
    writes: bool  # whether this rank's array is changed

    @classmethod
    def of(
        cls, text: str, combine: Combine = np.add, root: int = 0, writes: bool = False
    ) -> "CallSignature":
        """Return the signature for `text`, computing its digest."""
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=DIGEST_BYTES).digest()
        return cls(text, digest, combine, root, writes)


class ArgumentChecker:
    """A validator of one rank's arguments. It caches results, as programs repeat calls."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._cache: dict[tuple[object, ...], CallSignature] = {}
        # An overflow must not raise on just the rank that computes it.
        self._without_float_errors = _float_error_silencer()

    def check(self, name: str, a: Any, op: Any, root: Any) -> tuple[Array, CallSignature]:
        """Return `a` viewed as an array, and the call's signature; or raise `InvalidArgument`."""
        array = a if type(a) is np.ndarray else as_array(a)
        key = name, array.dtype, array.shape, op, root, type(root)
        try:
            call = self._cache[key]
        except (KeyError, TypeError):
            call = None
        if call is None:
            call = self._describe(name, array, op, root)
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            if isinstance(root, int | np.integer):
                self._cache[key] = call
        if call.writes and not array.flags.carray:
            _check_writable(name, array)
        return array, call

    def _describe(self, name: str, array: Array, op: Any, root: Any) -> CallSignature:
        if name == "barrier":
            return CallSignature.of("barrier()")
        kind = "f" if array.dtype.name == BFLOAT16 else array.dtype.kind
        if kind not in "biufc":
            raise InvalidArgument(f"{name} takes numbers or booleans, not dtype {array.dtype}")
        if name in ("allgatherv", "reduce_scatter") and not array.ndim:
            raise InvalidArgument(f"{name} works along axis 0, which a 0-d array lacks")
        shape = str(array.shape)
        if name == "allgatherv":
            shape = shape.replace(str(len(array)), "any", 1)
        text = f"{array.dtype} of shape {shape}"
        combine: Combine = np.add
        if name in _REDUCING:
            ufunc = _ufunc(op, kind, array.dtype)
            combine = adder_for(array) if ufunc is np.add else ufunc
            text += f", op='{op}'"
        root = self._root(root)
        if name in _ROOTED:
            text += f", root={root}"
        at_root = root == self._rank
        writes = {"allreduce": True, "reduce": at_root, "broadcast": not at_root}.get(name, False)
        return CallSignature.of(
            f"{name}({text})", partial(self._without_float_errors, combine), root, writes
        )

    def _root(self, root: Any) -> int:
        try:
            if 0 <= operator.index(root) < self._size and not isinstance(root, bool):
                return operator.index(root)
        except TypeError:
            pass
        raise InvalidArgument(f"root must be a rank from 0 to {self._size - 1}, not {root!r}")


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int from `least` to `most`, or raise `InvalidArgument` about `name`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    limits = f", {least} or more" if most is None else f" from {least} to {most}"
    raise InvalidArgument(f"{name} must be a whole number{limits}, not {value!r}.")


def as_array(a: Any) -> Array:
    """View `a` as a NumPy array that shares its memory, or raise `InvalidArgument`."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    try:
        if torch is not None and isinstance(a, torch.Tensor):
            if a.dtype == torch.bfloat16:
                bits: Array = a.detach().view(torch.int16).numpy().view(dtype_named(BFLOAT16))
                return bits
            return np.asarray(a.detach().numpy())
        if isinstance(a, np.generic):
            scalar = np.asarray(a)
            scalar.flags.writeable = False  # a change to this copy would be lost
            return scalar
        return _view(memoryview(a) if isinstance(a, bytes) else a)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        kind = type(a).__name__
        why = "" if isinstance(a, list | tuple | int | float | complex | None) else f" ({error})"
        raise InvalidArgument(
            f"NumPy cannot view this {kind} without a copy{why}. "
            "Pass an array, such as np.array(x), or a CPU tensor."
        ) from None


def _view(a: Any) -> Array:
    if not _IS_NUMPY_1:
        return np.asarray(a, copy=False)
    # NumPy 1 cannot be told not to copy, but two copies never share memory.
    array = np.asarray(a)
    if array.size and not np.may_share_memory(array, np.asarray(a)):
        raise ValueError("its data is not in one buffer")
    return array


def _float_error_silencer() -> Callable[..., Any]:
    """Return a function that calls its first argument with the rest, ignoring float errors."""
    if not _IS_NUMPY_1:
        # NumPy 2 keeps its settings in the context, and entering one costs less than `np.errstate`.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        return context.run

    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def _ufunc(op: Any, kind: str, dtype: np.dtype[Any]) -> np.ufunc:
    if not isinstance(op, str) or op not in _OPS:
        raise InvalidArgument(f"op must be one of {', '.join(_OPS)}, not {op!r}")
    ufunc, kinds = _OPS[op]
    if kind not in kinds:
        usable = ", ".join(other for other, (_, kinds) in _OPS.items() if kind in kinds)
        raise InvalidArgument(
            f"op {op!r} has no meaning for {dtype}. Use one of {usable}, or convert the array."
        )
    return ufunc


def _check_writable(name: str, array: Array) -> None:
    if not array.flags.writeable:
        raise InvalidArgument(
            f"{name} works in place, but this array is read-only. Pass a copy: np.array(a)."
        )
    axes = zip(array.strides, array.shape, strict=True)
    if array.size and any(stride == 0 and length > 1 for stride, length in axes):
        raise InvalidArgument(
            f"{name} works in place, but this array's elements overlap. Pass a copy: np.array(a)."
        )
