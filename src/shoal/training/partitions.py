"""The assignment of data partitions to workers, and a worker's cache of loaded partitions."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from shoal.training.context import TaskContext, call_user


def home_blocks(count: int, workers: int, start: int = 0) -> list[range]:
    """Split `count` partitions into a default range for each worker, of near-equal lengths.

    They are found by halving, as the reduction tree is, so they tend to be whole subtrees of it.
    """
    if workers == 1:
        return [range(start, start + count)]
    left_workers = (workers + 1) // 2
    left = -(-count * left_workers // workers)
    return home_blocks(left, left_workers, start) + home_blocks(
        count - left, workers - left_workers, start + left
    )


def assign(count: int, loaded: Sequence[Collection[int]], *, avoid_loads: bool) -> list[int]:
    """Return the worker that owns each partition, given the partitions that each has loaded.

    Shares are even, and within that as few partitions as possible move. With `avoid_loads`, a
    partition that anybody has loaded stays with somebody who has, even if shares are then uneven.
    """
    homes = home_blocks(count, len(loaded))
    vacancies = [len(home) for home in homes]
    holders: list[list[int]] = [[] for _ in range(count)]
    for worker, partitions in enumerate(loaded):
        for partition in partitions:
            holders[partition].append(worker)
    owners = [-1] * count

    def give(partition: int, worker: int) -> None:
        owners[partition] = worker
        vacancies[worker] -= 1

    # The worker with the fewest loaded chooses first, as it has the fewest ways to fill its share.
    for worker in sorted(range(len(loaded)), key=lambda worker: len(loaded[worker])):
        home = homes[worker]
        for partition in sorted(loaded[worker], key=lambda p: (p not in home, p)):
            if vacancies[worker] > 0 and owners[partition] < 0:
                give(partition, worker)
    for worker, home in enumerate(homes):
        for partition in home:
            if owners[partition] < 0 and avoid_loads and holders[partition]:
                give(partition, max(holders[partition], key=vacancies.__getitem__))
            elif owners[partition] < 0 and vacancies[worker] > 0:
                give(partition, worker)
    worker = 0
    for partition in range(count):
        if owners[partition] < 0:
            while vacancies[worker] <= 0:
                worker += 1
            give(partition, worker)
    return owners


class PartitionCache:
    """The data partitions that this worker has loaded.

    Those that it does not own any more are kept in case they come back, as long as the cache holds
    no more than `capacity`: the share that the worker must be able to hold in any case.
    """

    def __init__(self, load: Callable[[int], Any] | None, seed: int, capacity: int) -> None:
        self._load = load
        self._seed = seed
        self._capacity = capacity
        self._data: dict[int, Any] = {}

    @property
    def loaded(self) -> list[int]:
        return list(self._data)

    def get(self, partition: int) -> Any:
        if self._load is None:
            return None
        if partition not in self._data:
            context = TaskContext("load", self._seed, None, partition)
            self._data[partition] = call_user(context, self._load, partition)
        return self._data[partition]

    def evict_for(self, wanted: Collection[int]) -> None:
        """Drop other partitions, oldest first, until those in `wanted` fit in the capacity."""
        spare = [partition for partition in self._data if partition not in wanted]
        for partition in spare[: max(0, len(spare) + len(wanted) - self._capacity)]:
            del self._data[partition]
