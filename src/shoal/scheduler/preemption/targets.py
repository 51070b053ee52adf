"""Preemption targets: how much one round may take from each leaf queue."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from shoal.resources import KINDS, NOTHING, Resources
from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.ideal_allocation import IdealAllocation
from shoal.scheduler.preemption.snapshot import LeafKey, QueueSnapshot


class Selector(Enum):
    """A rule for computing preemption targets. All but SURPLUS are YARN's candidate selectors."""

    RESERVED = auto()  # clears one node for a large worker, with no termination factor
    MAIN = auto()  # YARN's FIFO selector: takes queues down to their ideal allocations
    BALANCE = auto()  # evens out queues that all have their guarantees
    # YARN counts free resources that are too scattered to use, and so can leave a job pending for
    # ever. This selector takes what the job really needs, from queues above their guarantees.
    SURPLUS = auto()


def selectors(settings: Preemption) -> list[Selector]:
    """Return the YARN selectors that the settings enable, in the order in which they run."""
    first = [Selector.RESERVED] if settings.select_for_reservations else []
    return [*first, Selector.MAIN, *([Selector.BALANCE] if settings.balance else [])]


def grace_of(selector: Selector, settings: Preemption) -> float:
    return settings.balance_grace if selector is Selector.BALANCE else settings.grace


@dataclass
class PreemptionTargets:
    """Each leaf queue's ideal allocation, and the amount to preempt from it (its target)."""

    ideals: dict[LeafKey, Resources]
    targets: dict[LeafKey, Resources]


def compute_targets(
    roots: Mapping[str, QueueSnapshot], settings: Preemption, selector: Selector, budget: Resources
) -> PreemptionTargets:
    """Return each leaf queue's ideal allocation, and how much to preempt from it by `selector`.

    `roots` maps a node label to its root queue. Each resource is divided separately. `budget` is
    the most that the round may still preempt.
    """
    ideals: dict[LeafKey, list[int]] = defaultdict(lambda: list(NOTHING))
    targets: dict[LeafKey, list[int]] = defaultdict(lambda: list(NOTHING))
    factor = 1.0 if selector is Selector.RESERVED else settings.natural_termination_factor
    for label, root in roots.items():
        kinds = [kind for kind in KINDS if root.guaranteed[kind]]
        # Rounded to nearest, the last GPU that is owed would never be taken.
        rounding: Callable[[float], int] = _round_up if len(kinds) > 1 else _round_nearest
        for kind in kinds:
            ideal = _ideals(root, kind, rounding, selector)
            for leaf, excess in _excesses(root, kind, ideal, budget[kind]):
                key = leaf.queue.path, label
                ideals[key][kind] = ideal[leaf]
                is_over = leaf.used[kind] > leaf.guaranteed[kind] * (1 + settings.dead_zone)
                if is_over and not leaf.queue.protected:
                    targets[key][kind] = rounding(excess * factor)
    return PreemptionTargets(
        *({k: Resources(*v) for k, v in found.items()} for found in (ideals, targets))
    )


def _ideals(
    root: QueueSnapshot, kind: int, rounding: Callable[[float], int], selector: Selector
) -> dict[QueueSnapshot, int]:
    if selector is Selector.SURPLUS:
        return {snapshot: snapshot.guaranteed[kind] for snapshot in _descendants(root)}
    reserved, balance = selector is Selector.RESERVED, selector is Selector.BALANCE
    return IdealAllocation(root, kind, rounding, reserved=reserved, balance=balance).by_queue


def _excesses(
    parent: QueueSnapshot, kind: int, ideal: dict[QueueSnapshot, int], budget: int
) -> Iterator[tuple[QueueSnapshot, int]]:
    """Yield each leaf queue with the amount of one resource that it uses above what it may keep.

    If siblings together exceed the budget, their amounts are scaled down in proportion.
    """
    need = sum(max(0, child.used[kind] - ideal[child]) for child in parent.children)
    for child in parent.children:
        if child.children:
            yield from _excesses(child, kind, ideal, budget)
        else:
            used = child.used[kind]
            keep = max(ideal[child], min(used + child.pending[kind], child.guaranteed[kind]))
            excess = max(0, used - keep)
            yield child, excess * budget // need if need > budget else excess


def _descendants(snapshot: QueueSnapshot) -> Iterator[QueueSnapshot]:
    for child in snapshot.children:
        yield child
        yield from _descendants(child)


def _round_nearest(amount: float) -> int:
    return math.floor(amount + 0.5)


def _round_up(amount: float) -> int:
    return math.ceil(amount - 1e-9)
