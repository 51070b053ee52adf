"""Reduction in one fixed order, whoever holds the parts.

The parts 0 to n - 1 are the leaves of a binary tree in which every span splits in the middle, so
its shape depends on n alone. A rank first combines the whole subtrees that it owns. Each span
above those is combined by the owner of its first part, to whom the right half is sent. All ranks
take their steps in the same bottom-up order, so blocking transfers cannot deadlock.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import Mesh


class PartitionRange(NamedTuple):
    start: int
    stop: int

    def halves(self) -> tuple["PartitionRange", "PartitionRange"]:
        middle = (self.start + self.stop + 1) // 2
        return PartitionRange(self.start, middle), PartitionRange(middle, self.stop)


class CombineStep(NamedTuple):
    """Combine the spans that begin at `left` and `right`, held by `keeper` and `giver`."""

    left: int
    right: int
    keeper: int
    giver: int


class ReductionPlan(NamedTuple):
    """One rank's share of a reduction. The result ends up on `root`."""

    subtrees: list[PartitionRange]
    steps: list[CombineStep]
    root: int


def plan_reduction(owners: Sequence[int], rank: int) -> ReductionPlan:
    """`owners` has the rank that holds each part."""
    plan = ReductionPlan([], [], owners[0])

    def visit(span: PartitionRange) -> None:
        keeper = owners[span.start]
        if all(owners[part] == keeper for part in range(*span)):
            if keeper == rank:
                plan.subtrees.append(span)
            return
        left, right = span.halves()
        visit(left)
        visit(right)
        if rank in (keeper, owners[right.start]):
            plan.steps.append(CombineStep(left.start, right.start, keeper, owners[right.start]))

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
    """Finish the tree, a chunk at a time, into `total` on the root. `subtotals` stay unchanged.

    They are flat arrays of one size and type, keyed by the start of each of this rank's subtrees.
    `finish` is given each chunk of the total while that is still in the cache.
    """
    rank, sample = mesh.rank, next(iter(subtotals.values()))
    length = min(len(sample), max(1, chunk_bytes // sample.itemsize))
    kept = {step.left for step in plan.steps if step.keeper == rank and step.left}
    scratch = {start: np.empty(length, sample.dtype) for start in kept}
    for begin in range(0, len(sample), length or 1):
        end = min(begin + length, len(sample))
        pieces = {start: subtotal[begin:end] for start, subtotal in subtotals.items()}
        for left, right, keeper, giver in plan.steps:
            if keeper != rank:
                mesh.send(keeper, pieces[right])
                continue
            out = scratch[left][: end - begin] if left or total is None else total[begin:end]
            if giver == rank:
                combine(pieces[left], pieces[right], out=out)
            else:
                mesh.recv_combine(giver, pieces[left], out, combine)
            pieces[left] = out
        if finish is not None and total is not None:
            finish(total[begin:end])
