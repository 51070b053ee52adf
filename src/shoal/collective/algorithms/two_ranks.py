"""Fast paths for small collectives between two ranks of one host, each for one shape and dtype.

They send the same messages as the general path, `PairConsistencyCheck`, so the two ranks may take
different paths. At these sizes the time goes to Python's calls and look-ups, and here there are as
few as can be.
"""

from collections.abc import Callable

import numpy as np

from shoal.collective.algorithms.consistency_check import Routine
from shoal.collective.algorithms.large_messages import split_point
from shoal.collective.arguments import CallSignature
from shoal.collective.transport.base import Array, Swap


def _allreduce(swap: Swap, call: CallSignature, like: Array, rank: int) -> Routine:
    combine = call.combine

    def allreduce(a: Array) -> None:
        first, second = swap(a, True)
        combine(first, second, out=a)

    return allreduce


def _broadcast(swap: Swap, call: CallSignature, like: Array, rank: int) -> Routine:
    root = call.root

    def send(a: Array) -> None:
        swap(a, True)

    def receive(a: Array) -> None:
        a[...] = swap(a, False)[root]

    return send if rank == root else receive


def _allgather(swap: Swap, call: CallSignature, like: Array, rank: int) -> Routine:
    shape, dtype = (2, *like.shape), like.dtype

    def allgather(a: Array) -> Array:
        out = np.empty(shape, dtype)
        out[0], out[1] = swap(a, True)
        return out

    return allgather


def _reduce_scatter(swap: Swap, call: CallSignature, like: Array, rank: int) -> Routine:
    part = slice(split_point(len(like), 2, rank), split_point(len(like), 2, rank + 1))
    combine, shape, dtype = call.combine, like[part].shape, like.dtype

    def reduce_scatter(a: Array) -> Array:
        out = np.empty(shape, dtype)
        first, second = swap(a, True)
        combine(first[part], second[part], out=out)
        return out

    return reduce_scatter


PAIR_ROUTINES: dict[str, Callable[[Swap, CallSignature, Array, int], Routine]] = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
}
