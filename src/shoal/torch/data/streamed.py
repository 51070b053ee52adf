"""The source for a stream, all of which every worker reads."""

from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from shoal.torch.data.batches import Batches, MissingBatch, Span
from shoal.torch.data.copies import copy_of
from shoal.torch.data.indexed import pins_memory
from shoal.torch.data.prefetcher import Prefetcher
from shoal.torch.data.readers import Stream, StreamReader, Ticket


class Streamed(Batches):
    """The batches of a stream, of which it keeps the latest span's and the one after them.

    Its length is never trusted, since that of an `IterableDataset` is often an estimate.
    """

    length = None

    def __init__(self, source: Any, seed: int) -> None:
        self._reader, self._pins = StreamReader(source, seed), pins_memory(source)
        self._window: dict[tuple[int, int], Any] = {}
        self._deferred: tuple[tuple[int, int], Exception] | None = None
        self._prefetcher = None
        if isinstance(source, DataLoader) and source.num_workers:
            # With more than one, the batches would depend on how many there are.
            self._prefetcher = Prefetcher(source, 1, self._reader, Ticket)

    def span(self, epoch: int, first: int, most: int) -> Span:
        places = [(epoch, index) for index in range(first, first + most + 1)]
        self._window = {place: self._window[place] for place in places if place in self._window}
        for size, place in enumerate(places):
            if place not in self._window:
                try:
                    self._window[place] = self._read(*place)
                except Exception as error:
                    if size < most:
                        raise
                    self._deferred = place, error  # only the next span needs this batch
                    break
            if self._window[place] is Stream.END:
                return Span(epoch, first, size, True) if size else self._refuse(*place)
        return Span(epoch, first, most, False)

    def get(self, epoch: int, index: int) -> Any:
        place = (epoch, index)
        batch = self._window[place] if place in self._window else self._read(*place)
        return self._refuse(*place) if batch is Stream.END else copy_of(batch, self._pins)

    def close(self) -> None:
        self._window = {}
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _read(self, epoch: int, index: int) -> Any:
        if self._deferred is not None and self._deferred[0] == (epoch, index):
            raise self._deferred[1]
        if self._prefetcher is None:
            # A stream may fill one buffer again and again.
            return copy_of(self._reader.read(Ticket(epoch, index)))
        self._prefetcher.expect((epoch, later) for later in count(index + 1))
        return self._prefetcher.get(epoch, index)

    def _refuse(self, epoch: int, index: int) -> Span:
        raise MissingBatch(
            f"the stream, a {type(self._reader.dataset).__name__}, has no batch {index} in epoch "
            f"{epoch}. Its __iter__ must start from the beginning each time, and give the same "
            "items in every worker and every run."
        )
