"""The cluster as it will be once some workers have gone, for as long as a decision takes."""

from collections.abc import Iterable
from typing import Self

from shoal.scheduler.books import Books
from shoal.scheduler.state import Worker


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
        node.free = node.free.plus(worker.size.times(sign))
        pool.refile(node)
        pool.leaf(worker.job).charge(worker.job, -sign)
        if sign > 0:
            self.gone[worker] = None
        else:
            del self.gone[worker]
