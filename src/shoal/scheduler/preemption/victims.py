"""Choosing victims, within each queue's preemption target and the round's budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from shoal.resources import KINDS, NOTHING, Resources
from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.snapshot import Candidate, Cost, LeafKey, WorkerSnapshot
from shoal.scheduler.preemption.targets import PreemptionTargets

Rule = Callable[[Candidate], bool]  # whether a candidate may be preempted

_EFFORT_PER_WORKER = 5  # selecting or deselecting one costs about as much as examining 5 candidates


class VictimSelection:
    """The victims that a round has selected so far, and the budget that is left.

    Any selection can be undone. `on_change` is called for each worker that is selected (with 1) or
    deselected (with -1).
    """

    def __init__(
        self,
        cluster: Resources,
        settings: Preemption,
        on_change: Callable[[WorkerSnapshot, int], None] = lambda worker, sign: None,
    ) -> None:
        part = settings.total_per_round
        self.budget = Resources._make([math.floor(n * part + 1e-9) for n in cluster])
        self.selected: dict[Candidate, list[WorkerSnapshot]] = {}
        self.effort = 0  # the round's work so far, in candidates examined
        self._serials: set[int] = set()
        self._taken: dict[LeafKey, Resources] = defaultdict(Resources)
        self._selected_per_job: dict[str, int] = defaultdict(int)
        self._on_change = on_change

    def unselected_workers(self, candidate: Candidate) -> list[WorkerSnapshot]:
        return [worker for worker in candidate.workers if worker.serial not in self._serials]

    def size_of(self, candidate: Candidate) -> Resources:
        """Return the resources of the candidate's workers that are not selected yet."""
        sizes = [worker.size for worker in self.unselected_workers(candidate)]
        size = candidate.workers[0].size
        # Only workers on whole nodes differ in size, and a product is quicker than a sum.
        return (
            size.times(len(sizes)) if sizes.count(size) == len(sizes) else Resources.total_of(sizes)
        )

    def can_select(self, candidate: Candidate) -> bool:
        """Return whether a candidate fits the budget, and shrinks no job below its minimum."""
        if (
            candidate.cost is Cost.SHRINK
            and self._selected_per_job[candidate.job] >= candidate.spare
        ):
            return False
        size = self.size_of(candidate)
        return any(size) and size.fits_in(self.budget)

    def select(self, candidate: Candidate) -> None:
        self.selected[candidate] = workers = self.unselected_workers(candidate)
        self._serials.update([worker.serial for worker in workers])
        self._count(candidate, workers, 1)

    def deselect(self, candidate: Candidate) -> None:
        workers = self.selected.pop(candidate)
        self._serials.difference_update([worker.serial for worker in workers])
        self._count(candidate, workers, -1)

    def target_rule(self, targets: PreemptionTargets, entirely: bool = False) -> Rule:
        """Return a rule that allows a candidate if it frees a resource that its queue still owes.

        A candidate may overshoot its queue's preemption target, unless `entirely` is set.
        """

        def allows(candidate: Candidate) -> bool:
            if (target := targets.targets.get(candidate.leaf)) is None:
                return False
            taken, size = self._taken[candidate.leaf], candidate.workers[0].size
            if not size.any_below(taken, target):
                return False
            size = self.size_of(candidate)
            if entirely and any(
                size[kind] > target[kind] - taken[kind] for kind in KINDS if target[kind]
            ):
                return False
            return any(size)

        return allows

    def _count(self, candidate: Candidate, workers: list[WorkerSnapshot], sign: int) -> None:
        self._selected_per_job[candidate.job] += sign
        self.effort += _EFFORT_PER_WORKER * len(workers)
        for worker in workers:
            self.budget = self.budget.plus(worker.size, -sign)
            self._taken[worker.leaf] = self._taken[worker.leaf].plus(worker.size, sign)
            self._on_change(worker, sign)


def select_victims(
    selection: VictimSelection,
    candidates: Iterable[Candidate],
    rule: Rule,
    is_enough: Callable[[], bool],
) -> list[Candidate]:
    """Select, in order, the candidates that `rule` allows until `is_enough()`, and return them."""
    chosen: list[Candidate] = []
    if not is_enough():
        for candidate in candidates:
            selection.effort += 1
            if rule(candidate) and selection.can_select(candidate):
                selection.select(candidate)
                chosen.append(candidate)
                if is_enough():
                    break
    return chosen


def clear_nodes(
    selection: VictimSelection,
    candidates: Mapping[str, list[Candidate]],
    rule: Rule,
    goal: Callable[[str], Callable[[], bool]],
    is_enough: Callable[[], bool],
) -> list[Candidate]:
    """Select victims node by node, the cheapest node first, until `is_enough()`, and return them.

    `candidates` is keyed by node. `goal(node)` returns a test of whether enough has been freed on
    the node since that call. Nothing is selected on a node whose goal cannot be reached.
    """

    def clear(node: str) -> list[Candidate]:
        is_reached = goal(node)
        chosen = select_victims(selection, candidates[node], rule, is_reached)
        if is_reached():
            return chosen
        deselect_all(selection, chosen)
        return []

    costs: dict[str, tuple[Cost, Resources]] = {}
    for node in candidates:
        if chosen := clear(node):
            size = NOTHING
            for worker in (
                worker for candidate in chosen for worker in selection.selected[candidate]
            ):
                size = size.plus(worker.size)
            costs[node] = max(candidate.cost for candidate in chosen), size
            deselect_all(selection, chosen)
    cleared: list[Candidate] = []
    for node in sorted(costs, key=costs.__getitem__):
        if is_enough():
            break
        cleared += clear(node)
    return cleared


def deselect_all(selection: VictimSelection, chosen: list[Candidate]) -> None:
    for candidate in reversed(chosen):
        selection.deselect(candidate)
