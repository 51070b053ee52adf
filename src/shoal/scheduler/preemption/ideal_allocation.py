"""What each queue should have of one resource, by the rules of YARN's proportional policy."""

import heapq
from collections.abc import Callable

from shoal.scheduler.preemption.snapshot import QueueSnapshot


class IdealAllocation:
    """Shares out `resource`, an index into Resources, from the root down.

    `reserved` counts reserved requests as demand. Unless `balance`, a leaf is offered no more than
    its guarantee, or what it has.
    """

    def __init__(
        self,
        root: QueueSnapshot,
        resource: int,
        rounding: Callable[[float], int],
        *,
        reserved: bool,
        balance: bool,
    ) -> None:
        self._at, self._round = resource, rounding
        self._reserved, self._balance = reserved, balance
        self._untouchable: dict[QueueSnapshot, int] = {}
        self.of: dict[QueueSnapshot, int] = {root: root.guaranteed[resource]}
        self._find_protected(root)
        self._share_out(root)

    def _find_protected(self, usage: QueueSnapshot) -> int:
        """Note the part of its excess that cannot be taken, and return the part that can."""
        extra = max(0, usage.used[self._at] - usage.guaranteed[self._at])
        if usage.children:
            exposed = min(extra, sum(self._find_protected(child) for child in usage.children))
        else:
            exposed = 0 if usage.queue.protected else extra
        self._untouchable[usage] = extra - exposed
        return exposed

    def _share_out(self, parent: QueueSnapshot) -> None:
        self.of.update(dict.fromkeys(parent.children, 0))
        owners = [child for child in parent.children if child.guaranteed[self._at]]
        others = [child for child in parent.children if not child.guaranteed[self._at]]
        partition = self._deal(parent, owners, self.of[parent])
        if partition > 0:
            self._deal(parent, others, partition)
        for child in parent.children:
            self._share_out(child)

    def _deal(self, parent: QueueSnapshot, group: list[QueueSnapshot], partition: int) -> int:
        at, ideal = self._at, self.of
        for usage in group:
            floor = usage.guaranteed[at] + self._untouchable[usage]
            ideal[usage] = floor if usage.used[at] > usage.guaranteed[at] else usage.used[at]
            partition -= ideal[usage]
        hungry = [
            (self._rank(parent, usage), index, usage)
            for index, usage in enumerate(group)
            if ideal[usage] < usage.used[at] + usage.pending[at]
        ]
        heapq.heapify(hungry)
        weights = sum(usage.guaranteed[at] or 1 for *_, usage in hungry)
        while hungry and partition > 0:
            served = [heapq.heappop(hungry)]
            while hungry and hungry[0][0] == served[0][0]:
                served.append(heapq.heappop(hungry))
            pool_before, weights_before = partition, weights
            for _, index, usage in served:
                weight = usage.guaranteed[at] or 1
                offer = min(self._round(pool_before * weight / weights_before), partition)
                if accepted := max(0, min(offer, self._ceiling(usage) - ideal[usage])):
                    ideal[usage] += accepted
                    partition -= accepted
                    heapq.heappush(hungry, (self._rank(parent, usage), index, usage))
                else:
                    weights -= weight
        return partition

    def _ceiling(self, usage: QueueSnapshot) -> int:
        at = self._at
        demand = usage.pending if self._reserved else usage.unreserved
        ceiling = min(usage.maximum[at], usage.used[at] + demand[at])
        if usage.children or self._balance:
            return ceiling
        return min(ceiling, max(usage.used[at], usage.guaranteed[at]))

    def _rank(self, parent: QueueSnapshot, usage: QueueSnapshot) -> tuple[float, ...]:
        guaranteed = usage.guaranteed[self._at]
        ratio = self.of[usage] / guaranteed if guaranteed else 0.0
        if parent.queue.children_by_priority:
            return ratio >= 1, -usage.queue.priority, ratio
        return (ratio,)
