"""A link through shared memory. Data crosses a slot at a time, so copying in and out overlap."""

from typing import Any

import numpy as np

from shoal.collective.link import Array, Combine
from shoal.collective.segment import BATCH, SLOTS, Ring, Rings
from shoal.collective.waiting import Waiter

_LENGTH_BYTES = 8


class _TypedSlots(dict[np.dtype[Any], list[Array]]):
    """A ring's slots as arrays of each dtype. Making a view costs more than a small copy."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def __missing__(self, dtype: np.dtype[Any]) -> list[Array]:
        ring = self._ring
        count = ring.slot_bytes // dtype.itemsize
        self[dtype] = [np.frombuffer(ring.memory, dtype, count, start) for start in ring.offsets]
        return self[dtype]


class SharedLink:
    def __init__(self, peer: int, rings: Rings, waiter: Waiter) -> None:
        self._peer = peer
        self._waiter = waiter
        self._out, self._in = rings
        self._out_slots, self._in_slots = map(_TypedSlots, rings)
        self._memory = self._out.memory
        self._lengths = memoryview(self._memory).cast("q")
        self._longest_inline = self._out.slot_bytes - _LENGTH_BYTES
        self._next_out = self._next_in = 0

    def post(self, a: Array) -> None:
        slots = self._out_slots[a.dtype]
        step = len(slots[0])
        while len(a) > step:
            slots[self._claim()][...] = a[:step]
            self._out.filled.post()
            a = a[step:]
        if len(a):
            slots[self._claim()][: len(a)] = a
            self._out.filled.post()

    def post_message(self, data: bytes) -> None:
        length = len(data)
        start = self._out.offsets[self._claim()] + _LENGTH_BYTES
        self._lengths[start // _LENGTH_BYTES - 1] = length
        if length <= self._longest_inline:
            self._memory[start : start + length] = data
            self._out.filled.post()
        else:
            self._out.filled.post()
            self.post(np.frombuffer(data, np.uint8))

    def flush(self) -> None:
        """Nothing is ever left to send: posting copies."""

    def recv_into(self, a: Array) -> None:
        slots = self._in_slots[a.dtype]
        step = len(slots[0])
        while len(a) > step:
            a[:step] = slots[self._arrival()]
            self._release()
            a = a[step:]
        if len(a):
            a[...] = slots[self._arrival()][: len(a)]
            self._release()

    def recv_combine(self, left: Array, out: Array, combine: Combine) -> None:
        slots = self._in_slots[out.dtype]
        step = len(slots[0])
        while len(out) > step:
            combine(left[:step], slots[self._arrival()], out[:step])
            self._release()
            left, out = left[step:], out[step:]
        if len(out):
            combine(left, slots[self._arrival()][: len(out)], out)
            self._release()

    def recv_message(self) -> bytes:
        start = self._in.offsets[self._arrival()] + _LENGTH_BYTES
        length = self._lengths[start // _LENGTH_BYTES - 1]
        if length <= self._longest_inline:
            data = self._memory[start : start + length]
            self._release()
            return data
        self._release()
        whole = np.empty(length, np.uint8)
        self.recv_into(whole)
        return whole.tobytes()

    def _claim(self) -> int:
        """Return the next slot to write, once it is free."""
        slot = self._next_out
        if not slot % BATCH and self._out.freed.missed():
            self._waiter.take(self._out.freed, self._peer)
        self._next_out = (slot + 1) % SLOTS
        return slot

    def _arrival(self) -> int:
        """Return the next slot to read, once it is filled."""
        if self._in.filled.missed():
            self._waiter.take(self._in.filled, self._peer)
        return self._next_in

    def _release(self) -> None:
        self._next_in = slot = (self._next_in + 1) % SLOTS
        if not slot % BATCH:
            self._in.freed.post()
