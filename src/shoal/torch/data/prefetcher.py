"""Loader processes that make the batches which a worker expects to need."""

import multiprocessing.util
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, get_worker_info

from shoal.torch.data.loader_process import follow_parent, forking_loaders
from shoal.torch.data.readers import Reader, Ticket, unchanged

Place = tuple[int, int]  # a batch's epoch and index


class Prefetcher:
    """An inner `DataLoader` with the user's settings, whose items are whole batches.

    Its sampler never ends: it gives the next wanted batch's ticket, or a blank. So the processes
    last from epoch to epoch, and through a change in which batches the worker owns.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        processes: int,
        reader: Reader,
        ticket_for: Callable[[int, int], Ticket],
    ) -> None:
        self._loader, self._processes = loader, processes
        self._reader, self._ticket_for = reader, ticket_for
        self._most = 2 * processes * (loader.prefetch_factor or 2)  # batches made ahead
        self._wanted: Iterator[Place] = iter(())
        self._latest: Place = (-1, 0)  # that was asked for
        self._urgent: Ticket | None = None
        self._sent: deque[Place | None] = deque()
        self._ready: dict[Place, _Result] = {}
        self._results: Iterator[_Result] | None = None

    def expect(self, upcoming: Iterator[Place]) -> None:
        self._wanted = upcoming

    def get(self, epoch: int, index: int) -> Any:
        """Return a batch, or raise the error with which it failed."""
        place = self._latest = (epoch, index)
        self._ready = {other: made for other, made in self._ready.items() if other >= place}
        if place not in self._ready and place not in self._sent:
            self._urgent = self._ticket_for(epoch, index)
        try:
            results = self._start() if self._results is None else self._results
            while place not in self._ready:
                result, arrived = next(results), self._sent.popleft()
                if arrived is not None and arrived >= place:
                    self._ready[arrived] = result
        except BaseException:  # results may no longer match their tickets
            self.close()
            raise
        batch, error = self._ready.pop(place)
        if error is not None:
            error.reraise()
        return batch

    def close(self) -> None:
        if self._results is not None:
            self._results, self._urgent = None, None
            self._sent.clear()
            self._ready.clear()
            self._stop()

    def _start(self) -> "Iterator[_Result]":
        loader, batches = self._loader, _WholeBatches(self._reader, self._loader.worker_init_fn)
        with warnings.catch_warnings(), forking_loaders():
            # The user's own loader has said so.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            inner = DataLoader(
                batches,
                batch_size=None,
                sampler=self._tickets(),
                collate_fn=unchanged,
                num_workers=self._processes,
                prefetch_factor=loader.prefetch_factor,
                timeout=loader.timeout,
                multiprocessing_context=loader.multiprocessing_context,
                worker_init_fn=_start_process,
                generator=torch.Generator(),
            )
            results = self._results = iter(inner)
        # Unlike `weakref.finalize`, this runs before multiprocessing waits for its children at
        # exit, and never in a forked process.
        self._stop = multiprocessing.util.Finalize(None, _stop, (results,), exitpriority=20)
        return results

    def _tickets(self) -> Iterator[Ticket | None]:
        while True:
            ticket, self._urgent = self._urgent or self._next_wanted(), None
            self._sent.append(ticket and (ticket.epoch, ticket.number))
            yield ticket

    def _next_wanted(self) -> Ticket | None:
        if len(self._ready) + len(self._sent) > self._most:
            return None
        try:
            for place in self._wanted:
                if place > self._latest and place not in self._ready and place not in self._sent:
                    return self._ticket_for(*place)
        except Exception:  # the sampler's, which comes again if its batch is ever needed
            self._wanted = iter(())
        return None


class _Result(NamedTuple):
    batch: Any = None
    error: Any = None


class _WholeBatches(Dataset[_Result]):
    """The inner loader's data set, which is indexed by tickets."""

    def __init__(self, reader: Reader, worker_init_fn: Callable[[int], None] | None) -> None:
        self.reader, self.worker_init_fn = reader, worker_init_fn

    def __getitem__(self, ticket: Ticket | None) -> _Result:
        try:
            return _Result(ticket and self.reader.read(ticket))
        except Exception:
            return _Result(error=ExceptionWrapper(where="in a loader process"))  # type: ignore[no-untyped-call]


def _start_process(number: int) -> None:
    follow_parent()
    info = get_worker_info()
    assert info is not None
    batches = info.dataset
    assert isinstance(batches, _WholeBatches)
    object.__setattr__(info, "dataset", batches.reader.dataset)  # where the user's code looks
    if batches.worker_init_fn is not None:
        batches.worker_init_fn(number)


def _stop(results: Any) -> None:
    """End the processes of a `DataLoader`'s iterator, for which torch has no public method."""
    try:
        results._shutdown_workers()
    finally:
        for process in results._workers:
            process.kill()  # one that is stuck ignores torch's SIGTERM
            process.join()
