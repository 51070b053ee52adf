"""The backfill reservations of one scheduling cycle, and the rules for which jobs they block.

A job that does not fit makes a reservation, so that later jobs cannot take the node resources, or
the headroom under a queue's maximum, that it waits for. Reservations last for one cycle, so they
always follow the present order of jobs.

Two kinds of job may ignore a reservation: one whose time limit ends before the reservation is due,
and one that stays within its queue's guarantee when the reservation would take another queue beyond
its own.
"""

import math
from dataclasses import dataclass

from shoal.scheduler.allocate.backfill_planning import (
    free_at,
    headroom_at,
    reserve,
    spread_free_at,
)
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob

_MAX_RESERVATIONS = 4
_MAX_PER_LEAF = 2


@dataclass(eq=False, slots=True)
class BackfillReservation:
    """One job's reservation: of `places` on nodes, or of headroom under the queue `limit`.

    `borrows` is true if the job would take its leaf queue beyond its guarantee.
    """

    job: SchedulerJob
    leaf: QueueState
    borrows: bool
    places: Placement
    limit: QueueState | None = None
    _due: float | None = None

    @property
    def due(self) -> float:
        """The time by which time limits will have freed enough for the job, or infinity."""
        if self._due is None:
            job, (_, count, spread, _) = self.job, self.job.shape
            if self.limit:
                self._due = headroom_at(self.limit, self.job.need)
            elif spread:
                self._due = spread_free_at(self.places, job, spread)
            else:
                by_node = (free_at(n, job.size_on(n), most) for n, most in self.places.items())
                times = sorted([at for times in by_node for at in times])
                self._due = times[count - 1] if len(times) >= count else math.inf
        return self._due


IgnoredReservations = tuple[BackfillReservation, ...]


class Reservations:
    """The backfill reservations made so far in one scheduling cycle on one node partition."""

    def __init__(self, partition: NodePartition, now: float, last_end: float) -> None:
        self.on_nodes: list[BackfillReservation] = []
        self._partition, self._now, self._last_end = partition, now, last_end
        self.on_maximums: dict[QueueState, BackfillReservation] = {}
        self._ignored: IgnoredReservations = ()
        self._jobs: list[SchedulerJob] = []
        self._leaves: list[QueueState] = []

    @property
    def are_full(self) -> bool:
        return len(self.on_nodes) >= _MAX_RESERVATIONS

    def is_open_to(self, leaf: QueueState) -> bool:
        """Return whether the caps on reservations let another job of this leaf reserve nodes."""
        return len(self.on_nodes) < _MAX_RESERVATIONS and self._leaves.count(leaf) < _MAX_PER_LEAF

    def may_reserve(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """Return whether the job has no reservation of nodes yet, and qualifies for one."""
        return job not in self._jobs and self._could_start(leaf, job)

    def reserve(self, leaf: QueueState, job: SchedulerJob, ready: Placement) -> Placement:
        """Reserve nodes for the job, starting from the free places `ready`. Return the places."""
        places = reserve(self._partition, job, ready)
        self.on_nodes.append(BackfillReservation(job, leaf, _borrows(leaf, job), places))
        self._jobs.append(job)
        self._leaves.append(leaf)
        self._partition.change_reserved((job, places, 1))
        return places

    def blocking_maximum(self, leaf: QueueState, job: SchedulerJob) -> QueueState | None:
        """Return the queue whose maximum blocks the job, or None.

        The first job that a maximum blocks reserves the headroom under it, as a side effect.
        """
        for queue_state in leaf.chain:
            if queue_state.maximum == queue_state.total:
                continue
            if not queue_state.maximum.millicpus and job.request.label != self._partition.label:
                continue  # a queue without access to these nodes may still borrow them
            left = queue_state.maximum.minus(queue_state.used)
            reservation = self.on_maximums.get(queue_state)
            end = job.end_if_started(self._now)
            if reservation and self._binds(reservation, leaf, self._is_guaranteed(leaf, job), end):
                left = left.minus(reservation.job.need)
            if job.request.resources.count_in(left) < job.at_least:
                if not reservation and self._could_start(leaf, job):
                    self.on_maximums[queue_state] = BackfillReservation(
                        job, leaf, _borrows(leaf, job), {}, queue_state
                    )
                return queue_state
        return None

    def ignored_for(self, leaf: QueueState, job: SchedulerJob) -> IgnoredReservations:
        """Return the reservations of nodes that this job may ignore."""
        if not self.on_nodes:
            return ()
        is_guaranteed, end = self._is_guaranteed(leaf, job), job.end_if_started(self._now)
        if not is_guaranteed and end > self._last_end:
            return ()
        return tuple([r for r in self.on_nodes if not self._binds(r, leaf, is_guaranteed, end)])

    def ignored_by_time(self, shortest: float) -> IgnoredReservations:
        """Return the reservations that a job with a time limit of `shortest` could backfill."""
        if (end := self._now + shortest) > self._last_end:
            return ()
        return tuple(
            [reservation for reservation in self.on_nodes if end <= reservation.due < math.inf]
        )

    def ignored_within_guarantee(
        self, leaf: QueueState | None, also: IgnoredReservations
    ) -> IgnoredReservations:
        """Return `also`, and the reservations that a job within its guarantee may ignore.

        The job is one of `leaf`, or of any leaf if that is None.
        """
        return tuple([r for r in self.on_nodes if (r.borrows and r.leaf is not leaf) or r in also])

    def ignore(self, ignored: IgnoredReservations) -> None:
        """Update the nodes so that every reservation is in force except the `ignored` ones."""
        if ignored != self._ignored:
            changes = [
                (reservation.job, reservation.places, sign)
                for reservation in self.on_nodes
                if (sign := (reservation in self._ignored) - (reservation in ignored))
            ]
            self._partition.change_reserved(*changes)
            self._ignored = ignored

    def _binds(
        self, reservation: BackfillReservation, leaf: QueueState, is_guaranteed: bool, end: float
    ) -> bool:
        """Return whether the reservation blocks a job of `leaf` that would run until `end`."""
        if is_guaranteed and reservation.borrows and reservation.leaf is not leaf:
            return False
        return not (end <= self._last_end and end <= reservation.due < math.inf)

    def _is_guaranteed(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """Return whether the job asks for this partition and fits in its queue's guarantee."""
        return job.request.label == self._partition.label and not _borrows(leaf, job)

    def _could_start(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """Return whether the job qualifies for a reservation.

        An elastic job that only grows does not. Nor does a job that is too large for the usable
        nodes or for a queue's maximum, because it would block others indefinitely.
        """
        size, count = job.request.resources, job.at_least
        if job.is_growing or self._partition.capacity(job) < count:
            return False
        for queue_state in leaf.chain:
            if (
                queue_state.maximum != queue_state.total
                and size.count_in(queue_state.maximum) < count
            ):
                return False
        return True


def _borrows(leaf: QueueState, job: SchedulerJob) -> bool:
    """Return whether starting the job would take its leaf queue beyond its guarantee."""
    return not job.request.resources.fits_left(job.at_least, leaf.guaranteed, leaf.used)
