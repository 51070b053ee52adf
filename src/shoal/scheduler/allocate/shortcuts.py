"""The caches and early exits that let a scheduling cycle skip jobs that cannot start.

One more cache outlives the cycle. `QueueState.is_stalled` is set when a leaf's own limits block all
its jobs, and is cleared by any change to the leaf's usage, share, pending jobs or deadlines.
"""

from shoal.scheduler.allocate.backfill_reservations import IgnoredReservations, Reservations
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import Shape


class Shortcuts:
    """What a cycle has learnt about which jobs pending in `source` fit on the nodes of `partition`.

    The two differ only if `partition` lends its nodes.
    """

    def __init__(
        self, partition: NodePartition, source: NodePartition, reservations: Reservations
    ) -> None:
        self._partition, self._source, self._reservations = partition, source, reservations
        # The shapes that fit, for each set of reservations that a job may ignore. It may list too
        # many, which costs only a failed placement, but never too few.
        self.fitting: dict[IgnoredReservations, set[Shape]] = {}
        # For each leaf, how many of its first jobs are known to be unable to start.
        self.resume_at: dict[QueueState, int] = {}

    # Invalidation: these three methods are the only ones that take anything out of the caches.

    def after_grant(self, leaf: QueueState, position: int) -> None:
        """Update the caches after a grant to the job at `position` in the leaf's order."""
        self.fitting.clear()
        # A grant can raise the limit of a user whose job was skipped.
        self.resume_at[leaf] = 0 if leaf.limits_users else position

    def after_reservation(self) -> None:
        self.fitting.clear()

    def after_failed_placement(self, ignored: IgnoredReservations, shape: Shape) -> None:
        if fitting := self.fitting.get(ignored):
            fitting.discard(shape)

    # Questions

    def any_worker_fits(self) -> bool:
        """Return whether any pending worker may fit on any node. This ends most busy cycles."""
        sizes, reservations = self._source.least_sizes(), self._reservations
        for size in sizes:
            if self._partition.by_available.covers(size):
                return True
        by_time = reservations.ignored_by_time(self._source.shortest_time_limit)
        for reservation in reservations.ignored_within_guarantee(None, by_time):
            for node in reservation.places:
                for size in sizes:
                    if size.fits_in(node.free):
                        return True
        return False

    def only_guaranteed_can_start(self) -> bool:
        """Return whether only jobs within their queues' guarantees can still start."""
        if self._source is not self._partition or not self._reservations.are_full:
            return False
        by_time = self._reservations.ignored_by_time(self._source.shortest_time_limit)
        return not self._fitting_without(by_time)

    def shapes_that_may_fit(self, leaf: QueueState, source_leaf: QueueState) -> set[Shape]:
        """Return the shapes pending in `source_leaf` that may fit despite the reservations.

        `leaf` is the same queue in the partition whose nodes are used.
        """
        pending_jobs, reservations = source_leaf.pending_jobs, self._reservations
        by_time = reservations.ignored_by_time(pending_jobs.shortest_time_limit)
        for_any_job = self._fitting_without(by_time)
        shapes = pending_jobs.shapes.keys() & for_any_job if for_any_job else set()
        owed_cpus = leaf.guaranteed.millicpus - leaf.used.millicpus
        if pending_jobs.fewest_cpus > owed_cpus:
            return shapes
        if (ignored := reservations.ignored_within_guarantee(leaf, by_time)) != by_time:
            for shape in self._fitting_without(ignored):
                size, count, _, _ = shape
                if (
                    size.millicpus * count <= owed_cpus
                    and shape in pending_jobs.shapes
                    and size.fits_left(count, leaf.guaranteed, leaf.used)
                ):
                    shapes.add(shape)
        return shapes

    def _fitting_without(self, ignored: IgnoredReservations) -> set[Shape]:
        """Return the pending shapes that fit if the `ignored` reservations are not in force."""
        if (fitting := self.fitting.get(ignored)) is None:
            self._reservations.ignore(ignored)
            fitting = self._source.shapes_that_fit(self._partition.by_available)
            self.fitting[ignored] = fitting
        return fitting
