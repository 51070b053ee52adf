"""The collectives, on checked arguments of any shape and layout."""

import math
from itertools import accumulate

import numpy as np

from shoal.collective.agreement import agreement_for
from shoal.collective.arguments import Call
from shoal.collective.bulk import Bulk, cut, split_bounds
from shoal.collective.link import Array
from shoal.collective.mesh import Mesh

# Up to here, data rides on the agreement: its extra copies cost less than another exchange.
SMALL_BYTES = 32 << 10


class Operations:
    """Elements travel in C order, so ranks may lay out their arrays differently."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._agreement = agreement_for(mesh)
        self._bulk = Bulk(mesh)
        order = self._agreement.order
        self._to_rank_order = None if order == sorted(order) else np.argsort(order)

    def agree(self, call: Call) -> None:
        self._agreement.gather(call)

    def allreduce(self, call: Call, a: Array) -> None:
        if a.nbytes <= SMALL_BYTES:
            self._agreement.reduce(call, a, a)
            return
        self.agree(call)
        flat = a.ravel()
        self._bulk.allreduce(flat, call.ufunc)
        _write_back(flat, a)

    def reduce(self, call: Call, a: Array) -> None:
        if a.nbytes <= SMALL_BYTES:
            self._agreement.reduce(call, a, a if call.writes else None)
            return
        self.agree(call)
        flat = a.ravel()
        self._bulk.reduce(flat, call.ufunc, call.root)
        if call.writes:
            _write_back(flat, a)

    def broadcast(self, call: Call, a: Array) -> None:
        if a.nbytes > SMALL_BYTES:
            self.agree(call)
            flat = a.ravel()
            self._mesh.broadcast(flat, call.root)
            if call.writes:
                _write_back(flat, a)
        elif call.writes:
            a[...] = np.ndarray(a.shape, a.dtype, self._agreement.gather(call))
        else:
            self._agreement.gather(call, a.tobytes())

    def allgather(self, call: Call, a: Array) -> Array:
        size = self._mesh.size
        if a.nbytes * size <= SMALL_BYTES:
            joined = bytearray(self._agreement.gather(call, a.tobytes()))
            out: Array = np.ndarray((size, *a.shape), a.dtype, joined)
            return out if self._to_rank_order is None else out[self._to_rank_order]
        self.agree(call)
        out = np.empty((size, *a.shape), a.dtype)
        self._bulk.allgather(a.ravel(), list(out.reshape(size, -1)))
        return out

    def allgatherv(self, call: Call, a: Array) -> tuple[Array, list[int]]:
        joined = self._agreement.gather(call, len(a).to_bytes(8, "little"))
        by_rank = zip(self._agreement.order, np.frombuffer(joined, "<i8").tolist(), strict=True)
        lengths = [length for _, length in sorted(by_rank)]
        out = np.empty((sum(lengths), *a.shape[1:]), a.dtype)
        row = math.prod(a.shape[1:])
        bounds = [rows * row for rows in accumulate(lengths, initial=0)]
        self._bulk.allgather(a.ravel(), cut(out.ravel(), bounds))
        return out, lengths

    def reduce_scatter(self, call: Call, a: Array) -> Array:
        bounds = split_bounds(len(a), self._mesh.size)
        start, stop = bounds[self._mesh.rank : self._mesh.rank + 2]
        if a.nbytes <= SMALL_BYTES:
            total = np.empty(a.shape, a.dtype)
            self._agreement.reduce(call, a, total)
            return total[start:stop]
        self.agree(call)
        out = np.empty((stop - start, *a.shape[1:]), a.dtype)
        row = a.size // len(a)
        self._bulk.reduce_scatter(a.ravel(), [at * row for at in bounds], out.ravel(), call.ufunc)
        return out


def _write_back(flat: Array, a: Array) -> None:
    if not a.flags.c_contiguous:  # then `ravel` made a copy
        a[...] = flat.reshape(a.shape)
