"""Conversion of tensors to flat host arrays, and of torch's `ReduceOp`s to shoal's reductions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from shoal.collective.arguments import as_array
from shoal.collective.dtypes import NAMES
from shoal.collective.transport.base import Array
from shoal.torch.backend.errors import InvalidArgument
from shoal.torch.transfers import from_host, to_host

_OPS = {
    "SUM": "sum",
    "AVG": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_ON_BOOLS = {"sum": "or", "prod": "and"}


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Staging:
    """Host arrays for one operation's tensors: views of contiguous CPU tensors, else copies.

    Copies are made by the caller's thread, and so follow what its CUDA stream has queued.
    """

    def __init__(self) -> None:
        self.outputs: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> Array:
        return _flat(_on_host(tensor))

    def write(self, tensor: torch.Tensor) -> Array:
        """Return an output tensor's values as an array, which `write_back` copies to the tensor."""
        host = _on_host(tensor)
        self.outputs.append(tensor)
        if host.data_ptr() != tensor.data_ptr():
            self._copies.append((tensor, host))
        return _flat(host)

    def write_back(self) -> None:
        for tensor, host in self._copies:
            from_host(tensor, host)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise InvalidArgument(
            "the shoal backend takes dense tensors that hold data, and sparse COO ones in "
            "all_reduce only. Convert this one first, as with to_dense() or dequantize()."
        )
    return to_host(tensor).resolve_conj().resolve_neg().contiguous()


def _flat(host: torch.Tensor) -> Array:
    flat = host.as_strided([host.numel()], [1])
    # Types that NumPy lacks, such as float8, can still be moved.
    return as_array(flat if dtype_name(flat) in NAMES else flat.view(torch.uint8))


@dataclass(frozen=True)
class TensorReduction:
    """A torch `ReduceOp` as a shoal operation, with a factor before it or a divisor after it."""

    op: str
    factor: float | None
    divisor: int | None

    @classmethod
    def of(cls, reduce_op: Any, tensor: torch.Tensor, size: int) -> "TensorReduction":
        is_wrapped = type(reduce_op) is ReduceOp
        name = (reduce_op.op if is_wrapped else reduce_op).name
        is_bool = tensor.dtype == torch.bool
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if (
            name not in _OPS
            or dtype_name(tensor) not in NAMES
            or (name == "AVG" and is_bool)
            or (name == "PREMUL_SUM" and not is_inexact)
            or (name in ("BAND", "BOR", "BXOR") and is_inexact)
        ):
            raise InvalidArgument(
                f"the shoal backend has no ReduceOp.{name} for {tensor.dtype}. "
                "Convert the tensor, or choose another op."
            )
        return cls(
            _ON_BOOLS.get(_OPS[name], _OPS[name]) if is_bool else _OPS[name],
            # Older releases of torch show the factor nowhere but in this state.
            factor=float(reduce_op.__getstate__()[1]) if name == "PREMUL_SUM" else None,
            divisor=size if name == "AVG" else None,
        )

    def operand(self, a: Array) -> Array:
        """Return this rank's contribution: `a` itself, or a scaled copy for `PREMUL_SUM`."""
        if self.factor is None:
            return a
        with np.errstate(all="ignore"):
            return (a * self.factor).astype(a.dtype, copy=False)

    def finish(self, total: Array, out: Array) -> None:
        """Write the reduced `total` to `out`, divided by the group's size for `AVG`."""
        if self.divisor is None:
            if total is not out:
                out[...] = total
        elif total.dtype.kind in "iu":  # towards zero, as NCCL does
            divisor = np.int64(self.divisor) if total.itemsize < 8 else self.divisor
            out[...] = (total - np.fmod(total, divisor)) // divisor
        else:
            with np.errstate(all="ignore"):
                np.divide(total, self.divisor, out=out, casting="unsafe")
