"""One pass over the waiting jobs, which starts all that may start on the nodes with one label.

Jobs for which room was freed come first. Then queues are served by lowest use of their guarantee,
one grant at a time, and their jobs in order.
"""

import math

from shoal.scheduler.allocate.backfill_reservations import (
    MOST_IN_ONE_LEAF,
    IgnoredReservations,
    Reservations,
)
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Allocation
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob, Shape
from shoal.scheduler.state.scheduler_state import SchedulerState

_LOOKAHEAD = 1000  # kinds of job that may find no room, before a pass looks no further


class SchedulingCycle:
    """A `dry` pass grants nothing, and only finds out who reserves what."""

    def __init__(
        self, state: SchedulerState, partition: NodePartition, now: float, dry: bool = False
    ) -> None:
        self.granted: list[Allocation] = []
        self.holds = Reservations(partition, now, state.last_end)
        self._state, self._partition, self._now, self._dry = state, partition, now, dry
        self._fitting: dict[
            IgnoredReservations, set[Shape]
        ] = {}  # may hold too many, as room only shrinks
        self._misses = 0

    def run(self) -> "SchedulingCycle":
        partition = self._partition
        for job in [] if self._dry else list(partition.nominees):
            self._honour_claim(job)
        self._serve(partition)
        if partition.lends:
            self._serve(self._state.partition(""))
        self.holds.lift(tuple(self.holds.on_nodes))
        if self.granted:
            for hold in self.holds.on_nodes:
                hold.job.passed_over += 1
        return self

    def _honour_claim(self, job: SchedulerJob) -> None:
        partition, nomination = self._partition, job.nomination
        partition.nominate(job, {})
        # The user's limit was checked for the claim, and may have fallen since only because the
        # victims now wait too.
        size, count = (
            job.request.resources,
            min(sum(nomination.values()), partition.leaf(job).headroom(job)),
        )
        if count >= job.at_least and not self._state.full_queue(job):
            places = place(partition.by_available, size, count)
            if sum(places.values()) >= job.at_least:
                self.granted += self._state.grant(job, places, self._now)
                nomination = _remainder(nomination, places)
        if nomination and any(worker.leaves_by < math.inf for worker in job.awaited):
            partition.nominate(job, nomination)
        else:
            job.awaited = []

    def _serve(self, asking: NodePartition) -> None:
        done: set[QueueState] = set()
        skips: dict[QueueState, int] = {}
        self._fitting.clear()
        while self._has_room_for(asking):
            reserved, is_for_owners = len(self.holds.on_nodes), self._is_only_for_owners(asking)
            for leaf in asking.root.waiting_leaves(done):
                if (
                    is_for_owners
                    and leaf.pending_jobs.fewest_cpus
                    > leaf.guaranteed.millicpus - leaf.used.millicpus
                ):
                    done.add(leaf)
                    continue
                if self._serve_leaf(asking, leaf, skips):
                    break
                done.add(leaf)
                if self._misses > _LOOKAHEAD:
                    return
                if len(self.holds.on_nodes) > reserved:
                    break
            else:
                return

    def _has_room_for(self, asking: NodePartition) -> bool:
        """Whether any waiting worker fits anywhere. In a busy cluster this ends most passes."""
        if self._dry:
            return not self.holds.are_full
        sizes = asking.least_sizes()
        for size in sizes:
            if self._partition.by_available.covers(size):
                return True
        for hold in self.holds.lifted_for_owner(None, self.holds.lifted_by_time(asking.shortest)):
            for node in hold.places:
                for size in sizes:
                    if size.fits_in(node.free):
                        return True
        return False

    def _is_only_for_owners(self, asking: NodePartition) -> bool:
        """Whether all that is left to do is for jobs that stay within their guarantees."""
        holds = self.holds
        if asking is not self._partition or not holds.are_full:
            return False
        return not self._fitting_without(asking, holds.lifted_by_time(asking.shortest))

    def _serve_leaf(
        self, asking: NodePartition, asker: QueueState, skips: dict[QueueState, int]
    ) -> bool:
        """Make one grant, to the first job that can have one."""
        is_home, pending_jobs = asking is self._partition, asker.pending_jobs
        leaf = asker if is_home else self._partition.queue_states[asker.queue.path]
        if is_home and leaf.is_stalled:
            return False
        first, fitting = skips.get(asker, 0), None
        if self._misses and not self.holds.is_open_to(leaf):
            fitting = self._what_fits(asking, leaf, asker)
            if not fitting:
                return False
        # The first few may have a maximum to reserve, even if there is no room for them.
        always = MOST_IN_ONE_LEAF if leaf.maximum != leaf.total else 0
        is_stalled = is_home and not first
        for at in range(first, len(pending_jobs.heads)):
            job = pending_jobs.heads[at][1]
            is_hopeless = fitting is not None and job.shape not in fitting and at >= always
            if is_hopeless or job.nomination or self._state.full_queue(job):
                is_stalled = False
            elif is_home and leaf.limits_users and leaf.user_headroom(job) < job.at_least:
                continue
            elif limit := self.holds.limit_in_the_way(leaf, job):
                is_stalled = is_stalled and limit is leaf
            elif self._start(leaf, job):
                # A grant can raise the limit of a user who was skipped.
                skips[asker] = 0 if leaf.limits_users else at
                return True
            elif self._misses > _LOOKAHEAD:
                return False
            elif fitting is not None:
                is_stalled = False
            elif not self._has_room_for(asking):
                return False
            else:
                is_stalled = False
                if not self.holds.is_open_to(leaf):
                    fitting = self._what_fits(asking, leaf, asker)
                    if not fitting:
                        return False
        if is_stalled:
            leaf.is_stalled = True
        return False

    def _what_fits(self, asking: NodePartition, leaf: QueueState, asker: QueueState) -> set[Shape]:
        """The shapes that wait in the leaf and may have room, given what binds them."""
        pending_jobs, holds = asker.pending_jobs, self.holds
        narrow = holds.lifted_by_time(pending_jobs.shortest)
        anyway = self._fitting_without(asking, narrow)
        shapes = pending_jobs.shapes.keys() & anyway if anyway else set()
        if pending_jobs.fewest_cpus <= (
            cpus := leaf.guaranteed.millicpus - leaf.used.millicpus
        ) and ((wide := holds.lifted_for_owner(leaf, narrow)) != narrow):
            for shape in self._fitting_without(asking, wide):
                size, count = shape
                if (
                    size.millicpus * count <= cpus
                    and shape in pending_jobs.shapes
                    and size.fits_left(count, leaf.guaranteed, leaf.used)
                ):
                    shapes.add(shape)
        return shapes

    def _fitting_without(self, asking: NodePartition, lifted: IgnoredReservations) -> set[Shape]:
        if (fitting := self._fitting.get(lifted)) is None:
            self.holds.lift(lifted)
            fitting = self._fitting[lifted] = asking.shapes_that_fit(self._partition.by_available)
        return fitting

    def _start(self, leaf: QueueState, job: SchedulerJob) -> bool:
        holds = self.holds
        lifted = holds.lifted_for(leaf, job)
        may_reserve = holds.is_open_to(leaf) and holds.may_reserve(leaf, job)
        fitting = self._fitting.get(lifted)
        if may_reserve or fitting is None or job.shape in fitting:
            holds.lift(lifted)
            places = place(self._partition.by_available, job.request.resources, job.at_least)
            if sum(places.values()) < job.at_least:
                if fitting is not None:
                    fitting.discard(job.shape)
                if may_reserve:
                    reserved = holds.reserve(leaf, job, places)
                    job.reserved = job.reserved if self._dry else reserved
                    self._fitting.clear()
            elif not self._dry:
                self.granted += self._state.grant(job, places, self._now)
                self._fitting.clear()
                return True
        self._misses += 1
        return False


def _remainder(nomination: Placement, taken: Placement) -> Placement:
    """What is left of a claim once as many workers have started, on its nodes or elsewhere."""
    elsewhere = sum(max(0, count - nomination.get(node, 0)) for node, count in taken.items())
    left: Placement = {}
    for node, count in nomination.items():
        count = max(0, count - taken.get(node, 0))
        if count > elsewhere:
            left[node] = count - elsewhere
        elsewhere = max(0, elsewhere - count)
    return left
