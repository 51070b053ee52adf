"""Choosing victims within a quota and the round's budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.snapshot import Candidate, Cost, LeafKey, WorkerSnapshot
from shoal.scheduler.preemption.targets import PreemptionTargets

Rule = Callable[[Candidate], bool]

_LOOKS_PER_MOVE = 5


class VictimSelection:
    """What a round has picked so far. Any pick can be put back.

    `on_change` hears of each slot that is picked (1) or put back (-1).
    """

    def __init__(
        self,
        cluster: Resources,
        settings: Preemption,
        on_change: Callable[[WorkerSnapshot, int], None] = lambda slot, sign: None,
    ) -> None:
        part = settings.total_per_round
        self.budget = Resources._make([math.floor(n * part + 1e-9) for n in cluster])
        self.picks: dict[Candidate, list[WorkerSnapshot]] = {}
        self.looks = 0  # the work done, in candidates looked at
        self._serials: set[int] = set()
        self._taken: dict[LeafKey, Resources] = defaultdict(Resources)
        self._picks_of: dict[str, int] = defaultdict(int)
        self._on_change = on_change

    def rest_of(self, candidate: Candidate) -> list[WorkerSnapshot]:
        return [slot for slot in candidate.slots if slot.serial not in self._serials]

    def size_of(self, candidate: Candidate) -> Resources:
        return candidate.slots[0].size.times(len(self.rest_of(candidate)))

    def is_open(self, candidate: Candidate) -> bool:
        if candidate.cost is Cost.SHRINK and self._picks_of[candidate.job] >= candidate.spare:
            return False
        size = self.size_of(candidate)
        return any(size) and size.fits_in(self.budget)

    def take(self, candidate: Candidate) -> None:
        self.picks[candidate] = slots = self.rest_of(candidate)
        self._serials.update([slot.serial for slot in slots])
        self._count(candidate, slots, 1)

    def put_back(self, candidate: Candidate) -> None:
        slots = self.picks.pop(candidate)
        self._serials.difference_update([slot.serial for slot in slots])
        self._count(candidate, slots, -1)

    def within(self, quota: PreemptionTargets, entirely: bool = False) -> Rule:
        """A pick must lower a resource that is still owed. Unless `entirely`, it may overshoot."""

        def allows(candidate: Candidate) -> bool:
            if (target := quota.targets.get(candidate.leaf)) is None:
                return False
            taken, size = self._taken[candidate.leaf], candidate.slots[0].size
            if not (
                (size[0] and taken[0] < target[0])
                or (size[1] and taken[1] < target[1])
                or (size[2] and taken[2] < target[2])
            ):
                return False
            size = self.size_of(candidate)
            if entirely and any(size[at] > target[at] - taken[at] for at in range(3) if target[at]):
                return False
            return any(size)

        return allows

    def _count(self, candidate: Candidate, slots: list[WorkerSnapshot], sign: int) -> None:
        self._picks_of[candidate.job] += sign
        self.looks += _LOOKS_PER_MOVE * len(slots)
        for slot in slots:
            self.budget = self.budget.plus(slot.size, -sign)
            self._taken[slot.leaf] = self._taken[slot.leaf].plus(slot.size, sign)
            self._on_change(slot, sign)


def pick(
    tally: VictimSelection,
    candidates: Iterable[Candidate],
    rule: Rule,
    is_enough: Callable[[], bool],
) -> list[Candidate]:
    """Take, in order, those that the rule allows, until it is enough."""
    picked: list[Candidate] = []
    if not is_enough():
        for candidate in candidates:
            tally.looks += 1
            if rule(candidate) and tally.is_open(candidate):
                tally.take(candidate)
                picked.append(candidate)
                if is_enough():
                    break
    return picked


def clear_nodes(
    tally: VictimSelection,
    candidates: Mapping[str, list[Candidate]],
    rule: Rule,
    goal: Callable[[str], Callable[[], bool]],
    is_enough: Callable[[], bool],
) -> list[Candidate]:
    """Reach each node's goal or take nothing there, beginning where that costs least.

    `candidates` is keyed by node. `goal(node)` sets a goal from the node's present state.
    """

    def clear(node: str) -> list[Candidate]:
        is_reached = goal(node)
        picked = pick(tally, candidates[node], rule, is_reached)
        if is_reached():
            return picked
        put_back(tally, picked)
        return []

    costs: dict[str, tuple[Cost, Resources]] = {}
    for node in candidates:
        if picked := clear(node):
            size = NOTHING
            for slot in (slot for candidate in picked for slot in tally.picks[candidate]):
                size = size.plus(slot.size)
            costs[node] = max(candidate.cost for candidate in picked), size
            put_back(tally, picked)
    cleared: list[Candidate] = []
    for node in sorted(costs, key=costs.__getitem__):
        if is_enough():
            break
        cleared += clear(node)
    return cleared


def put_back(tally: VictimSelection, picked: list[Candidate]) -> None:
    for candidate in reversed(picked):
        tally.put_back(candidate)
