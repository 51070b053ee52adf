"""Copies between a device and pinned buffers, overlapped with work on the host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, pairwise

import numpy as np

from shoal.collective.transport.base import Array
from shoal.device.memory import Bytes, Device, DeviceEvent, DeviceStream

_SLOTS = 3  # one comes down, one is with the host, and one goes up


@dataclass(frozen=True, slots=True)
class ChunkCopy:
    """One chunk. Each piece of device memory comes with its offset in the chunk.

    `sources` fill `nbytes` on the host, and `targets` are filled from what the exchange returns.
    """

    nbytes: int
    sources: Sequence[tuple[int, Bytes]]
    targets: Sequence[tuple[int, Bytes]]


@dataclass(slots=True)
class _Slot:
    buffer: Array
    last_copy: DeviceEvent | None = None

    def settled(self) -> Array:
        """The buffer, once no copy reads or writes it."""
        if self.last_copy is not None:
            self.last_copy.synchronize()
            self.last_copy = None
        return self.buffer


class Pipeline:
    """Its streams and buffers are made on first use, and serve every later run."""

    def __init__(self, device: Device, slot_bytes: int) -> None:
        self.device = device
        self._slot_bytes = slot_bytes

    def run(self, steps: Iterable[ChunkCopy], exchange: Callable[[Array], Array]) -> None:
        """Pass each step's bytes to `exchange`, which returns them changed, or a new array.

        Copies follow what the caller's stream has queued. All are done when this returns or raises,
        so the library's allocator never needs to know of our streams.
        """
        # This orders the uploads too: each is queued after the host has waited for `_down`.
        self._down.wait(self.device.current_stream().record())
        fetched = map(self._fetch, steps, cycle(self._slots))
        try:
            # Looking ahead starts each download before the step ahead of it is exchanged.
            for current, _ in pairwise(chain(fetched, [None])):
                assert current is not None
                self._deliver(*current, exchange)
        finally:
            self._down.record().synchronize()
            self._up.record().synchronize()

    def _fetch(self, step: ChunkCopy, slot: _Slot) -> tuple[ChunkCopy, _Slot]:
        buffer = slot.settled()
        if step.sources and sum(len(source) for _, source in step.sources) < step.nbytes:
            buffer[: step.nbytes] = 0  # padding must not carry an earlier call's data to others
        for offset, source in step.sources:
            if len(source):
                self._down.download(source, buffer[offset : offset + len(source)])
        slot.last_copy = self._down.record()
        return step, slot

    def _deliver(self, step: ChunkCopy, slot: _Slot, exchange: Callable[[Array], Array]) -> None:
        buffer = slot.settled()
        chunk = buffer[: step.nbytes]
        result = exchange(chunk)
        if result is not chunk:
            buffer[: result.nbytes] = result.reshape(-1).view(np.uint8)
        for offset, target in step.targets:
            if len(target):
                self._up.upload(buffer[offset : offset + len(target)], target)
        slot.last_copy = self._up.record()

    @cached_property
    def _down(self) -> DeviceStream:
        return self.device.new_stream()

    @cached_property
    def _up(self) -> DeviceStream:
        return self.device.new_stream()

    @cached_property
    def _slots(self) -> list[_Slot]:
        return [_Slot(self.device.pinned(self._slot_bytes)) for _ in range(_SLOTS)]
