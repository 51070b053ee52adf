"""shoal's seven collectives, expressed in the four methods of XGBoost's federated protocol.

A collective that XGBoost also has is sent just as XGBoost sends it, so its clients can take part.
"""

import math
from typing import Any

import numpy as np

from shoal.collective.algorithms.large_messages import split_point
from shoal.collective.arguments import CallSignature
from shoal.collective.dtypes import BFLOAT16
from shoal.collective.transport.base import Array
from shoal.errors import PeerLost
from shoal.federated import wire
from shoal.federated.party.connection import Disagreement, ServerConnection
from shoal.federated.wire import Operation

_OPERATIONS = {
    "max": Operation.MAX,
    "min": Operation.MIN,
    "sum": Operation.SUM,
    "and": Operation.BITWISE_AND,
    "or": Operation.BITWISE_OR,
    "xor": Operation.BITWISE_XOR,
}
_DATA_TYPES: dict[tuple[str, int], int] = {
    (dtype.kind, dtype.itemsize): code for code, dtype in wire.DTYPES.items()
}
_REFUSAL = b"shoal: this rank refused its own arguments."


class FederatedCollectives:
    """One party's collectives on validated arrays, each made of requests to the federated server.

    Elements travel in C order, so ranks may lay out their arrays differently.
    """

    def __init__(self, connection: ServerConnection, rank: int, size: int) -> None:
        self._connection = connection
        self._rank = rank
        self._size = size

    def barrier(self, call: CallSignature, a: Array, op: None) -> None:
        self._total(call, np.empty(0, np.uint8), "xor")

    def refuse(self) -> None:
        """Send a refusal in place of this rank's data, so that the others fail and do not wait."""
        self._connection.round(wire.ALLGATHER, _REFUSAL)

    def reduce(self, call: CallSignature, a: Array, op: str) -> None:
        total = self._total(call, a, op)
        if call.writes:
            a[...] = total

    allreduce = reduce  # `call.writes` is then true on every rank

    def reduce_scatter(self, call: CallSignature, a: Array, op: str) -> Array:
        start, stop = (split_point(len(a), self._size, self._rank + i) for i in (0, 1))
        return self._total(call, a, op)[start:stop].astype(a.dtype)

    def broadcast(self, call: CallSignature, a: Array, op: None) -> None:
        sent = self._connection.round(
            wire.BROADCAST, b"" if call.writes else a.tobytes(), root=call.root
        )
        if len(sent) != a.nbytes:
            raise Disagreement(
                f"the parties disagree on the length: rank {call.root} broadcast {len(sent)} "
                f"bytes, and rank {self._rank}'s array has {a.nbytes}."
            )
        if call.writes:
            a[...] = _array(sent, a.dtype, a.shape)

    def allgather(self, call: CallSignature, a: Array, op: None) -> Array:
        return _array(self._gathered(a.tobytes()), a.dtype, (self._size, *a.shape)).copy()

    def allgatherv(self, call: CallSignature, a: Array, op: None) -> tuple[Array, list[int]]:
        row = math.prod(a.shape[1:]) * a.itemsize
        unit = row or 1  # the protocol counts bytes, but empty rows must be counted too
        mine = np.int64(len(a) * unit).tobytes()
        sizes: list[int] = _array(self._gathered(mine), np.int64, (self._size,)).tolist()
        joined = self._connection.round(wire.ALLGATHERV, a.tobytes())
        lengths = [size // unit for size in sizes]
        if any(size < 0 or size % unit for size in sizes) or len(joined) != sum(lengths) * row:
            raise Disagreement(
                f"the parties disagree on the rows: rank {self._rank}'s have {row} bytes each, "
                f"which does not fit pieces of {sizes} bytes."
            )
        return _array(joined, a.dtype, (sum(lengths), *a.shape[1:])).copy(), lengths

    def _total(self, call: CallSignature, a: Array, op: str) -> Array:
        if op == "prod":
            return self._product(call, a)
        dtype = a.dtype.newbyteorder("=")
        if a.dtype.name == BFLOAT16:
            dtype = np.dtype(np.float32)
        elif a.dtype.kind == "b":
            dtype = np.dtype(np.uint8)
        # A complex sum is a sum of twice as many real numbers.
        element = ("f", dtype.itemsize // 2) if dtype.kind == "c" else (dtype.kind, dtype.itemsize)
        with np.errstate(all="ignore"):
            total = self._connection.round(
                wire.ALLREDUCE,
                a.astype(dtype, copy=False).tobytes(),
                data_type=_DATA_TYPES[element],
                reduce_operation=_OPERATIONS[op],
            )
            return _array(total, dtype, a.shape).astype(a.dtype, copy=False)

    def _product(self, call: CallSignature, a: Array) -> Array:
        """Return the elementwise product of every rank's `a`, by an allgather and a broadcast.

        The protocol has no product. Only rank 0 multiplies, since CPUs differ in complex products.
        """
        joined = self._gathered(call.digest + a.tobytes())
        pieces = _array(joined, np.uint8, (self._size, len(call.digest) + a.nbytes))
        digests, factors = np.hsplit(pieces, [len(call.digest)])
        if (digests != digests[0]).any():
            raise Disagreement("the parties disagree on the dtype, shape or root of a product.")
        product = b""
        if self._rank == 0:
            total, *others = (np.array(factor).view(a.dtype) for factor in factors)
            for other in others:
                call.combine(total, other, out=total)
            product = total.tobytes()
        return _array(self._connection.round(wire.BROADCAST, product, root=0), a.dtype, a.shape)

    def _gathered(self, mine: bytes) -> bytes:
        joined = self._connection.round(wire.ALLGATHER, mine)
        if len(mine) == len(_REFUSAL) and _REFUSAL in joined:
            rank = joined.index(_REFUSAL) // len(mine)
            raise Disagreement(f"rank {rank} refused its own arguments.")
        if len(joined) != len(mine) * self._size:
            raise PeerLost(
                f"the server gathered {len(joined) / max(len(mine), 1):g} pieces, not "
                f"{self._size}. Give the server and every party the same world size."
            )
        return joined


def _array(data: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if len(data) != expected:
        raise PeerLost(f"the federated server answered with {len(data)} bytes, not {expected}.")
    return np.frombuffer(data, dtype).reshape(shape)
