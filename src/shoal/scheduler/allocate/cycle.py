"""The scheduling cycle, which starts every pending job that may start in one node partition.

Nominees, the jobs for which preemption has freed resources, go first. Then the leaf queue that uses
the least of its guarantee gets one grant, for its first job that can start, and this repeats.
"""

import math

from shoal.scheduler.allocate.backfill_reservations import (
    MAX_PER_LEAF,
    IgnoredReservations,
    Reservations,
)
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Allocation
from shoal.scheduler.state.node_partition import NodePartition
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
        self._fitting: dict[
            IgnoredReservations, set[Shape]
        ] = {}  # may list too many, as free resources only shrink
        self._misses = 0

    def run(self) -> "SchedulingCycle":
        partition = self._partition
        for job in [] if self._dry else list(partition.nominees):
            self._start_nominee(job)
        self._serve(partition)
        if partition.lends:
            self._serve(self._state.partition(""))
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
        """Make grants to the jobs pending in `asking`: this partition, or one that it lends to."""
        done: set[QueueState] = set()
        skips: dict[QueueState, int] = {}
        self._fitting.clear()
        while self._any_worker_fits(asking):
            reserved, only_guaranteed = (
                len(self.reservations.on_nodes),
                self._only_guaranteed_can_start(asking),
            )
            for leaf in asking.root.waiting_leaves(done):
                if (
                    only_guaranteed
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
                if len(self.reservations.on_nodes) > reserved:
                    break
            else:
                return

    def _any_worker_fits(self, asking: NodePartition) -> bool:
        """Return whether any pending worker may fit on any node.

        In a busy cluster this check ends most cycles. A dry cycle goes on until it can reserve no
        more.
        """
        if self._dry:
            return not self.reservations.are_full
        sizes = asking.least_sizes()
        for size in sizes:
            if self._partition.by_available.covers(size):
                return True
        for reservation in self.reservations.ignored_within_guarantee(
            None, self.reservations.ignored_by_time(asking.shortest_time_limit)
        ):
            for node in reservation.places:
                for size in sizes:
                    if size.fits_in(node.free):
                        return True
        return False

    def _only_guaranteed_can_start(self, asking: NodePartition) -> bool:
        """Return whether only jobs within their queues' guarantees can still start."""
        reservations = self.reservations
        if asking is not self._partition or not reservations.are_full:
            return False
        return not self._fitting_without(
            asking, reservations.ignored_by_time(asking.shortest_time_limit)
        )

    def _serve_leaf(
        self, asking: NodePartition, asker: QueueState, skips: dict[QueueState, int]
    ) -> bool:
        """Make one grant, to the first job that can have one."""
        is_home, pending_jobs = asking is self._partition, asker.pending_jobs
        leaf = asker if is_home else self._partition.queue_states[asker.queue.path]
        if is_home and leaf.is_stalled:
            return False
        first, fitting = skips.get(asker, 0), None
        if self._misses and not self.reservations.is_open_to(leaf):
            fitting = self._shapes_that_may_fit(asking, leaf, asker)
            if not fitting:
                return False
        # The first few may have a maximum to reserve, even if they fit on no node.
        always = MAX_PER_LEAF if leaf.maximum != leaf.total else 0
        is_stalled = is_home and not first
        for at in range(first, len(pending_jobs.heads)):
            job = pending_jobs.heads[at][1]
            is_hopeless = fitting is not None and job.shape not in fitting and at >= always
            if is_hopeless or job.nomination or self._state.full_queue(job):
                is_stalled = False
            elif is_home and leaf.limits_users and leaf.user_headroom(job) < job.at_least:
                continue
            elif limit := self.reservations.blocking_maximum(leaf, job):
                is_stalled = is_stalled and limit is leaf
            elif self._start(leaf, job):
                # A grant can raise the limit of a user who was skipped.
                skips[asker] = 0 if leaf.limits_users else at
                return True
            elif self._misses > _LOOKAHEAD:
                return False
            elif fitting is not None:
                is_stalled = False
            elif not self._any_worker_fits(asking):
                return False
            else:
                is_stalled = False
                if not self.reservations.is_open_to(leaf):
                    fitting = self._shapes_that_may_fit(asking, leaf, asker)
                    if not fitting:
                        return False
        if is_stalled:
            leaf.is_stalled = True
        return False

    def _shapes_that_may_fit(
        self, asking: NodePartition, leaf: QueueState, asker: QueueState
    ) -> set[Shape]:
        """Return the leaf's pending (worker size, count) pairs that may fit on the nodes."""
        pending_jobs, reservations = asker.pending_jobs, self.reservations
        narrow = reservations.ignored_by_time(pending_jobs.shortest_time_limit)
        anyway = self._fitting_without(asking, narrow)
        shapes = pending_jobs.shapes.keys() & anyway if anyway else set()
        if pending_jobs.fewest_cpus <= (
            cpus := leaf.guaranteed.millicpus - leaf.used.millicpus
        ) and ((wide := reservations.ignored_within_guarantee(leaf, narrow)) != narrow):
            for shape in self._fitting_without(asking, wide):
                size, count = shape
                if (
                    size.millicpus * count <= cpus
                    and shape in pending_jobs.shapes
                    and size.fits_left(count, leaf.guaranteed, leaf.used)
                ):
                    shapes.add(shape)
        return shapes

    def _fitting_without(self, asking: NodePartition, ignored: IgnoredReservations) -> set[Shape]:
        """Return the pending (worker size, count) pairs that fit if `ignored` are not in force."""
        if (fitting := self._fitting.get(ignored)) is None:
            self.reservations.ignore(ignored)
            fitting = self._fitting[ignored] = asking.shapes_that_fit(self._partition.by_available)
        return fitting

    def _start(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """Start the job if it fits, and return whether it did. If not, reserve nodes if allowed."""
        reservations = self.reservations
        ignored = reservations.ignored_for(leaf, job)
        may_reserve = reservations.is_open_to(leaf) and reservations.may_reserve(leaf, job)
        fitting = self._fitting.get(ignored)
        if may_reserve or fitting is None or job.shape in fitting:
            reservations.ignore(ignored)
            places = place(self._partition.by_available, job.request.resources, job.at_least)
            if sum(places.values()) < job.at_least:
                if fitting is not None:
                    fitting.discard(job.shape)
                if may_reserve:
                    reserved = reservations.reserve(leaf, job, places)
                    job.last_reservation = job.last_reservation if self._dry else reserved
                    self._fitting.clear()
            elif not self._dry:
                self.granted += self._state.grant(job, places, self._now)
                self._fitting.clear()
                return True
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
