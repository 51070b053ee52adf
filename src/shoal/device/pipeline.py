"""Copies between a device and pinned buffers, overlapped with work on the host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, pairwise

import numpy as np

from shoal.collective.transport.base import Array
from shoal.device.memory import Bytes, Device, DeviceEvent, DeviceStream

_SLOTS = 3  # one downloading, one in the host's collective, and one uploading


@dataclass(frozen=True, slots=True)
class ChunkCopy:
    """The copies between device and host for one chunk, as (offset in the chunk, device memory).

    `sources` are downloaded into a host buffer of `nbytes`. `targets` are uploaded from the result
    of the collective on that buffer.
    """

    nbytes: int
    sources: Sequence[tuple[int, Bytes]]
    targets: Sequence[tuple[int, Bytes]]


@dataclass(slots=True)
class _Slot:
    """A pinned host buffer, and the event of the last copy that used it."""

    buffer: Array
    last_copy: DeviceEvent | None = None

    def wait_until_idle(self) -> Array:
        """Wait until no copy reads or writes the buffer, and return it."""
        if self.last_copy is not None:
            self.last_copy.synchronize()
            self.last_copy = None
        return self.buffer


class Pipeline:
    """A pipeline that overlaps the download, the host collective and the upload of chunks.

    Its streams and pinned buffers are made on first use, and serve every later run.
    """

    def __init__(self, device: Device, slot_bytes: int) -> None:
        self.device = device
        self._slot_bytes = slot_bytes

    def run(self, steps: Iterable[ChunkCopy], exchange: Callable[[Array], Array]) -> None:
        """Download each chunk of `steps`, pass it to `exchange`, and upload what that returns.

        `exchange` returns the chunk, changed in place, or a new array. Copies follow what the
        caller's stream has queued. All are done when this returns or raises, so the library's
        allocator never needs to know of our streams.
        """
        # This orders the uploads too: each is queued after the host has waited for `_down`.
        self._down.wait(self.device.current_stream().record())
        fetched = map(self._download, steps, cycle(self._slots))
        try:
            # Looking ahead starts each download before the step ahead of it is exchanged.
            for current, _ in pairwise(chain(fetched, [None])):
                assert current is not None
                self._exchange_and_upload(*current, exchange)
        finally:
            self._down.record().synchronize()
            self._up.record().synchronize()

    def _download(self, step: ChunkCopy, slot: _Slot) -> tuple[ChunkCopy, _Slot]:
        buffer = slot.wait_until_idle()
        if step.sources and sum(len(source) for _, source in step.sources) < step.nbytes:
            buffer[: step.nbytes] = 0  # padding must not carry an earlier call's data to others
        for offset, source in step.sources:
            if len(source):
                self._down.download(source, buffer[offset : offset + len(source)])
        slot.last_copy = self._down.record()
        return step, slot

    def _exchange_and_upload(
        self, step: ChunkCopy, slot: _Slot, exchange: Callable[[Array], Array]
    ) -> None:
        buffer = slot.wait_until_idle()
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
