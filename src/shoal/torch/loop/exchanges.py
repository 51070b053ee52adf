"""The two kinds of work that a step shares out: a map, and a backward pass over its batches.

Each has the `work` and `combine` that `Call.exchange` takes, and keeps what this worker has done.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shoal.collective.algorithms.reduction_order import PartitionRange, plan_reduction
from shoal.torch.loop.gradient_sums import GradientSum
from shoal.torch.loop.gradients import PartialSums
from shoal.torch.loop.overlap import Overlap
from shoal.torch.loop.reduction import Reduction
from shoal.torch.state.state_dict import pack
from shoal.training.state.packing import Packed, decode_layout
from shoal.training.worker_group import WorkerGroup


def owners_for(group: WorkerGroup, count: int) -> Sequence[int]:
    """Return the rank that runs each of a step's batches, of which a short step has fewer."""
    owners = group.owners
    if count == len(owners):
        return owners
    return [owners[index * len(owners) // count] for index in range(count)]


class MapExchange:
    """Tasks whose plain values every worker gets, in order.

    They are dealt out in turn from the leader on, or like a step's batches if `follows_batches`.
    """

    def __init__(self, topic: str, count: int, *, follows_batches: bool) -> None:
        self.values: dict[int, Any] = {}
        self.share: list[int] = []  # the tasks that this worker is to do
        self._topic, self._count, self._follows_batches = topic, count, follows_batches

    def work(self, group: WorkerGroup) -> Iterator[int]:
        rank, size, done = group.mesh.rank, group.mesh.size, set(self.values)
        if group.is_provisional:  # the survivors of a failure keep what they had done
            reports = all_gather(group, self._topic, np.array(list(done), np.int64))
            done = {index for report in reports for index in report.tolist()}
        missing = [index for index in range(self._count) if index not in done]
        if self._follows_batches:
            owners = owners_for(group, self._count)
            self.share = [index for index in missing if owners[index] == rank]
        else:
            self.share = missing[(rank - group.leader) % size :: size]
        yield from self.share

    def combine(self, group: WorkerGroup) -> tuple[list[Any], bool]:
        reports = all_gather(group, self._topic, (self.values, group.wants_pause()))
        values = {index: value for theirs, _ in reports for index, value in theirs.items()}
        return [values[index] for index in range(self._count)], any(pause for _, pause in reports)


class PassResult(NamedTuple):
    """What a backward pass leaves in every worker."""

    gradients: GradientSum
    values: list[Any]  # the plain value that each batch recorded, or None
    buffers: list[dict[str, Any]]  # what the first batch did to each module's buffers


class PassExchange:
    """The backward passes of a step's batches, whose gradients are summed."""

    def __init__(
        self, topic: str, number: int, count: int, sums: PartialSums, reduction: Reduction
    ) -> None:
        self.values: dict[int, Any] = {}
        self.buffers: list[dict[str, Any]] | None = None
        self._topic, self._number, self._count = topic, number, count
        self._sums, self._reduction = sums, reduction
        self._overlap: Overlap | None = None
        sums.clear()

    def work(self, group: WorkerGroup) -> Iterator[int]:
        owners, subtrees = self._share(group)
        self._overlap = self._reduction.begin(group, self._number, self._topic, owners, subtrees)
        partitions = self._sums.run(subtrees)
        yield from self._overlap.watch(partitions) if self._overlap else partitions

    def combine(self, group: WorkerGroup) -> tuple[PassResult, bool]:
        sums, overlap, self._overlap = self._sums, self._overlap, None
        ours = {
            "values": self.values,
            "buffers": self.buffers,
            "dense": np.fromiter(sums.dense, np.int32),
            "rows": {index: rows.numpy() for index, rows in sums.rows.items()},
            "stale": np.array(overlap.finish() if overlap else [], np.int32),
            "pause": group.wants_pause(),
        }
        reports = all_gather(group, self._topic, ours)
        values = {index: x for report in reports for index, x in report["values"].items()}
        dense = {index for report in reports for index in report["dense"].tolist()}
        rows: dict[int, torch.Tensor] = {}
        for index, mask in (item for report in reports for item in report["rows"].items()):
            if index not in dense:
                rows[index] = torch.from_numpy(mask) | rows.get(index, False)
        stale = {index for report in reports for index in report["stale"].tolist()}
        known = {i: x for i, x in overlap.totals.items() if i not in stale} if overlap else {}
        used = sorted(dense | rows.keys())
        total = self._reduction.run(group, self._number, *self._share(group), used, known)
        result = PassResult(
            GradientSum(sums.parameters, total, rows),
            [values.get(index) for index in range(self._count)],
            next(report["buffers"] for report in reports if report["buffers"] is not None),
        )
        return result, any(report["pause"] for report in reports)

    def _share(self, group: WorkerGroup) -> tuple[Sequence[int], list[PartitionRange]]:
        """Return the rank that runs each batch, and this worker's subtrees of them."""
        owners = owners_for(group, self._count)
        plan = group.plan if owners is group.owners else plan_reduction(owners, group.mesh.rank)
        return owners, plan.subtrees


def all_gather(group: WorkerGroup, topic: str, plain: Any) -> list[Any]:
    """Return every worker's plain value."""
    if group.mesh.size == 1:
        return [plain]
    packed = pack(plain, "a value that the workers share")
    layout = packed.layout.encoded
    message = b"".join([len(layout).to_bytes(8), layout, packed.buffer.data])
    return [_unpacked(theirs) for theirs in group.all_gather(topic, message)]


def _unpacked(message: memoryview) -> Any:
    start = 8 + int.from_bytes(message[:8])
    packed = Packed(decode_layout(bytes(message[8:start])))
    packed.buffer.data[:] = message[start:]
    return packed.unpack(writable=True)
