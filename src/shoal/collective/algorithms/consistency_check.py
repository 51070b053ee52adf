"""The message exchange that starts every collective and checks that all ranks made the same call.

Who sends to whom depends only on where the ranks are, never on their arguments, so ranks that
disagree do not deadlock, and all learn of the mismatch. A small array travels in the same messages,
and then this exchange is the whole collective.
"""

import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import count, repeat
from typing import Any, NoReturn

import numpy as np

from shoal.collective.arguments import DIGEST_BYTES, CallSignature
from shoal.collective.transport.base import HEADER_BYTES, Array, Swap, message_payload
from shoal.collective.transport.mesh import Mesh
from shoal.collective.transport.topology import tree_position_across_hosts
from shoal.collective.transport.waiting import format_ranks
from shoal.errors import Mismatch

NOTHING = np.empty(0, np.uint8)

Routine = Callable[[Array], Any]

_HEADER = struct.Struct(f"!Q{DIGEST_BYTES}s")  # the call's number and digest
_DISAGREED = b""


def consistency_check_for(mesh: Mesh) -> "ConsistencyCheck":
    # Each of a pair computes the result itself. Only on one kind of CPU are both bitwise
    # identical.
    if mesh.size == 2 and mesh.on_one_host:
        return PairConsistencyCheck(mesh)
    return TreeConsistencyCheck(mesh)


class ConsistencyCheck(ABC):
    """A check that all ranks made the same call, which can also run a small collective.

    Each method raises `Mismatch` on every rank, with nothing written, or on none. Arrays have any
    layout, and at most `SMALL_BYTES`.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._numbers = count(1)

    @abstractmethod
    def check(self, call: CallSignature) -> None:
        """Check that all ranks made `call`, without sending any array data."""

    @abstractmethod
    def reduce(self, call: CallSignature, a: Array, out: Array | None) -> None:
        """Reduce every rank's `a` into `out`, on the ranks that pass one."""

    @abstractmethod
    def broadcast(self, call: CallSignature, a: Array) -> None: ...

    @abstractmethod
    def allgather(self, call: CallSignature, a: Array) -> Array: ...

    def _raise_mismatch(self, call: CallSignature, header: bytes) -> NoReturn:
        """Collect every rank's call, and raise a `Mismatch` that lists them."""
        mesh, mine = self._mesh, json.dumps([_HEADER.unpack(header)[0], call.text]).encode()
        if mesh.rank == 0:
            mine = b"\n".join([mine, *map(mesh.recv_message, range(1, mesh.size))])
        else:
            mesh.send_message(0, mine)
        calls = map(json.loads, mesh.broadcast_message(mine, 0).splitlines())
        sides: dict[str, list[int]] = {}
        for rank, (number, text) in enumerate(calls):
            sides.setdefault(f"call {number} is {text}", []).append(rank)
        listing = "".join(f"\n  {format_ranks(ranks)}: {text}" for text, ranks in sides.items())
        raise Mismatch(
            f"the ranks disagree. All must make the same calls, in the same order:{listing}"
        )


class PairConsistencyCheck(ConsistencyCheck):
    """The check of calls for two ranks on one host: each sends the other one message."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._transports = mesh.transports
        self._peer = 1 - mesh.rank

    def check(self, call: CallSignature) -> None:
        self._swap(call, NOTHING, False)

    def reduce(self, call: CallSignature, a: Array, out: Array | None) -> None:
        first, second = self._swap(call, a, True)
        if out is None:
            return
        if out.strides == first.strides and out.flags.aligned:
            call.combine(first, second, out=out)
        else:
            # NumPy picks its loop by the layout of `out`, which may differ between the ranks, and
            # its loops differ in how they round complex products and in which NaN they keep.
            packed = np.empty(out.shape, out.dtype)
            call.combine(first, second, out=packed)
            out[...] = packed

    def broadcast(self, call: CallSignature, a: Array) -> None:
        sent = self._swap(call, a, not call.writes)
        if call.writes:
            a[...] = sent[call.root]

    def allgather(self, call: CallSignature, a: Array) -> Array:
        out = np.empty((2, *a.shape), a.dtype)
        out[0, ...], out[1, ...] = self._swap(call, a, True)
        return out

    def swapper(self, call: CallSignature, like: Array) -> Swap:
        """Return a function that swaps arrays like `like` with the peer.

        The function returns what both ranks sent, in rank order.
        """
        header = map(_HEADER.pack, self._numbers, repeat(call.digest)).__next__
        transport, explain = self._transports[self._peer], partial(self._raise_mismatch, call)
        return transport.swapper(like, header, explain, is_first=bool(self._peer))

    def _swap(self, call: CallSignature, a: Array, sending: bool) -> tuple[Array, Array]:
        return self.swapper(call, a)(a, sending)


class TreeConsistencyCheck(ConsistencyCheck):
    """The check of calls for any number of ranks, over a tree rooted at rank 0.

    Messages are merged on their way up, within each host first, and the result is broadcast down.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._place = mesh.place(0)
        self._positions = np.argsort(self._subtree(0))  # of each rank's data, once joined

    def check(self, call: CallSignature) -> None:
        self._merge_and_broadcast(call, b"", _join)

    def reduce(self, call: CallSignature, a: Array, out: Array | None) -> None:
        def merge(left: bytes, right: bytes) -> bytes:
            total = np.empty(a.shape, a.dtype)
            call.combine(message_payload(left, a), message_payload(right, a), out=total)
            return left[:HEADER_BYTES] + total.tobytes()

        result = self._merge_and_broadcast(call, a.tobytes(), merge)
        if out is not None:
            out[...] = message_payload(result, a)

    def broadcast(self, call: CallSignature, a: Array) -> None:
        result = self._merge_and_broadcast(call, b"" if call.writes else a.tobytes(), _join)
        if call.writes:
            a[...] = message_payload(result, a)

    def allgather(self, call: CallSignature, a: Array) -> Array:
        result = self._merge_and_broadcast(call, a.tobytes(), _join)
        joined: Array = np.ndarray((self._mesh.size, *a.shape), a.dtype, result, HEADER_BYTES)
        return joined[self._positions]

    def _merge_and_broadcast(
        self, call: CallSignature, data: bytes, merge: Callable[[bytes, bytes], bytes]
    ) -> bytes:
        """Merge every rank's header and `data` up the tree, and return the merged message."""
        header = _HEADER.pack(next(self._numbers), call.digest)
        mesh, place = self._mesh, self._place
        message = header + data
        for child in reversed(place.children):  # those on this host come last, and answer first
            theirs = mesh.recv_message(child)
            agreed = message != _DISAGREED and theirs.startswith(header)
            message = merge(message, theirs) if agreed else _DISAGREED
        if place.parent is not None:
            mesh.send_message(place.parent, message)
        message = mesh.broadcast_message(message, 0)
        if message == _DISAGREED:
            self._raise_mismatch(call, header)
        return message

    def _subtree(self, rank: int) -> list[int]:
        children = tree_position_across_hosts(self._mesh.hosts, rank, 0, chain=False).children
        return [rank, *(below for child in reversed(children) for below in self._subtree(child))]


def _join(left: bytes, right: bytes) -> bytes:
    return left + right[HEADER_BYTES:]
