"""The scheduling cycle, which starts every pending job that may start in one node partition.

Nominees, the jobs for which preemption has freed resources, go first. Then the leaf queue that uses
the least of its guarantee gets one grant, for its first job that can start, and this repeats.
"""

import math
from typing import Literal

from shoal.scheduler.allocate.backfill_reservations import Reservations
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.allocate.shortcuts import Shortcuts
from shoal.scheduler.model import Allocation
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.pending_jobs import SortKey
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob, Shape
from shoal.scheduler.state.scheduler_state import SchedulerState

_LOOKAHEAD = 1000  # how many jobs may fail to fit before a cycle gives up


class SchedulingCycle:
    """One scheduling cycle. After `run`, `granted` and `reservations` hold its decisions.

    A `dry` cycle grants nothing, and only finds out which jobs would reserve which nodes.
    """

    def __init__(
        self, state: SchedulerState, partition: NodePartition, now: float, dry: bool = False
    ) -> None:
        self.granted: list[Allocation] = []
        self.reservations = Reservations(partition, now, state.last_end)
        self._state, self._partition, self._now, self._dry = state, partition, now, dry
        self._shortcuts: Shortcuts  # made anew for each partition whose jobs are served
        self._misses = 0  # jobs that were tried and did not fit
        # Whether blocked jobs must reserve nodes even if nothing else in their partition can start.
        self._must_reserve = dry
        # Jobs that fit on no node, but may yet have to reserve headroom under a queue's maximum.
        self._skipped: list[tuple[QueueState, list[tuple[SortKey, SchedulerJob]]]] = []

    def run(self) -> "SchedulingCycle":
        partition = self._partition
        for job in [] if self._dry else list(partition.nominees):
            self._start_nominee(job)
        if partition.lends:
            unlabelled = self._state.partition("")
            could_lend = any(map(partition.by_available.covers, unlabelled.least_sizes()))
            self._must_reserve = self._dry or could_lend
            self._serve(partition)
            self._must_reserve = self._dry
            self._serve(unlabelled)
        else:
            self._serve(partition)
        self.reservations.ignore(tuple(self.reservations.on_nodes))
        if self.granted:
            for reservation in self.reservations.on_nodes:
                reservation.job.passed_over += 1
        return self

    def _start_nominee(self, job: SchedulerJob) -> None:
        """Start a nominated job if it fits. The rest stays nominated until its victims exit."""
        partition, nomination = self._partition, job.nomination
        partition.nominate(job, {})
        # The user's limit was checked for the nomination. It can have fallen since then only
        # because the victims have become pending too.
        count = min(sum(nomination.values()), partition.leaf(job).headroom(job))
        if count >= job.at_least and not self._state.full_queue(job):
            places = place(partition.by_available, job, count)
            if sum(places.values()) >= job.at_least:
                self.granted += self._state.grant(job, places, self._now)
                nomination = _remainder(nomination, places)
        if nomination and any(worker.leaves_by < math.inf for worker in job.awaited):
            partition.nominate(job, nomination)
        else:
            job.awaited = []

    def _serve(self, source: NodePartition) -> None:
        """Make grants to the jobs pending in `source`: this partition, or one that it lends to."""
        self._shortcuts = shortcuts = Shortcuts(self._partition, source, self.reservations)
        on_nodes = self.reservations.on_nodes
        done: set[QueueState] = set()
        while self._is_worth_going_on():
            reserved, only_guaranteed = len(on_nodes), shortcuts.only_guaranteed_can_start()
            for leaf in source.root.pending_leaves(done):
                if only_guaranteed and (
                    leaf.pending_jobs.fewest_cpus > leaf.guaranteed.millicpus - leaf.used.millicpus
                ):
                    done.add(leaf)
                    continue
                if self._serve_leaf(leaf, source is self._partition):
                    break  # the grant may have changed the order of the leaves
                done.add(leaf)
                if self._misses > _LOOKAHEAD:
                    return
                if len(on_nodes) > reserved:
                    break  # the reservation may have left nothing that fits
            else:
                return

    def _is_worth_going_on(self) -> bool:
        """Return whether a job could still start, or make a reservation that matters."""
        if self._must_reserve and not self.reservations.are_full:
            return True
        return not self._dry and self._shortcuts.any_worker_fits()

    def _serve_leaf(self, source_leaf: QueueState, is_home: bool) -> bool:
        """Make one grant, to the leaf's first job that can start. Return whether there was one.

        `is_home` is false if the leaf's jobs borrow this partition's nodes.
        """
        if is_home and source_leaf.is_stalled:
            return False
        leaf = source_leaf if is_home else self._partition.queue_states[source_leaf.queue.path]
        shapes = None
        if self._misses and not self.reservations.is_open_to(leaf):
            shapes = self._shortcuts.shapes_that_may_fit(leaf, source_leaf)
            if not shapes:
                if leaf.is_capped:
                    self._skipped.append((leaf, source_leaf.pending_jobs.heads[:]))
                return False
        return self._try_jobs(leaf, source_leaf, shapes)

    def _try_jobs(
        self, leaf: QueueState, source_leaf: QueueState, shapes: set[Shape] | None
    ) -> bool:
        """Try the jobs of `source_leaf` in order until one starts, and return whether one did.

        `leaf` is the same queue in this partition. Jobs whose shape is not among `shapes`
        are skipped, unless that is None.
        """
        heads, is_home = source_leaf.pending_jobs.heads, leaf is source_leaf
        first = self._shortcuts.resume_at.get(source_leaf, 0)
        is_stalled = is_home and not first
        for position in range(first, len(heads)):
            job = heads[position][1]
            if shapes is not None and job.shape not in shapes:
                is_stalled = False
                if leaf.is_capped:
                    self._skipped.append((leaf, [heads[position]]))
            elif blocker := self._blocker(leaf, job, is_home):
                is_stalled = is_stalled and blocker == "own limit"
            elif self._start(leaf, job):
                self._shortcuts.after_grant(source_leaf, position)
                return True
            else:
                is_stalled, shapes = False, self._shapes_after_miss(leaf, source_leaf, shapes)
                if shapes is not None and not shapes:
                    if leaf.is_capped:
                        self._skipped.append((leaf, heads[position + 1 :]))
                    return False
        if is_stalled:
            leaf.is_stalled = True
        return False

    def _blocker(
        self, leaf: QueueState, job: SchedulerJob, is_home: bool
    ) -> Literal["own limit", "other"] | None:
        """Return what keeps the job from starting even if it fits on the nodes, or None.

        "own limit" is the leaf's maximum or user limit, which lifts only when the leaf changes.
        """
        if self._skipped and leaf.is_capped:
            self._reserve_skipped_headroom()
        if job.nomination or (self._state.limits_jobs and self._state.full_queue(job)):
            return "other"
        if is_home and leaf.limits_users and leaf.user_headroom(job) < job.at_least:
            return "own limit"
        if at_maximum := self.reservations.blocking_maximum(leaf, job):
            return "own limit" if at_maximum is leaf else "other"
        return None

    def _reserve_skipped_headroom(self) -> None:
        """Let skipped jobs reserve headroom under maximums, before a later job can take it."""
        skipped, self._skipped = self._skipped, []
        reserved = self.reservations.on_maximums
        for leaf, heads in skipped:
            for above in leaf.chain:
                if above.maximum != above.total and above not in reserved:
                    left = above.maximum.minus(above.used)
                    for _, job in heads:
                        if above not in reserved and not job.need.fits_in(left):
                            self._blocker(leaf, job, job.request.label == self._partition.label)

    def _shapes_after_miss(
        self, leaf: QueueState, source_leaf: QueueState, shapes: set[Shape] | None
    ) -> set[Shape] | None:
        """Return the shapes still worth trying after a job did not fit.

        None stands for all: while the leaf may reserve nodes, a job that does not fit matters too.
        """
        if self._misses > _LOOKAHEAD:
            return set()
        if shapes is not None:
            return shapes
        if not self._is_worth_going_on():
            return set()
        if self.reservations.is_open_to(leaf):
            return None
        return self._shortcuts.shapes_that_may_fit(leaf, source_leaf)

    def _start(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """Start the job if it fits, and return whether it did. If not, reserve nodes if allowed."""
        reservations, shortcuts = self.reservations, self._shortcuts
        ignored = reservations.ignored_for(leaf, job)
        may_reserve = reservations.is_open_to(leaf) and reservations.may_reserve(leaf, job)
        fitting = shortcuts.fitting.get(ignored)
        if may_reserve or fitting is None or job.shape in fitting:
            reservations.ignore(ignored)
            places = place(self._partition.by_available, job, job.at_least)
            if sum(places.values()) >= job.at_least:
                if not self._dry:
                    self.granted += self._state.grant(job, places, self._now)
                    return True
            elif may_reserve:
                reserved = reservations.reserve(leaf, job, places)
                job.last_reservation = job.last_reservation if self._dry else reserved
                shortcuts.after_reservation()
            else:
                shortcuts.after_failed_placement(ignored, job.shape)
        self._misses += 1
        return False


def _remainder(nomination: Placement, taken: Placement) -> Placement:
    """Return what is left of a nomination after the `taken` workers start, there or elsewhere."""
    elsewhere = sum(max(0, count - nomination.get(node, 0)) for node, count in taken.items())
    left: Placement = {}
    for node, count in nomination.items():
        count = max(0, count - taken.get(node, 0))
        if count > elsewhere:
            left[node] = count - elsewhere
        elsewhere = max(0, elsewhere - count)
    return left
