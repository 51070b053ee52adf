"""Reduction of partitions' results in one fixed order, whichever ranks own the partitions.

The fixed order makes floating-point sums bitwise reproducible for any number of ranks. Partitions 0
to n - 1 are the leaves of a binary tree in which every range splits in the middle, so its shape
depends on n alone. A rank first combines the whole subtrees that it owns. Each range above those is
combined by the owner of its first partition, to whom the right half is sent. All ranks take their
steps in the same bottom-up order, so blocking transfers cannot deadlock.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import Mesh


class PartitionRange(NamedTuple):
    """The data partitions in `range(start, stop)`: a node of the reduction tree."""

    start: int
    stop: int

    def halves(self) -> tuple["PartitionRange", "PartitionRange"]:
        middle = (self.start + self.stop + 1) // 2
        return PartitionRange(self.start, middle), PartitionRange(middle, self.stop)


class CombineStep(NamedTuple):
    """One step of a reduction, which combines the subtotals of two adjacent ranges of partitions.

    The ranges begin at `left` and `right`. Rank `sender` has the right subtotal. Rank `receiver`
    has the left one, and keeps the result.
    """

    left: int
    right: int
    receiver: int
    sender: int


class ReductionPlan(NamedTuple):
    """One rank's part in a reduction: the subtrees that it owns whole, and the steps it joins.

    The result ends up on rank `root`.
    """

    subtrees: list[PartitionRange]
    steps: list[CombineStep]
    root: int


def plan_reduction(owners: Sequence[int], rank: int) -> ReductionPlan:
    """Return the plan of `rank` for a reduction. `owners[i]` is the rank with partition i."""
    plan = ReductionPlan([], [], owners[0])

    def visit(span: PartitionRange) -> None:
        receiver = owners[span.start]
        if all(owners[part] == receiver for part in range(*span)):
            if receiver == rank:
                plan.subtrees.append(span)
            return
        left, right = span.halves()
        visit(left)
        visit(right)
        if rank in (receiver, owners[right.start]):
            plan.steps.append(CombineStep(left.start, right.start, receiver, owners[right.start]))

    visit(PartitionRange(0, len(owners)))
    return plan


def reduce_across(
    mesh: Mesh,
    plan: ReductionPlan,
    subtotals: Mapping[int, Array],
    total: Array | None,
    combine: Combine,
    chunk_bytes: int,
    finish: Callable[[Array], None] | None = None,
) -> None:
    """Combine the ranks' `subtotals` by `plan`, a chunk at a time, into `total` on the root.

    `subtotals` are flat arrays of one size and type, keyed by the start of each of this rank's
    subtrees, and stay unchanged. `finish` is given each chunk of the total while that is still in
    the cache.
    """
    rank, sample = mesh.rank, next(iter(subtotals.values()))
    length = min(len(sample), max(1, chunk_bytes // sample.itemsize))
    kept = {step.left for step in plan.steps if step.receiver == rank and step.left}
    scratch = {start: np.empty(length, sample.dtype) for start in kept}
    for begin in range(0, len(sample), length or 1):
        end = min(begin + length, len(sample))
        pieces = {start: subtotal[begin:end] for start, subtotal in subtotals.items()}
        for left, right, receiver, sender in plan.steps:
            if receiver != rank:
                mesh.send(receiver, pieces[right])
                continue
            out = scratch[left][: end - begin] if left or total is None else total[begin:end]
            if sender == rank:
                combine(pieces[left], pieces[right], out=out)
            else:
                mesh.recv_combine(sender, pieces[left], out, combine)
            pieces[left] = out
        if finish is not None and total is not None:
            finish(total[begin:end])
