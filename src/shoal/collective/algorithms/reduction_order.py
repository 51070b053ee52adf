"""Reduction of partitions' results in one fixed order, whichever ranks own the partitions.

The fixed order makes floating-point sums bitwise reproducible for any number of ranks. Partitions 0
to n - 1 are the leaves of a binary tree in which every range splits in the middle, so its shape
depends on n alone. A rank first combines the whole subtrees that it owns. Large arrays are then
finished by `tree_allreduce.py`. Other values follow a plan, in which each range above the subtrees
is combined by the owner of its first partition, to whom the right half is sent. All ranks take
their steps in the same bottom-up order, so blocking transfers cannot deadlock.
"""

from collections.abc import Sequence
from typing import NamedTuple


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


def whole_subtrees(owners: Sequence[int]) -> list[PartitionRange]:
    """Return, from left to right, the largest subtrees whose partitions have one owner."""

    def visit(span: PartitionRange) -> list[PartitionRange]:
        if all(owners[part] == owners[span.start] for part in range(*span)):
            return [span]
        return [subtree for half in span.halves() for subtree in visit(half)]

    return visit(PartitionRange(0, len(owners)))
