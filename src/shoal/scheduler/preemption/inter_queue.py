"""On what grounds a waiting job may take room from other queues, the cheapest first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.candidates import CandidateCache, usage_of
from shoal.scheduler.preemption.overuse import (
    OveruseRank,
    is_below,
    rounded_up,
    standing,
    standing_with,
)
from shoal.scheduler.preemption.snapshot import Candidate, Cost, QueueSnapshot
from shoal.scheduler.preemption.targets import (
    PreemptionTargets,
    Selector,
    grace_of,
    quota,
    selectors,
)
from shoal.scheduler.preemption.victims import Rule, VictimSelection
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob, count_in
from shoal.scheduler.state.scheduler_state import SchedulerState

# Past this much work in a round, only a leaf's first job asks for more than the leaf's guarantee.
_FEW_LOOKS = 3000


@dataclass
class PreemptionOption:
    """`limit` says how many workers the job is entitled to, given what has been picked."""

    candidates: list[Candidate]
    rule: Rule
    limit: Callable[[], int]
    grace: float
    by_node_only: bool = False
    is_beyond: bool = False  # the job's queue ends above its guarantee


class InterQueuePreemption:
    """For one round, on the nodes with one label."""

    def __init__(
        self,
        state: SchedulerState,
        partition: NodePartition,
        stock: CandidateCache,
        tally: VictimSelection,
    ) -> None:
        self._state, self._partition, self._stock, self._tally = state, partition, stock, tally
        self._settings = state.policy.preemption
        self._quotas: dict[Selector, PreemptionTargets] = {}
        self._lists: dict[tuple[Selector | None, Cost], list[Candidate]] = {}
        self._roots: dict[str, QueueSnapshot] = {}
        self._visited: set[QueueState] = set()
        leaves = [
            queue_state for queue_state in partition.queue_states.values() if queue_state.jobs
        ]
        self._borrowers = [a for a in leaves if _is_over(a) and not a.queue.protected]
        self._standings: dict[QueueState, OveruseRank] = {}
        self.has_excess = bool(self._borrowers)
        self._has_lent = partition.lends and any(
            not j.request.label for a in leaves for j in a.jobs
        )

    def are_any(self, leaf: QueueState) -> bool:
        """If not, no job that waits in the leaf has a ground."""
        if self._has_lent or (self.has_excess and self._settings.balance):
            return True
        return self.has_excess and any(
            is_below(owner, size) for owner in leaf.chain for size, _ in leaf.pending_jobs.shapes
        )

    def against_others(self, job: SchedulerJob) -> Iterator[PreemptionOption]:
        """Those who borrow the job's label, or its queue's guarantee."""
        leaf, size, settings = self._partition.leaf(job), job.request.resources, self._settings
        if self._has_lent:
            lent = self._eligible(None, Cost.JOB)
            yield PreemptionOption(
                lent, lambda c: self._is_lent(c, leaf), lambda: job.at_most, settings.grace
            )
        if not self.has_excess:
            return
        most = job.at_least - 1
        is_thorough = leaf not in self._visited or self._tally.looks <= _FEW_LOOKS
        self._visited.add(leaf)
        for owner in leaf.chain if is_thorough else [leaf]:
            if (owed := min(owner.owed(size), job.at_most)) > most:
                most = owed
                yield from self._cheapest_first(leaf, owner, owed)
        below = min(rounded_up(leaf, size), job.at_most) if is_thorough else 0
        is_leaving = leaf.jobs.get(job, 0) < len(job.workers)
        count = max(below, job.at_least)
        if below and count > most and job.may_go_beyond and not is_leaving:
            yield from self._beyond_guarantee(leaf, job, count)
        if settings.balance:
            ideal = self._quota(Selector.BALANCE).ideals.get(
                (leaf.queue.path, self._partition.label)
            )
            if ideal and (due := count_in(size, ideal.minus(leaf.used))) >= job.at_least:
                yield self._ground(Selector.BALANCE, leaf, Cost.JOB, due)

    def against_all_borrowers(self, taker: QueueState, count: int) -> PreemptionOption:
        return self._ground(self._for_owners()[-1], taker, Cost.JOB, count)

    def _cheapest_first(
        self, taker: QueueState, owner: QueueState, count: int
    ) -> Iterator[PreemptionOption]:
        """For `count` workers within the guarantee of `owner`: the taker, or a queue above it."""
        sizes = dict.fromkeys(self._for_owners(), 0)
        for dearest in (Cost.SHRINK, Cost.SUSPEND, Cost.JOB):
            for selector, earlier in sizes.items():
                ground = self._ground(selector, taker, dearest, count, owner)
                sizes[selector] = len(ground.candidates)
                if sizes[selector] > earlier or dearest is Cost.JOB:
                    yield ground

    def _beyond_guarantee(
        self, leaf: QueueState, job: SchedulerJob, count: int
    ) -> Iterator[PreemptionOption]:
        """For a queue below its guarantee, which `count` workers would take past it."""
        size, after = job.request.resources, standing_with(leaf, job, count)
        full = [own for own in leaf.chain if not is_below(own, size)]
        givers = {
            giver.queue.path: giver
            for giver, before in self._first_standings().items()
            if before > after and all(own in giver.chain for own in full)
        }
        if not givers:
            return
        ground = self.against_all_borrowers(leaf, count)
        is_extra = job.is_growing or count > job.at_least
        yield PreemptionOption(
            [
                candidate
                for candidate in ground.candidates
                if candidate.leaf[0] in givers and not (is_extra and len(candidate.slots) > 1)
            ],
            lambda candidate: (
                ground.rule(candidate) and standing(givers[candidate.leaf[0]]) > after
            ),
            ground.limit,
            ground.grace,
            is_beyond=True,
        )

    def take_snapshot(self) -> None:
        """Call it before the first pick: the tally subtracts the picks from these amounts."""
        if not self._roots and self.has_excess:
            self._first_standings()
            self._roots = {
                self._partition.label: usage_of(self._state, self._partition, self._partition.root)
            }

    def reason(self, job: SchedulerJob, candidate: Candidate) -> str:
        request, other = job.request, self._state.jobs[candidate.job].request
        if candidate.borrowed:
            return f"job {request.job} asks for the nodes labelled {request.label!r}"
        if other.queue != request.queue:
            return f"queue {request.queue!r} takes back its share, for job {request.job}"
        leaf = self._partition.leaf(job)
        if other.priority < request.priority and heeds_priority(leaf, self._settings):
            return f"job {request.job} of its queue has a higher priority"
        return f"it had more than its part of the queue, and job {request.job} needs some"

    def _ground(
        self,
        selector: Selector,
        taker: QueueState,
        dearest: Cost,
        count: int,
        owner: QueueState | None = None,
    ) -> PreemptionOption:
        is_by_node = selector is Selector.RESERVED
        is_owed = self._tally.within(self._quota(selector), entirely=is_by_node)

        def allows(candidate: Candidate) -> bool:
            giver = self._partition.queue_states[candidate.leaf[0]]
            if candidate.borrowed:
                return self._is_lent(candidate, taker)
            if (owner or taker) in giver.chain or not is_owed(candidate):
                return False
            # A subtree that is within its guarantee loses nothing to those outside it.
            return all(
                _is_over(queue_state)
                for queue_state in giver.chain
                if queue_state not in taker.chain
            )

        grace = grace_of(selector, self._settings)
        return PreemptionOption(
            self._eligible(selector, dearest), allows, lambda: count, grace, is_by_node
        )

    def _eligible(self, selector: Selector | None, dearest: Cost) -> list[Candidate]:
        """The label's borrowers, and what costs no more than `dearest` in leaves with a target."""
        if (selector, dearest) not in self._lists:
            targets = self._quota(selector).targets if selector else {}
            owing = {leaf for leaf, target in targets.items() if any(target)}
            leaves = [
                leaf
                for path, leaf in self._partition.queue_states.items()
                if self._has_lent or (path, self._partition.label) in owing
            ]
            self._lists[selector, dearest] = [
                candidate
                for candidate in self._stock.of_leaves(self._partition, tuple(leaves))
                if candidate.borrowed or (candidate.cost <= dearest and candidate.leaf in owing)
            ]
        return self._lists[selector, dearest]

    def _for_owners(self) -> list[Selector]:
        found: list[Selector] = [s for s in selectors(self._settings) if s is not Selector.BALANCE]
        # A termination factor asks for gentleness, which a second helping would undo.
        is_gentle = self._settings.natural_termination_factor < 1
        return found if is_gentle else [*found, Selector.SURPLUS]

    def _first_standings(self) -> dict[QueueState, OveruseRank]:
        """The borrowers', before any pick."""
        if not self._standings:
            self._standings = {leaf: standing(leaf) for leaf in self._borrowers}
        return self._standings

    def _quota(self, selector: Selector) -> PreemptionTargets:
        if selector not in self._quotas:
            self.take_snapshot()
            found = quota(self._roots, self._settings, selector, self._tally.budget)
            self._quotas[selector] = found
        return self._quotas[selector]

    def _is_lent(self, candidate: Candidate, taker: QueueState) -> bool:
        giver = self._partition.queue_states[candidate.leaf[0]]
        return candidate.borrowed and (giver is taker or not giver.queue.protected)


def heeds_priority(leaf: QueueState, settings: Preemption) -> bool:
    queue = leaf.queue
    return settings.by_priority and queue.ordering == "fifo" and not queue.protected_within


def _is_over(queue_state: QueueState) -> bool:
    return not queue_state.used.fits_in(queue_state.guaranteed)
