"""Each queue's ideal allocation of one resource, by YARN's proportional preemption policy."""

import heapq
from collections.abc import Callable

from shoal.scheduler.preemption.snapshot import QueueSnapshot


class IdealAllocation:
    """The amount of one resource that each queue should have, divided from the root down.

    The result is in `by_queue`. `kind` is one of `resources.KINDS`. With `reserved`, reserved
    requests count as demand. Without `balance`, a leaf gets no more than the larger of its
    guarantee and its usage.
    """

    def __init__(
        self,
        root: QueueSnapshot,
        kind: int,
        rounding: Callable[[float], int],
        *,
        reserved: bool,
        balance: bool,
    ) -> None:
        self._kind, self._round = kind, rounding
        self._reserved, self._balance = reserved, balance
        self._untouchable: dict[QueueSnapshot, int] = {}
        self.by_queue: dict[QueueSnapshot, int] = {root: root.guaranteed[kind]}
        self._find_protected(root)
        self._divide(root)

    def _find_protected(self, snapshot: QueueSnapshot) -> int:
        """Return how much of a queue's usage above its guarantee can be preempted.

        The rest, which protected queues use, is recorded as untouchable.
        """
        extra = max(0, snapshot.used[self._kind] - snapshot.guaranteed[self._kind])
        if snapshot.children:
            preemptable = min(
                extra, sum(self._find_protected(child) for child in snapshot.children)
            )
        else:
            preemptable = 0 if snapshot.queue.protected else extra
        self._untouchable[snapshot] = extra - preemptable
        return preemptable

    def _divide(self, parent: QueueSnapshot) -> None:
        """Divide a queue's ideal among its descendants. Those with a guarantee are served first."""
        self.by_queue.update(dict.fromkeys(parent.children, 0))
        owners = [child for child in parent.children if child.guaranteed[self._kind]]
        others = [child for child in parent.children if not child.guaranteed[self._kind]]
        unassigned = self._distribute(parent, owners, self.by_queue[parent])
        if unassigned > 0:
            self._distribute(parent, others, unassigned)
        for child in parent.children:
            self._divide(child)

    def _distribute(
        self, parent: QueueSnapshot, group: list[QueueSnapshot], unassigned: int
    ) -> int:
        """Hand out `unassigned` among sibling queues, and return what none of them wants.

        The least satisfied queues go first, each in proportion to its guarantee.
        """
        kind, ideal = self._kind, self.by_queue
        for snapshot in group:
            floor = snapshot.guaranteed[kind] + self._untouchable[snapshot]
            ideal[snapshot] = (
                floor if snapshot.used[kind] > snapshot.guaranteed[kind] else snapshot.used[kind]
            )
            unassigned -= ideal[snapshot]
        unsatisfied = [
            (self._rank(parent, snapshot), index, snapshot)
            for index, snapshot in enumerate(group)
            if ideal[snapshot] < snapshot.used[kind] + snapshot.pending[kind]
        ]
        heapq.heapify(unsatisfied)
        weights = sum(snapshot.guaranteed[kind] or 1 for *_, snapshot in unsatisfied)
        while unsatisfied and unassigned > 0:
            served = [heapq.heappop(unsatisfied)]
            while unsatisfied and unsatisfied[0][0] == served[0][0]:
                served.append(heapq.heappop(unsatisfied))
            unassigned_before, weights_before = unassigned, weights
            for _, index, snapshot in served:
                weight = snapshot.guaranteed[kind] or 1
                offer = min(self._round(unassigned_before * weight / weights_before), unassigned)
                if accepted := max(0, min(offer, self._ceiling(snapshot) - ideal[snapshot])):
                    ideal[snapshot] += accepted
                    unassigned -= accepted
                    heapq.heappush(unsatisfied, (self._rank(parent, snapshot), index, snapshot))
                else:
                    weights -= weight
        return unassigned

    def _ceiling(self, snapshot: QueueSnapshot) -> int:
        """Return the most that a queue's ideal may be, given its maximum and its demand."""
        kind = self._kind
        demand = snapshot.pending if self._reserved else snapshot.unreserved
        ceiling = min(snapshot.maximum[kind], snapshot.used[kind] + demand[kind])
        if snapshot.children or self._balance:
            return ceiling
        return min(ceiling, max(snapshot.used[kind], snapshot.guaranteed[kind]))

    def _rank(self, parent: QueueSnapshot, snapshot: QueueSnapshot) -> tuple[float, ...]:
        """Return a queue's sort key among its siblings. The lowest is served first."""
        guaranteed = snapshot.guaranteed[self._kind]
        ratio = self.by_queue[snapshot] / guaranteed if guaranteed else 0.0
        if parent.queue.children_by_priority:
            return ratio >= 1, -snapshot.queue.priority, ratio
        return (ratio,)
