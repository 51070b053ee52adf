"""The sources in which any batch can be made without those before it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from shoal.torch.data.batches import Batches, MissingBatch, Span
from shoal.torch.data.copies import copy_of
from shoal.torch.data.plan import Plan
from shoal.torch.data.prefetcher import Prefetcher
from shoal.torch.data.readers import RowReader, Ticket


class Listed(Batches):
    """Batches that are all in memory."""

    def __init__(self, batches: Any) -> None:
        self.length, self._batches = len(batches), batches

    def get(self, epoch: int, index: int) -> Any:
        return copy_of(self._batches[index])


class Indexed(Batches):
    """A sequence that makes a batch when it is indexed."""

    _pins = False

    def __init__(self, source: Any, seed: int, length: int | None) -> None:
        self.length, self._reader = length, RowReader(source, seed)
        self._span = Span(0, 0, 0, False)
        self._held: dict[int, Any] = {}

    def hold(self, span: Span) -> None:
        if span != self._span:
            self._span, self._held = span, {}

    def get(self, epoch: int, index: int) -> Any:
        span = self._span
        if epoch != span.epoch or not 0 <= index - span.first < span.size:
            return copy_of(self._make(epoch, index), self._pins)  # it may be a view of the data
        if index not in self._held:
            self._held[index] = self._make(epoch, index)
        return copy_of(self._held[index], self._pins)

    def sample(self, span: Span) -> Any:
        self.hold(span)
        return super().sample(span)

    def close(self) -> None:
        self._held = {}

    def _make(self, epoch: int, index: int) -> Any:
        return self._reader.read(Ticket(epoch, index, index))


class Sampled(Indexed):
    """The batches of a `DataLoader` over a map-style data set."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._plan, self._pins = Plan(loader, seed), pins_memory(loader)
        super().__init__(loader, seed, self._plan.length)
        self._prefetcher = None
        if loader.num_workers:
            self._prefetcher = Prefetcher(loader, loader.num_workers, self._reader, self._ticket)

    def span(self, epoch: int, first: int, most: int) -> Span:
        if self.length is not None:
            return super().span(epoch, first, most)
        found = self._plan.count(epoch, first, most + 1)
        if found <= 0:
            raise MissingBatch(
                f"the loader's sampler has no batch {first} in epoch {epoch}. It must give at "
                "least one in each epoch, and the same ones in every worker and every run."
            )
        return Span(epoch, first, min(found, most), found <= most)

    def expect(self, upcoming: Iterator[tuple[int, int]]) -> None:
        if self._prefetcher is not None:
            self._prefetcher.expect(upcoming)

    def close(self) -> None:
        super().close()
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _make(self, epoch: int, index: int) -> Any:
        if self._prefetcher is not None:
            return self._prefetcher.get(epoch, index)
        return self._reader.read(self._ticket(epoch, index))

    def _ticket(self, epoch: int, index: int) -> Ticket:
        return Ticket(epoch, index, self._plan.rows(epoch, index))


def pins_memory(source: Any) -> bool:
    return isinstance(source, DataLoader) and source.pin_memory and torch.cuda.is_available()
