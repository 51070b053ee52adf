"""The reservations of one pass, and whom they bind.

A job that does not fit reserves: those behind it cannot take the room, or the part of a queue's
maximum, that it waits for. Reservations last for the pass, so they always follow the present order.
Two kinds of job may use reserved room: one whose time limit ends before the reservation is due, and
one that stays within its guarantee when the reservation is another queue's attempt to borrow.
"""

import math
from dataclasses import dataclass

from shoal.scheduler.allocate.backfill_planning import free_at, headroom_at, reserve
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Placement, SchedulerJob

_MOST = 4
MOST_IN_ONE_LEAF = 2


@dataclass(eq=False, slots=True)
class BackfillReservation:
    """A reservation: of `places`, or, if a queue's maximum is in the way, of its headroom."""

    job: SchedulerJob
    leaf: QueueState
    borrows: bool
    places: Placement
    limit: QueueState | None = None
    _due: float | None = None

    @property
    def due(self) -> float:
        """When time limits will have freed enough of it."""
        if self._due is None:
            size, count = self.job.shape
            if self.limit:
                self._due = headroom_at(self.limit, self.job.need)
            else:
                places = self.places.items()
                times = sorted([at for node, most in places for at in free_at(node, size, most)])
                self._due = times[count - 1] if len(times) >= count else math.inf
        return self._due


IgnoredReservations = tuple[BackfillReservation, ...]


class Reservations:
    def __init__(self, partition: NodePartition, now: float, last_end: float) -> None:
        self.on_nodes: list[BackfillReservation] = []
        self._partition, self._now, self._last_end = partition, now, last_end
        self._on_limits: dict[QueueState, BackfillReservation] = {}
        self._lifted: IgnoredReservations = ()
        self._holders: list[SchedulerJob] = []
        self._leaves: list[QueueState] = []

    @property
    def are_full(self) -> bool:
        return len(self.on_nodes) >= _MOST

    def is_open_to(self, leaf: QueueState) -> bool:
        return len(self.on_nodes) < _MOST and self._leaves.count(leaf) < MOST_IN_ONE_LEAF

    def may_reserve(self, leaf: QueueState, job: SchedulerJob) -> bool:
        return job not in self._holders and self._could_start(leaf, job)

    def reserve(self, leaf: QueueState, job: SchedulerJob, ready: Placement) -> Placement:
        places = reserve(self._partition, job, ready)
        self.on_nodes.append(BackfillReservation(job, leaf, _borrows(leaf, job), places))
        self._holders.append(job)
        self._leaves.append(leaf)
        self._partition.keep((job.request.resources, places, 1))
        return places

    def limit_in_the_way(self, leaf: QueueState, job: SchedulerJob) -> QueueState | None:
        """The queue whose maximum holds the job back. The first such job reserves its headroom."""
        is_lent = job.request.label != self._partition.label
        for queue_state in leaf.chain:
            if queue_state.maximum == queue_state.total or (
                is_lent and not queue_state.maximum.millicpus
            ):
                continue
            left, hold = (
                queue_state.maximum.minus(queue_state.used),
                self._on_limits.get(queue_state),
            )
            end = job.end_if_started(self._now)
            if hold and self._binds(hold, leaf, self._is_owner(leaf, job), end):
                left = left.minus(hold.job.need)
            if job.request.resources.count_in(left) < job.at_least:
                if not hold and self._could_start(leaf, job):
                    self._on_limits[queue_state] = BackfillReservation(
                        job, leaf, _borrows(leaf, job), {}, queue_state
                    )
                return queue_state
        return None

    def lifted_for(self, leaf: QueueState, job: SchedulerJob) -> IgnoredReservations:
        if not self.on_nodes:
            return ()
        is_owner, end = self._is_owner(leaf, job), job.end_if_started(self._now)
        if not is_owner and end > self._last_end:
            return ()
        return tuple([h for h in self.on_nodes if not self._binds(h, leaf, is_owner, end)])

    def lifted_by_time(self, shortest: float) -> IgnoredReservations:
        """Those that may not bind a job that runs for `shortest` or longer."""
        if (end := self._now + shortest) > self._last_end:
            return ()
        return tuple([hold for hold in self.on_nodes if end <= hold.due < math.inf])

    def lifted_for_owner(
        self, leaf: QueueState | None, also: IgnoredReservations
    ) -> IgnoredReservations:
        """Those that do not bind a job within the guarantee of `leaf`, or of some leaf."""
        return tuple([h for h in self.on_nodes if (h.borrows and h.leaf is not leaf) or h in also])

    def lift(self, lifted: IgnoredReservations) -> None:
        """Have the nodes keep room for every reservation but these."""
        if lifted != self._lifted:
            changes = [
                (hold.job.request.resources, hold.places, sign)
                for hold in self.on_nodes
                if (sign := (hold in self._lifted) - (hold in lifted))
            ]
            self._partition.keep(*changes)
            self._lifted = lifted

    def _binds(
        self, hold: BackfillReservation, leaf: QueueState, is_owner: bool, end: float
    ) -> bool:
        if is_owner and hold.borrows and hold.leaf is not leaf:
            return False
        return not (end <= self._last_end and end <= hold.due < math.inf)

    def _is_owner(self, leaf: QueueState, job: SchedulerJob) -> bool:
        return job.request.label == self._partition.label and not _borrows(leaf, job)

    def _could_start(self, leaf: QueueState, job: SchedulerJob) -> bool:
        """A job that grows, or waits for nodes to come back or a wider limit, holds nobody up."""
        size, count = job.request.resources, job.at_least
        if job.is_growing or self._partition.capacity(size) < count:
            return False
        for queue_state in leaf.chain:
            if (
                queue_state.maximum != queue_state.total
                and size.count_in(queue_state.maximum) < count
            ):
                return False
        return True


def _borrows(leaf: QueueState, job: SchedulerJob) -> bool:
    return not job.request.resources.fits_left(job.at_least, leaf.guaranteed, leaf.used)
