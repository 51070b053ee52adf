"""The code that makes a batch from its ticket, in a worker or in one of its loader processes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from shoal.torch.data.generators import Generators
from shoal.torch.data.loader_process import forking_loaders
from shoal.torch.data.plan import set_epoch


class Ticket(NamedTuple):
    """A request for one batch."""

    epoch: int
    number: int
    rows: Any = None


class Stream(Enum):
    """What a stream gives in place of a batch. A member stays itself between processes."""

    END = 0


class Reader(ABC):
    """A data set with its `collate_fn`. Without a loader, each item is a whole batch."""

    def __init__(self, source: Any, seed: int) -> None:
        is_loader = isinstance(source, DataLoader)
        self.dataset = source.dataset if is_loader else source
        self._collate = source.collate_fn if is_loader else unchanged
        self._is_batched = is_loader and source.batch_sampler is not None
        self._seed = seed

    @abstractmethod
    def read(self, ticket: Ticket) -> Any: ...

    @cached_property
    def _generators(self) -> Generators:
        # They are looked for late, since `worker_init_fn` may make some.
        return Generators(self.dataset, self._collate)

    def _seeded(self, ticket: Ticket, function: Any, *arguments: Any) -> Any:
        key, threads = (self._seed, "batch", ticket.epoch, ticket.number), torch.get_num_threads()
        if threads == 1:
            return self._generators.call(key, function, *arguments)
        torch.set_num_threads(1)  # as in a loader process, since a sum's bits depend on it
        try:
            return self._generators.call(key, function, *arguments)
        finally:
            torch.set_num_threads(threads)


class RowReader(Reader):
    """The reader of a map-style data set."""

    _epoch: int | None = None

    def read(self, ticket: Ticket) -> Any:
        if ticket.epoch != self._epoch:
            self._seeded(Ticket(ticket.epoch, -1), set_epoch, self.dataset, ticket.epoch)
            self._epoch = ticket.epoch
        return self._seeded(ticket, self._fetch, ticket.rows)

    def _fetch(self, rows: Any) -> Any:
        dataset = self.dataset
        if not self._is_batched:
            return self._collate(dataset[rows])
        if fetch_all := getattr(dataset, "__getitems__", None):
            return self._collate(fetch_all(rows))
        return self._collate([dataset[row] for row in rows])


class StreamReader(Reader):
    """The reader of a stream. It skips ahead to a later batch, and starts again for an earlier."""

    def __init__(self, source: Any, seed: int) -> None:
        super().__init__(source, seed)
        self._size = source.batch_size if self._is_batched else 1
        self._fewest = self._size if self._is_batched and source.drop_last else 1
        self._items: Iterator[Any] = iter(())
        self._next: Ticket | None = None

    def read(self, ticket: Ticket) -> Any:
        place, self._next = self._next, None  # an error makes the next call start again
        if place is None or place.epoch != ticket.epoch or place.number > ticket.number:
            place = Ticket(ticket.epoch, 0)
        with forking_loaders():  # the stream may hold a `DataLoader` of its own
            for number in range(place.number, ticket.number):
                self._seeded(Ticket(ticket.epoch, number), self._take, ticket.epoch, number)
            batch = self._seeded(ticket, self._fetch, ticket)
        self._next = Ticket(ticket.epoch, ticket.number + 1)
        return batch

    def _fetch(self, ticket: Ticket) -> Any:
        items = self._take(ticket.epoch, ticket.number)
        if len(items) < self._fewest:
            self._items = iter(())
            return Stream.END
        return self._collate(items if self._is_batched else items[0])

    def _take(self, epoch: int, number: int) -> list[Any]:
        if number == 0:
            set_epoch(self.dataset, epoch)
            self._items = iter(self.dataset)
        return list(islice(self._items, self._size))


def unchanged(value: Any) -> Any:
    return value
