"""The seven collectives over a mesh, for validated arrays of any shape and layout."""

import math
from functools import partial
from itertools import accumulate

import numpy as np

from shoal.collective.algorithms.consistency_check import (
    PairConsistencyCheck,
    Routine,
    consistency_check_for,
)
from shoal.collective.algorithms.large_messages import LargeMessages, split_at, split_point
from shoal.collective.algorithms.two_ranks import PAIR_ROUTINES
from shoal.collective.arguments import CallSignature
from shoal.collective.transport.base import SMALL_BYTES, Array
from shoal.collective.transport.mesh import Mesh


class MeshCollectives:
    """The collectives over a mesh, each of which picks its algorithm by the array's size.

    Elements travel in C order, so ranks may lay out their arrays differently.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._consistency = consistency_check_for(mesh)
        self._large = LargeMessages(mesh)

    def routine(self, name: str, call: CallSignature, like: Array) -> Routine:
        """Return a function that runs `call` on any aligned array with the layout of `like`."""
        consistency, gathered = self._consistency, 2 if name == "allgather" else 1
        is_small = like.nbytes * gathered <= SMALL_BYTES
        # NumPy picks its loop by the strides, even by those of an axis of length 1.
        is_usual = is_small and like.strides == np.empty(like.shape, like.dtype).strides
        if is_usual and isinstance(consistency, PairConsistencyCheck) and name in PAIR_ROUTINES:
            return PAIR_ROUTINES[name](consistency.swapper(call, like), call, like, self._mesh.rank)
        return partial(getattr(self, name), call)

    def barrier(self, call: CallSignature, _: Array) -> None:
        self._consistency.check(call)

    def allreduce(self, call: CallSignature, a: Array) -> None:
        if a.nbytes <= SMALL_BYTES:
            self._consistency.reduce(call, a, a)
            return
        self._consistency.check(call)
        flat = a.ravel()
        self._large.allreduce(flat, call.combine)
        _write_back(flat, a)

    def reduce(self, call: CallSignature, a: Array) -> None:
        if a.nbytes <= SMALL_BYTES:
            self._consistency.reduce(call, a, a if call.writes else None)
            return
        self._consistency.check(call)
        flat = a.ravel()
        self._large.reduce(flat, call.combine, call.root)
        if call.writes:
            _write_back(flat, a)

    def broadcast(self, call: CallSignature, a: Array) -> None:
        if a.nbytes <= SMALL_BYTES:
            self._consistency.broadcast(call, a)
            return
        self._consistency.check(call)
        flat = a.ravel()
        self._mesh.broadcast(flat, call.root)
        if call.writes:
            _write_back(flat, a)

    def allgather(self, call: CallSignature, a: Array) -> Array:
        size = self._mesh.size
        if a.nbytes * size <= SMALL_BYTES:
            return self._consistency.allgather(call, a)
        self._consistency.check(call)
        out = np.empty((size, *a.shape), a.dtype)
        self._large.allgather(a.ravel(), list(out.reshape(size, -1)))
        return out

    def allgatherv(self, call: CallSignature, a: Array) -> tuple[Array, list[int]]:
        lengths: list[int] = self._consistency.allgather(call, np.array(len(a))).tolist()
        out = np.empty((sum(lengths), *a.shape[1:]), a.dtype)
        row = math.prod(a.shape[1:])
        bounds = [rows * row for rows in accumulate(lengths, initial=0)]
        self._large.allgather(a.ravel(), split_at(out.ravel(), bounds))
        return out, lengths

    def reduce_scatter(self, call: CallSignature, a: Array) -> Array:
        rank, size = self._mesh.rank, self._mesh.size
        start, stop = split_point(len(a), size, rank), split_point(len(a), size, rank + 1)
        if a.nbytes <= SMALL_BYTES:
            total = np.empty(a.shape, a.dtype)
            self._consistency.reduce(call, a, total)
            return total[start:stop]
        self._consistency.check(call)
        out = np.empty((stop - start, *a.shape[1:]), a.dtype)
        bounds = [split_point(len(a), size, part) * (a.size // len(a)) for part in range(size + 1)]
        self._large.reduce_scatter(a.ravel(), bounds, out.ravel(), call.combine)
        return out


def _write_back(flat: Array, a: Array) -> None:
    if not a.flags.c_contiguous:  # then `ravel` made a copy
        a[...] = flat.reshape(a.shape)
