"""The cluster as it will be once some workers have gone, for as long as a decision takes."""

from collections.abc import Iterable
from typing import Self

from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Request
from shoal.scheduler.preemption.snapshot import WorkerSnapshot
from shoal.scheduler.state.records import SchedulerJob, SchedulerWorker, count_in
from shoal.scheduler.state.scheduler_state import SchedulerState


class DryRun:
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
        """Take a worker out (1), or put it back (-1)."""
        node, partition = worker.node, self._state.partitions[worker.node.spec.label]
        node.free = node.free.plus(worker.size, sign)
        partition.refile(node)
        partition.leaf(worker.job).charge(worker.job, -sign)
        if sign > 0:
            self.gone[worker] = None
        else:
            del self.gone[worker]


class FitCounter:
    """How many workers of one job would fit, as picks are made and put back on paper."""

    def __init__(self, state: SchedulerState, paper: DryRun) -> None:
        self.count = 0
        self._state, self._paper = state, paper
        self._request: Request

    def measure(self, job: SchedulerJob) -> None:
        by_available, self._request = self._state.home(job).by_available, job.request
        self.count = sum(place(by_available, job.request.resources, job.at_most).values())

    def vacate(self, slot: WorkerSnapshot, sign: int) -> None:
        worker, request = self._state.workers[slot.serial], self._request
        before = count_in(request.resources, worker.node.available)
        self._paper.vacate(worker, sign)
        if worker.node.spec.label == request.label:
            self.count += count_in(request.resources, worker.node.available) - before
