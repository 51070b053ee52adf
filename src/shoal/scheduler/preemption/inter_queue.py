"""Inter-queue preemption: when a pending job may preempt jobs of other queues."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.scheduler.policy import Preemption
from shoal.scheduler.preemption.candidates import CandidateCache, snapshot_of
from shoal.scheduler.preemption.overuse import (
    OveruseRank,
    is_below_guarantee,
    overuse_rank,
    overuse_rank_with,
    owed_rounded_up,
)
from shoal.scheduler.preemption.snapshot import Candidate, Cost, QueueSnapshot
from shoal.scheduler.preemption.targets import (
    PreemptionTargets,
    Selector,
    compute_targets,
    grace_of,
    selectors,
)
from shoal.scheduler.preemption.victims import Rule, VictimSelection
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState

# Past this effort in a round, only a leaf's first job may preempt beyond the leaf's guarantee.
_THOROUGH_EFFORT = 3000


@dataclass
class PreemptionOption:
    """One way to free resources for a pending job: the candidates, and which may be preempted.

    `rule` says whether a candidate may go, and `limit` how many workers the job is entitled to.
    Both take account of the victims selected so far.
    """

    candidates: list[Candidate]
    rule: Rule
    limit: Callable[[], int]
    grace: float  # of the victims that have none of their own
    by_node_only: bool = False  # victims are chosen node by node, and never in plain order
    exceeds_guarantee: bool = False  # the job's queue ends above its guarantee


class InterQueuePreemption:
    """The source of preemption options between queues, for one round on one node partition."""

    def __init__(
        self,
        state: SchedulerState,
        partition: NodePartition,
        cache: CandidateCache,
        selection: VictimSelection,
    ) -> None:
        self._state, self._partition, self._cache, self._selection = (
            state,
            partition,
            cache,
            selection,
        )
        self._settings = state.policy.preemption
        self._targets: dict[Selector, PreemptionTargets] = {}
        self._eligible_cache: dict[tuple[Selector | None, Cost], list[Candidate]] = {}
        self._roots: dict[str, QueueSnapshot] = {}
        self._visited: set[QueueState] = set()
        leaves = [
            queue_state for queue_state in partition.queue_states.values() if queue_state.jobs
        ]
        self._borrowers = [q for q in leaves if _is_above_guarantee(q) and not q.queue.protected]
        self._ranks: dict[QueueState, OveruseRank] = {}
        self.has_excess = bool(self._borrowers)
        self._has_label_borrowers = partition.lends and any(
            not job.request.label for leaf in leaves for job in leaf.jobs
        )

    def may_have_options(self, leaf: QueueState) -> bool:
        """Quick check: False if no job pending in this leaf could preempt another queue's."""
        if self._has_label_borrowers or (self.has_excess and self._settings.balance):
            return True
        return self.has_excess and any(
            is_below_guarantee(owner, size)
            for owner in leaf.chain
            for size, *_ in leaf.pending_jobs.shapes
        )

    def options_for(self, job: SchedulerJob) -> Iterator[PreemptionOption]:
        """Yield a pending job's options against other queues, in the order in which to try them.

        First come jobs that borrow nodes with its label, then queues that borrow the guarantee of
        its queue or of an ancestor, then going beyond the guarantee, and last balancing.
        """
        leaf, size, settings = self._partition.leaf(job), job.request.resources, self._settings
        if self._has_label_borrowers:
            label_borrowers = self._eligible(None, Cost.JOB)
            yield PreemptionOption(
                label_borrowers,
                lambda c: self._is_label_borrower(c, leaf),
                lambda: job.at_most,
                settings.grace,
            )
        if not self.has_excess:
            return
        most = job.at_least - 1
        is_thorough = leaf not in self._visited or self._selection.effort <= _THOROUGH_EFFORT
        self._visited.add(leaf)
        for owner in leaf.chain if is_thorough else [leaf]:
            if (owed := min(owner.owed(size), job.at_most)) > most:
                most = owed
                yield from self._cheapest_first(leaf, owner, owed)
        below = min(owed_rounded_up(leaf, size), job.at_most) if is_thorough else 0
        is_leaving = leaf.jobs.get(job, 0) < len(job.workers)
        count = max(below, job.at_least)
        if below and count > most and job.may_go_beyond and not is_leaving:
            yield from self._beyond_guarantee(leaf, job, count)
        if settings.balance:
            ideal = self._targets_of(Selector.BALANCE).ideals.get(
                (leaf.queue.path, self._partition.label)
            )
            if ideal and (due := size.count_in(ideal.minus(leaf.used))) >= job.at_least:
                yield self._option(Selector.BALANCE, leaf, Cost.JOB, due)

    def option_against_borrowers(self, receiver: QueueState, count: int) -> PreemptionOption:
        """Return the widest option, at any cost, against queues that are above their guarantees."""
        return self._option(self._reclaim_selectors()[-1], receiver, Cost.JOB, count)

    def _cheapest_first(
        self, receiver: QueueState, owner: QueueState, count: int
    ) -> Iterator[PreemptionOption]:
        """Yield options of rising cost for `count` workers within the guarantee of `owner`.

        `owner` is the `receiver` leaf queue itself, or one of its ancestors.
        """
        sizes = dict.fromkeys(self._reclaim_selectors(), 0)
        for max_cost in (Cost.SHRINK, Cost.SUSPEND, Cost.NOTICE, Cost.JOB):
            for selector, earlier in sizes.items():
                option = self._option(selector, receiver, max_cost, count, owner)
                sizes[selector] = len(option.candidates)
                if sizes[selector] > earlier or max_cost is Cost.JOB:
                    yield option

    def _beyond_guarantee(
        self, leaf: QueueState, job: SchedulerJob, count: int
    ) -> Iterator[PreemptionOption]:
        """Yield the option of a leaf queue that `count` workers would take past its guarantee.

        Only queues that exceed their guarantees by more than the leaf then would can lose workers.
        """
        size, after = job.request.resources, overuse_rank_with(leaf, job, count)
        full = [own for own in leaf.chain if not is_below_guarantee(own, size)]
        donors = {
            donor.queue.path: donor
            for donor, before in self._initial_ranks().items()
            if before > after and all(own in donor.chain for own in full)
        }
        if not donors:
            return
        option = self.option_against_borrowers(leaf, count)
        is_extra = job.is_growing or count > job.at_least
        yield PreemptionOption(
            [
                candidate
                for candidate in option.candidates
                if candidate.leaf[0] in donors and not (is_extra and len(candidate.workers) > 1)
            ],
            lambda candidate: (
                option.rule(candidate) and overuse_rank(donors[candidate.leaf[0]]) > after
            ),
            option.limit,
            option.grace,
            exceeds_guarantee=True,
        )

    def take_snapshot(self) -> None:
        """Record the queues' usage and demand, once per round.

        Call this before any victim is selected, since victims are subtracted from these amounts.
        """
        if not self._roots and self.has_excess:
            self._initial_ranks()
            self._roots = {
                self._partition.label: snapshot_of(
                    self._state, self._partition, self._partition.root
                )
            }

    def reason(self, job: SchedulerJob, candidate: Candidate) -> str:
        """Return the message that tells a victim's user why it is preempted for `job`."""
        request, other = job.request, self._state.jobs[candidate.job].request
        if candidate.borrowed:
            return f"job {request.job} asks for the nodes labelled {request.label!r}"
        if other.queue != request.queue:
            return f"queue {request.queue!r} takes back its share, for job {request.job}"
        leaf = self._partition.leaf(job)
        if other.priority < request.priority and preempts_by_priority(leaf, self._settings):
            return f"job {request.job} of its queue has a higher priority"
        return f"it had more than its part of the queue, and job {request.job} needs some"

    def _option(
        self,
        selector: Selector,
        receiver: QueueState,
        max_cost: Cost,
        count: int,
        owner: QueueState | None = None,
    ) -> PreemptionOption:
        """Return the option to preempt within a selector's targets, for `count` workers.

        Nothing is taken from inside `owner`, which defaults to the `receiver` leaf queue.
        """
        is_by_node = selector is Selector.RESERVED
        is_owed = self._selection.target_rule(self._targets_of(selector), entirely=is_by_node)

        def allows(candidate: Candidate) -> bool:
            donor = self._partition.queue_states[candidate.leaf[0]]
            if candidate.borrowed:
                return self._is_label_borrower(candidate, receiver)
            if (owner or receiver) in donor.chain or not is_owed(candidate):
                return False
            # A subtree that is within its guarantee loses nothing to those outside it.
            return all(
                _is_above_guarantee(queue_state)
                for queue_state in donor.chain
                if queue_state not in receiver.chain
            )

        grace = grace_of(selector, self._settings)
        return PreemptionOption(
            self._eligible(selector, max_cost), allows, lambda: count, grace, is_by_node
        )

    def _eligible(self, selector: Selector | None, max_cost: Cost) -> list[Candidate]:
        """Return the candidates up to `max_cost` in the leaf queues that have a preemption target.

        Workers that borrow labelled nodes are included whatever their cost and queue.
        """
        if (selector, max_cost) not in self._eligible_cache:
            targets = self._targets_of(selector).targets if selector else {}
            owing = {leaf for leaf, target in targets.items() if any(target)}
            leaves = [
                leaf
                for path, leaf in self._partition.queue_states.items()
                if self._has_label_borrowers or (path, self._partition.label) in owing
            ]
            self._eligible_cache[selector, max_cost] = [
                candidate
                for candidate in self._cache.of_leaves(self._partition, tuple(leaves))
                if candidate.borrowed or (candidate.cost <= max_cost and candidate.leaf in owing)
            ]
        return self._eligible_cache[selector, max_cost]

    def _reclaim_selectors(self) -> list[Selector]:
        """Return the selectors by which a queue reclaims its guarantee, the widest last."""
        found: list[Selector] = [s for s in selectors(self._settings) if s is not Selector.BALANCE]
        # A termination factor below 1 slows preemption down, and SURPLUS would undo that.
        is_gradual = self._settings.natural_termination_factor < 1
        return found if is_gradual else [*found, Selector.SURPLUS]

    def _initial_ranks(self) -> dict[QueueState, OveruseRank]:
        """Return the overuse rank of each borrowing queue, from before any victim was selected."""
        if not self._ranks:
            self._ranks = {leaf: overuse_rank(leaf) for leaf in self._borrowers}
        return self._ranks

    def _targets_of(self, selector: Selector) -> PreemptionTargets:
        if selector not in self._targets:
            self.take_snapshot()
            found = compute_targets(self._roots, self._settings, selector, self._selection.budget)
            self._targets[selector] = found
        return self._targets[selector]

    def _is_label_borrower(self, candidate: Candidate, receiver: QueueState) -> bool:
        """Return whether a candidate borrows labelled nodes, and `receiver` may preempt it."""
        donor = self._partition.queue_states[candidate.leaf[0]]
        return candidate.borrowed and (donor is receiver or not donor.queue.protected)


def preempts_by_priority(leaf: QueueState, settings: Preemption) -> bool:
    """Return whether jobs in this leaf queue may preempt its jobs of lower priority."""
    queue = leaf.queue
    return settings.by_priority and queue.ordering == "fifo" and not queue.protected_within


def _is_above_guarantee(queue_state: QueueState) -> bool:
    return not queue_state.used.fits_in(queue_state.guaranteed)
