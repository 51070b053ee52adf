"""How much a round may take from each leaf."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from shoal.resources import Resources
from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.ideal_allocation import IdealAllocation
from shoal.scheduler.preemption.snapshot import LeafKey, QueueSnapshot


class Selector(Enum):
    RESERVED = auto()  # clears one node for a large worker, with no termination factor
    MAIN = auto()
    BALANCE = auto()  # evens out queues that all have their guarantees
    # YARN counts free room that is too scattered to use, and so can leave an owner waiting for
    # ever. This takes what the job really needs, from those above their guarantees.
    SURPLUS = auto()


def selectors(settings: Preemption) -> list[Selector]:
    """YARN's, in the order in which they run."""
    first = [Selector.RESERVED] if settings.select_for_reservations else []
    return [*first, Selector.MAIN, *([Selector.BALANCE] if settings.balance else [])]


def grace_of(selector: Selector, settings: Preemption) -> float:
    return settings.balance_grace if selector is Selector.BALANCE else settings.grace


@dataclass
class PreemptionTargets:
    ideals: dict[LeafKey, Resources]
    targets: dict[LeafKey, Resources]


def quota(
    roots: Mapping[str, QueueSnapshot], settings: Preemption, selector: Selector, budget: Resources
) -> PreemptionTargets:
    """`roots` is keyed by label. Each resource is shared out by itself."""
    ideals: dict[LeafKey, list[int]] = defaultdict(lambda: [0, 0, 0])
    targets: dict[LeafKey, list[int]] = defaultdict(lambda: [0, 0, 0])
    factor = 1.0 if selector is Selector.RESERVED else settings.natural_termination_factor
    for label, root in roots.items():
        resources = [at for at in range(3) if root.guaranteed[at]]
        # Rounded to nearest, the last GPU that is owed would never be taken.
        rounding: Callable[[float], int] = _up if len(resources) > 1 else _nearest
        for at in resources:
            ideal = _ideals(root, at, rounding, selector)
            for leaf, excess in _excesses(root, at, ideal, budget[at]):
                key = leaf.queue.path, label
                ideals[key][at] = ideal[leaf]
                is_over = leaf.used[at] > leaf.guaranteed[at] * (1 + settings.dead_zone)
                if is_over and not leaf.queue.protected:
                    targets[key][at] = rounding(excess * factor)
    return PreemptionTargets(
        *({k: Resources(*v) for k, v in found.items()} for found in (ideals, targets))
    )


def _ideals(
    root: QueueSnapshot, at: int, rounding: Callable[[float], int], selector: Selector
) -> dict[QueueSnapshot, int]:
    if selector is Selector.SURPLUS:
        return {usage: usage.guaranteed[at] for usage in _below(root)}
    reserved, balance = selector is Selector.RESERVED, selector is Selector.BALANCE
    return IdealAllocation(root, at, rounding, reserved=reserved, balance=balance).of


def _excesses(
    parent: QueueSnapshot, at: int, ideal: dict[QueueSnapshot, int], budget: int
) -> Iterator[tuple[QueueSnapshot, int]]:
    """Each leaf, with what it has too much. Siblings are scaled down together to the budget."""
    need = sum(max(0, child.used[at] - ideal[child]) for child in parent.children)
    for child in parent.children:
        if child.children:
            yield from _excesses(child, at, ideal, budget)
        else:
            used = child.used[at]
            keep = max(ideal[child], min(used + child.pending[at], child.guaranteed[at]))
            excess = max(0, used - keep)
            yield child, excess * budget // need if need > budget else excess


def _below(usage: QueueSnapshot) -> Iterator[QueueSnapshot]:
    for child in usage.children:
        yield child
        yield from _below(child)


def _nearest(amount: float) -> int:
    return math.floor(amount + 0.5)


def _up(amount: float) -> int:
    return math.ceil(amount - 1e-9)
