"""Adds up the workers' partial sums of gradients, and gives every worker the total."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch

from shoal.collective.algorithms.reduction_order import ReductionPlan, reduce_across
from shoal.collective.transport.base import Array
from shoal.torch.loop.gradient_sums import in_memory_order
from shoal.torch.loop.gradients import Gradients, PartialSums, reals, summed_as
from shoal.training.map_reduce import DEFAULT_CHUNK_BYTES, unify_nans
from shoal.training.state import pytree
from shoal.training.state.packing import BufferPool, layout_of
from shoal.training.worker_group import WorkerGroup

# As torch aligns a tensor of its own, so that no kernel can round differently for the total.
_ALIGNMENT = 64
_SMALL_BYTES = 128 << 10  # smaller gradients are sent together


class Reduction:
    """The reduction between workers. It leaves their partial sums as they are."""

    def __init__(self, sums: PartialSums) -> None:
        self._sums = sums
        self._dtypes = [summed_as(p.dtype) for p in sums.parameters]
        sizes = zip(sums.parameters, self._dtypes, strict=True)
        self._nbytes = [p.numel() * dtype.itemsize for p, dtype in sizes]
        self._pool, self._capacity = BufferPool(), 0

    def release(self) -> None:
        self._pool = BufferPool()

    def run(self, group: WorkerGroup, plan: ReductionPlan, used: list[int]) -> Gradients:
        """Return the total of the parameters in `used`, which all workers pass alike."""
        subtotals = {span.start: self._sums.subtotals[span] for span in plan.subtrees}
        if group.mesh.size == 1:
            unify_nans(*(in_memory_order(x).numpy() for x in subtotals[0].values() if x.is_cpu))
            return subtotals[0]
        buckets, offsets, end = list(self._buckets(used)), {}, 0
        for index in (index for bucket in buckets for index in bucket):
            offsets[index], end = end, end - self._nbytes[index] // -_ALIGNMENT * _ALIGNMENT
        self._capacity = max(self._capacity, end)
        memory = self._pool.take(layout_of((pytree.ARRAY, "uint8", (self._capacity,)))).buffer[:end]
        raw = torch.from_numpy(memory)
        for bucket in buckets if subtotals else ():
            places = {index: offsets[index] - offsets[bucket[0]] for index in bucket}
            span = raw[offsets[bucket[0]] : offsets[bucket[-1]] + self._nbytes[bucket[-1]]]
            total = reals(span.view(self._dtypes[bucket[0]])).flatten()
            parts = {first: self._flat(sums, places, total) for first, sums in subtotals.items()}
            out = total.numpy() if group.mesh.rank == plan.root else None
            if plan.steps:
                reduce_across(group.mesh, plan, parts, out, np.add, DEFAULT_CHUNK_BYTES, unify_nans)
            else:  # this worker ran every batch
                total.numpy()[...] = parts[0]
                unify_nans(total.numpy())
        group.mesh.broadcast(memory, plan.root)
        return {index: self._view(raw, offset, index) for index, offset in offsets.items()}

    def _buckets(self, used: list[int]) -> Iterator[list[int]]:
        """Yield each large parameter alone, and the small ones of each dtype together."""
        small = [index for index in used if self._nbytes[index] < _SMALL_BYTES]
        small.sort(key=lambda index: str(self._dtypes[index]))
        yield from (list(alike) for _, alike in groupby(small, self._dtypes.__getitem__))
        yield from ([index] for index in used if self._nbytes[index] >= _SMALL_BYTES)

    def _flat(self, sums: Gradients, places: dict[int, int], like: torch.Tensor) -> Array:
        """Return a bucket's gradients in host memory, each at its byte offset in `places`."""
        held = {i: reals(in_memory_order(sums[i])).flatten() for i in places if i in sums}
        if len(places) == len(held) == 1:
            return held.popitem()[1].cpu().numpy()
        # Adding -0.0 changes no bit, so it is the same as adding nothing. 0.0 is not.
        flat = torch.full_like(like, -0.0)
        for index, gradient in held.items():
            flat.narrow(0, places[index] // like.itemsize, len(gradient)).copy_(gradient)
        return flat.numpy()

    def _view(self, raw: torch.Tensor, offset: int, index: int) -> torch.Tensor:
        flat = raw[offset : offset + self._nbytes[index]].view(self._dtypes[index])
        return flat.as_strided(self._sums.parameters[index].shape, self._sums.strides[index])
