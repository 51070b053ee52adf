"""The rows of each batch of each epoch, as a `DataLoader`'s sampler gives them."""

import copy
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import Any

import torch
from torch.utils import data

from shoal.errors import InvalidArgument
from shoal.torch.data.attributes import reachable
from shoal.torch.data.generators import Generators

_CHUNK = 256  # batches that are planned at a time. The bits of a run depend on this number.
_KEPT_CHUNKS = 16
_STOCK = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler)
_STATELESS = (*_STOCK, data.WeightedRandomSampler, data.DistributedSampler, list, tuple, range)


class Plan:
    """A sampler's output by epoch and index. It is listed in chunks, so it may be endless.

    A sampler of the user's own class may remember earlier epochs, as by shuffling a list in place.
    So a copy of it is used, which runs through every epoch in order.
    """

    def __init__(self, loader: data.DataLoader[Any], seed: int) -> None:
        given = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._dataset, self._name = loader.dataset, type(_inner(given)).__name__
        self._first = self._copy(given)
        inner = _inner(self._first)
        require_whole(self._first)
        self._is_stateless = type(inner) in _STATELESS
        self.length = len(self._first) if isinstance(inner, _STATELESS) else None
        generator = getattr(inner, "generator", None)
        is_own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
        self._key = (seed, generator.initial_seed() if generator and is_own else None, "plan")
        self._chunks: dict[tuple[int, int], _Chunk] = {}
        self._reader: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None  # the epoch and the chunk that are listed next

    def rows(self, epoch: int, index: int) -> Any:
        return self._chunk(epoch, index // _CHUNK)[index % _CHUNK]

    def count(self, epoch: int, first: int, most: int) -> int:
        """Return how many batches an epoch has from `first` on, but no more than `most`."""
        for number in range(first // _CHUNK, (first + most - 1) // _CHUNK + 1):
            if (size := len(self._chunk(epoch, number))) < _CHUNK:
                return min(number * _CHUNK + size - first, most)
        return most

    def _chunk(self, epoch: int, number: int) -> "_Chunk":
        while (epoch, number) not in self._chunks:
            if self._next is None or self._next > (epoch, number):
                self._sampler = self._first if self._is_stateless else self._copy(self._first)
                self._generators, self._next = Generators(self._sampler), (0, 0)
            if self._is_stateless and self._next[0] < epoch:
                self._next = (epoch, 0)
            place, self._next = self._next, None  # an error makes the next call start again
            chunk = self._generators.call((*self._key, *place), self._list, *place)
            is_last = len(chunk) < _CHUNK
            self._next = (place[0] + 1, 0) if is_last else (place[0], place[1] + 1)
            self._chunks[place] = chunk
            if len(self._chunks) > _KEPT_CHUNKS:
                del self._chunks[next(iter(self._chunks))]
            if is_last and place[0] == epoch and place[1] < number:
                return _Chunk([])
        return self._chunks[epoch, number]

    def _list(self, epoch: int, number: int) -> "_Chunk":
        if number == 0:
            for holder in (self._dataset, self._sampler, getattr(self._sampler, "sampler", None)):
                set_epoch(holder, epoch)
            self._reader = iter(self._sampler)
        # A batch sampler may yield one list again and again, with new rows in it.
        entries = (rows[:] if type(rows) is list else rows for rows in self._reader)
        chunk = _Chunk(list(islice(entries, _CHUNK)))
        listed = number * _CHUNK + len(chunk)
        if self.length is not None and len(chunk) < _CHUNK and listed != self.length:
            raise InvalidArgument(
                f"the loader's {self._name} gave {listed} batches in epoch {epoch}, but its length "
                f"was {self.length}. Do not resize the data set inside the loop. A sampler whose "
                "length varies must derive from Sampler itself."
            )
        return chunk

    def _copy(self, sampler: Any) -> Any:
        """Return a copy that shares the data, with any `DistributedSampler` covering all of it."""
        shared = {id(self._dataset): self._dataset}
        for _, found in reachable(sampler):
            if type(found) is data.DistributedSampler:
                whole = data.DistributedSampler[Any](found.dataset, 1, 0, found.shuffle, found.seed)
                shared[id(found)] = whole  # type: ignore[assignment]
            elif isinstance(found, data.Dataset | torch.nn.Module) or type(found) in _STOCK:
                shared[id(found)] = found
        if type(inner := _inner(sampler)) in _STATELESS:
            shared.setdefault(id(inner), inner)
        try:
            return copy.deepcopy(sampler, shared)
        except (TypeError, RuntimeError) as error:
            raise InvalidArgument(
                f"the loader's sampler, a {self._name}, cannot be copied ({error}), so it cannot "
                "start again. Use a class that makes its iterator in __iter__."
            ) from None


class _Chunk:
    """Consecutive entries of a plan. Lists of whole numbers take 8 bytes a row."""

    def __init__(self, entries: list[Any]) -> None:
        self._size, self._entries = len(entries), entries
        if set(map(type, entries)) == {list} and set(map(type, chain(*entries))) == {int}:
            self._rows = array("q", chain(*entries))
            self._bounds, self._entries = array("q", accumulate(map(len, entries), initial=0)), []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        if self._entries or not self._size:
            return self._entries[index]
        return self._rows[self._bounds[index] : self._bounds[index + 1]].tolist()


def set_epoch(holder: Any, epoch: int) -> None:
    if callable(method := getattr(holder, "set_epoch", None)):
        method(epoch)


def require_whole(holder: Any) -> None:
    """Refuse a sampler in `holder` that gives one rank's part of the data."""
    for _, found in reachable(holder):
        replicas = getattr(found, "__dict__", {}).get("num_replicas")
        if isinstance(replicas, int) and replicas > 1:
            raise InvalidArgument(
                f"the loader's {type(found).__name__} gives only one of {replicas} parts of the "
                "data, but Run shares out the batches itself. Remove it, or give it "
                "num_replicas=1 and rank=0."
            )


def _inner(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler
