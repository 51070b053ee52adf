"""The cluster as it will be once some workers have gone, for as long as a decision takes."""

from collections.abc import Iterable
from typing import Self

from shoal.scheduler.books import Books
from shoal.scheduler.model import Request
from shoal.scheduler.placement import place
from shoal.scheduler.preemption.snapshot import Slot
from shoal.scheduler.state import Job, Worker, count_in


class Paper:
    def __init__(self, books: Books, gone: Iterable[int]) -> None:
        self._books = books
        self.gone: dict[Worker, None] = {}
        for serial in gone:
            self.vacate(books.workers[serial], 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in list(self.gone):
            self.vacate(worker, -1)

    def vacate(self, worker: Worker, sign: int) -> None:
        """Take a worker out (1), or put it back (-1)."""
        node, pool = worker.node, self._books.pools[worker.node.spec.label]
        node.free = node.free.plus(worker.size, sign)
        pool.refile(node)
        pool.leaf(worker.job).charge(worker.job, -sign)
        if sign > 0:
            self.gone[worker] = None
        else:
            del self.gone[worker]


class Room:
    """How many workers of one job would fit, as picks are made and put back on paper."""

    def __init__(self, books: Books, paper: Paper) -> None:
        self.count = 0
        self._books, self._paper = books, paper
        self._request: Request

    def measure(self, job: Job) -> None:
        rooms, self._request = self._books.home(job).rooms, job.request
        self.count = sum(place(rooms, job.request.resources, job.at_most).values())

    def vacate(self, slot: Slot, sign: int) -> None:
        worker, request = self._books.workers[slot.serial], self._request
        before = count_in(request.resources, worker.node.room)
        self._paper.vacate(worker, sign)
        if worker.node.spec.label == request.label:
            self.count += count_in(request.resources, worker.node.room) - before
