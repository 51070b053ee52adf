"""The shared-memory transport, for two ranks on one host."""

from collections.abc import Callable
from itertools import cycle
from typing import Any, NoReturn

import numpy as np

from shoal.collective.transport.base import HEADER_BYTES, Array, Combine, Swap
from shoal.collective.transport.shared_segment import BATCH, SLOTS, RingBuffer, RingBuffers
from shoal.collective.transport.waiting import Waiter

_LENGTH_BYTES = 8
_MAX_SHAPES = 256
_QUICK_TRIES = (None,) * 32

_Frame = tuple[slice, Array]


class _TypedSlots(dict[np.dtype[Any], list[Array]]):
    """Cached views of a ring buffer's slots, by dtype. A new view costs more than a small copy."""

    def __init__(self, ring: RingBuffer) -> None:
        self._ring = ring

    def __missing__(self, dtype: np.dtype[Any]) -> list[Array]:
        ring = self._ring
        count = ring.slot_bytes // dtype.itemsize
        self[dtype] = [np.frombuffer(ring.memory, dtype, count, start) for start in ring.offsets]
        return self[dtype]


class SharedMemoryTransport:
    """A channel to one peer through a ring buffer of shared memory in each direction.

    Data crosses a slot at a time, so the sender's and the receiver's copies overlap.
    """

    def __init__(self, peer: int, rings: RingBuffers, waiter: Waiter) -> None:
        self._peer = peer
        self._waiter = waiter
        self._out, self._in = rings
        self._out_slots, self._in_slots = map(_TypedSlots, rings)
        self._memory = self._out.memory
        self._lengths = memoryview(self._memory).cast("q")
        self._longest_inline = self._out.slot_bytes - _LENGTH_BYTES
        self._next_out = cycle(range(SLOTS)).__next__
        self._next_in = cycle(range(SLOTS)).__next__
        self._frames: dict[tuple[object, ...], list[list[_Frame]]] = {}

    def post(self, a: Array) -> None:
        slots = self._out_slots[a.dtype]
        step = len(slots[0])
        while len(a) > step:
            slots[self._next_free_slot()][...] = a[:step]
            self._out.filled.post()
            a = a[step:]
        if len(a):
            slots[self._next_free_slot()][: len(a)] = a
            self._out.filled.post()

    def post_message(self, data: bytes) -> None:
        length = len(data)
        start = self._out.offsets[self._next_free_slot()] + _LENGTH_BYTES
        self._lengths[start // _LENGTH_BYTES - 1] = length
        if length <= self._longest_inline:
            self._memory[start : start + length] = data
            self._out.filled.post()
        else:
            self._out.filled.post()
            self.post(np.frombuffer(data, np.uint8))

    def flush(self) -> None:
        """Do nothing: `post` copies the data into shared memory, so none is ever left to send."""

    def recv_into(self, a: Array) -> None:
        slots = self._in_slots[a.dtype]
        step = len(slots[0])
        while len(a) > step:
            a[:step] = slots[self._next_filled_slot()]
            a = a[step:]
        if len(a):
            a[...] = slots[self._next_filled_slot()][: len(a)]

    def recv_combine(self, left: Array, out: Array, combine: Combine) -> None:
        slots = self._in_slots[out.dtype]
        step = len(slots[0])
        while len(out) > step:
            combine(left[:step], slots[self._next_filled_slot()], out=out[:step])
            left, out = left[step:], out[step:]
        if len(out):
            combine(left, slots[self._next_filled_slot()][: len(out)], out=out)

    def recv_message(self) -> bytes:
        start = self._in.offsets[self._next_filled_slot()] + _LENGTH_BYTES
        length = self._lengths[start // _LENGTH_BYTES - 1]
        if length <= self._longest_inline:
            return self._memory[start : start + length]
        whole = np.empty(length, np.uint8)
        self.recv_into(whole)
        return whole.tobytes()

    def swapper(
        self,
        like: Array,
        header: Callable[[], bytes],
        on_mismatch: Callable[[bytes], NoReturn],
        is_first: bool,
    ) -> Swap:
        outgoing, incoming = self._frames.get((like.dtype, like.shape)) or self._frames_like(like)
        memory, next_out, next_in = self._memory, self._next_out, self._next_in
        post, is_full = self._out.filled.post, self._out.freed.missed
        free, is_empty = self._in.freed.post, self._in.filled.missed

        # `_next_free_slot` and `_next_filled_slot` are inlined, as calling them would take a tenth
        # of a small collective's time.
        def swap(a: Array, sending: bool) -> tuple[Array, Array]:
            slot = next_out()
            if not slot % BATCH and is_full():
                self._waiter.take(self._out.freed, self._peer)
            place, mine = outgoing[slot]
            memory[place] = head = header()
            if sending:
                mine[...] = a
            post()
            slot = next_in()
            if not slot % BATCH:
                free()
            place, theirs = incoming[slot]
            if is_empty() and is_empty():
                self._await_filled()
            if memory[place] != head:
                on_mismatch(head)
            return (mine, theirs) if is_first else (theirs, mine)

        return swap

    def _frames_like(self, a: Array) -> list[list[_Frame]]:
        """Return each slot of both ring buffers, viewed as a header and an array like `a`."""

        def frame(start: int) -> _Frame:
            data = np.frombuffer(self._memory, a.dtype, a.size, start + HEADER_BYTES)
            return slice(start, start + HEADER_BYTES), data.reshape(a.shape)

        if len(self._frames) >= _MAX_SHAPES:
            self._frames.clear()
        frames = [list(map(frame, ring.offsets)) for ring in (self._out, self._in)]
        self._frames[a.dtype, a.shape] = frames
        return frames

    def _next_free_slot(self) -> int:
        """Return the next slot to write, once it is free."""
        slot = self._next_out()
        if not slot % BATCH and self._out.freed.missed():
            self._waiter.take(self._out.freed, self._peer)
        return slot

    def _next_filled_slot(self) -> int:
        """Return the next slot to read, once it is filled. The previous slot may then be reused."""
        slot = self._next_in()
        if not slot % BATCH:
            self._in.freed.post()
        if self._in.filled.missed():
            self._await_filled()
        return slot

    def _await_filled(self) -> None:
        missed = self._in.filled.missed
        # Ranks in step are a microsecond apart, which is less than it takes to start a wait.
        for _ in _QUICK_TRIES:
            if not missed():
                return
        self._waiter.take(self._in.filled, self._peer)
