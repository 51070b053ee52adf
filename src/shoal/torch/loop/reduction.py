"""Adds up the workers' partial sums of gradients, and gives every worker the total."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.torch.loop.buckets import Bucket, make_buckets
from shoal.torch.loop.gradient_sums import in_memory_order
from shoal.torch.loop.gradients import Gradients, PartialSums, reals
from shoal.torch.loop.overlap import Overlap
from shoal.torch.loop.planes import Plane, plane_for
from shoal.torch.loop.planes.base import unify_nans_on_device
from shoal.training.map_reduce import unify_nans
from shoal.training.worker_group import WorkerGroup


@dataclass
class _PassHistory:
    """What one of a step's passes did in the previous step, and so is likely to do again."""

    used: list[int] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)
    late: set[int] = field(default_factory=set)


class Reduction:
    """The reduction between workers. It leaves their partial sums as they are."""

    _plane: Plane

    def __init__(self, sums: PartialSums) -> None:
        self._sums = sums
        self._group: WorkerGroup | None = None
        self._passes: dict[int, _PassHistory] = {}  # in this group, so alike in all its workers

    def begin(
        self,
        group: WorkerGroup,
        number: int,
        topic: str,
        owners: Sequence[int],
        subtrees: Sequence[PartitionRange],
    ) -> Overlap | None:
        """Start to reduce the step's exchange `number` during its backward pass, if that pays."""
        history = self._passes.get(number) if group is self._group else None
        if history is None or not self._plane.overlaps or group.is_provisional:
            return None
        reduce = partial(self._reduce, owners)
        return Overlap(
            group, topic, self._plane, self._sums, subtrees, history.buckets, history.late, reduce
        )

    def run(
        self,
        group: WorkerGroup,
        number: int,
        owners: Sequence[int],
        subtrees: Sequence[PartitionRange],
        used: list[int],
        known: Gradients,
    ) -> Gradients:
        """Return the total of the parameters in `used`, of which those in `known` are reduced."""
        subtotals = {span.start: self._sums.subtotals[span] for span in subtrees}
        if group.mesh.size == 1:
            unify_nans(*(in_memory_order(x).numpy() for x in subtotals[0].values() if x.is_cpu))
            for gradient in (x for x in subtotals[0].values() if not x.is_cpu):
                unify_nans_on_device(reals(gradient))
            return subtotals[0]
        if group is not self._group:
            self._plane, self._passes = plane_for(group, self._sums.parameters), {}
            self._group = group
        plane, history = self._plane, self._passes.setdefault(number, _PassHistory())
        if used != history.used:
            history.used, history.buckets = used, make_buckets(self._sums, used, plane.bucket_bytes)
        totals = {index: known[index] for index in used if index in known}
        rest = history.buckets
        if totals:
            rest = make_buckets(self._sums, set(used) - totals.keys(), plane.bucket_bytes)
        with plane.pipelined():
            for bucket in rest:
                parts = {at: bucket.flat(sums, plane.device) for at, sums in subtotals.items()}
                totals |= self._reduce(owners, bucket, parts)
        return totals

    def _reduce(
        self, owners: Sequence[int], bucket: Bucket, parts: dict[int, torch.Tensor]
    ) -> Gradients:
        total = bucket.empty(self._plane.device)
        self._plane.allreduce(owners, parts, total)
        return {index: bucket.view(total, index) for index in bucket.offsets}
