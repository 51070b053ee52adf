"""The dry run of a preemption: what would fit if some workers were gone."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Self

from shoal.scheduler.allocate.placement import place
from shoal.scheduler.preemption.snapshot import WorkerSnapshot
from shoal.scheduler.spread import Spread
from shoal.scheduler.state.records import SchedulerJob, SchedulerNode, SchedulerWorker
from shoal.scheduler.state.scheduler_state import SchedulerState


class DryRun:
    """A context that frees workers' resources in the live state, and restores them on exit.

    `gone` holds the serials of the workers to free from the start.
    """

    def __init__(self, state: SchedulerState, gone: Iterable[int]) -> None:
        self._state = state
        self.gone: dict[SchedulerWorker, None] = {}
        for serial in gone:
            self.vacate(state.workers[serial], 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in list(self.gone):
            self.vacate(worker, -1)

    def vacate(self, worker: SchedulerWorker, sign: int) -> None:
        """Free a worker's resources on its node and queue (`sign` 1), or restore them (-1)."""
        node, partition = worker.node, self._state.partitions[worker.node.spec.label]
        node.free = node.free.plus(worker.size, sign)
        partition.reindex(node)
        partition.leaf(worker.job).charge(worker.job, -sign, worker.size)
        if sign > 0:
            self.gone[worker] = None
        else:
            del self.gone[worker]


class FitCounter:
    """A running count of how many workers of one pending job would fit during a dry run."""

    def __init__(self, state: SchedulerState, dry_run: DryRun) -> None:
        self.count = 0
        self._state, self._dry_run = state, dry_run
        self._job: SchedulerJob
        self._spread: Spread | None = None
        self._room: Counter[int] = Counter()  # for a spread gang: nodes, by the workers that fit

    def measure(self, job: SchedulerJob) -> None:
        """Start counting for this job, from the resources that are available."""
        by_available, self._job = self._state.home(job).by_available, job
        size, _, self._spread, choice = job.shape
        if self._spread and not choice:
            self._room.clear()
            for available, nodes in by_available.items.items():
                self._room[size.count_in(available)] += len(nodes)
            self.count = self._spread.placeable(self._room.items())
        else:
            self.count = sum(place(by_available, job, job.at_most).values())

    def goal_on(self, node: SchedulerNode) -> Callable[[], bool]:
        """Return a test of whether freeing this node has since let more of the job fit."""
        if self._spread:
            count = self.count
            return lambda: self.count > count
        job = self._job
        before = job.count_on(node, node.available)
        return lambda: job.count_on(node, node.available) > before

    def vacate(self, victim: WorkerSnapshot, sign: int) -> None:
        """Free (`sign` 1) or restore (-1) a victim's resources, and update the count."""
        worker, request = self._state.workers[victim.serial], self._job.request
        if request.node_choice:
            self._dry_run.vacate(worker, sign)
            self.measure(self._job)
            return
        before = request.resources.count_in(worker.node.available)
        self._dry_run.vacate(worker, sign)
        if worker.node.spec.label == request.label:
            after = request.resources.count_in(worker.node.available)
            if self._spread:
                self._room[before] -= 1
                self._room[after] += 1
                self.count = self._spread.placeable(self._room.items())
            else:
                self.count += after - before
