"""The exchange that opens every collective, and proves that all ranks made the same call.

Its pattern depends only on where the ranks are, never on their arguments, so ranks that disagree
still meet, and all learn of it. Small data rides along, and then this is the whole collective.
"""

import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from shoal.collective.arguments import DIGEST_BYTES, Call
from shoal.collective.link import Array
from shoal.collective.mesh import Mesh
from shoal.collective.topology import place_across
from shoal.collective.waiting import name_ranks
from shoal.errors import Mismatch

# The call's number and digest. At 32 bytes, it leaves the data behind it aligned.
_HEADER = struct.Struct(f"!Q{DIGEST_BYTES}s")
_HEADER_BYTES = _HEADER.size
_DISAGREED = b""
_EXPLANATION = Call.of("explain the disagreement")


def agreement_for(mesh: Mesh) -> "Agreement":
    # Each of a pair computes the result itself. Only one kind of CPU makes that the same bits.
    if mesh.size == 2 and mesh.peers[0].host == mesh.peers[1].host:
        return PairAgreement(mesh)
    return TreeAgreement(mesh)


class Agreement(ABC):
    """Each method raises `Mismatch` on every rank, with nothing written, or on none."""

    order: list[int]  # the ranks, as `gather` joins their data

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._calls = 0

    @abstractmethod
    def gather(self, call: Call, data: bytes = b"") -> bytes:
        """Return every rank's data, joined."""

    @abstractmethod
    def reduce(self, call: Call, a: Array, out: Array | None) -> None:
        """Reduce every rank's `a`, of any layout, into `out` on the ranks that pass one."""

    def _explain(self, call: Call) -> NoReturn:
        number = self._calls
        self._calls = 0  # the explanation must get through even if the numbers are what differs
        lines = self.gather(_EXPLANATION, json.dumps([number, call.text]).encode() + b"\n")
        calls = dict(zip(self.order, map(json.loads, lines.splitlines()), strict=True))
        self._calls = max(number for number, _ in calls.values())
        sides: dict[str, list[int]] = {}
        for rank, (number, text) in sorted(calls.items()):
            sides.setdefault(f"call {number} is {text}", []).append(rank)
        listing = "".join(f"\n  {name_ranks(ranks)}: {text}" for text, ranks in sides.items())
        raise Mismatch(
            f"the ranks disagree. All must make the same calls, in the same order:{listing}"
        )


class PairAgreement(Agreement):
    """Two ranks swap one message each."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self.order = [0, 1]
        self._links = mesh.links
        self._peer = 1 - mesh.rank

    def gather(self, call: Call, data: bytes = b"") -> bytes:
        first, second = self._swap(call, data)
        return first[_HEADER_BYTES:] + second[_HEADER_BYTES:]

    def reduce(self, call: Call, a: Array, out: Array | None) -> None:
        first, second = self._swap(call, a.tobytes())
        if out is not None:
            shape, dtype = a.shape, a.dtype
            call.ufunc(
                np.ndarray(shape, dtype, first, _HEADER_BYTES),
                np.ndarray(shape, dtype, second, _HEADER_BYTES),
                out,
            )

    def _swap(self, call: Call, data: bytes) -> tuple[bytes, bytes]:
        """Return both ranks' messages, in rank order."""
        self._calls += 1
        header = _HEADER.pack(self._calls, call.digest)
        mine = header + data
        link = self._links[self._peer]
        link.post_message(mine)
        theirs = link.recv_message()
        link.flush()
        if not theirs.startswith(header):
            self._explain(call)
        return (mine, theirs) if self._peer else (theirs, mine)


class TreeAgreement(Agreement):
    """Messages merge on their way up a tree, within each host first, and the result comes down."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._place = mesh.place(0)
        self.order = self._subtree(0)

    def gather(self, call: Call, data: bytes = b"") -> bytes:
        merged = self._circulate(call, data, lambda left, right: left + right[_HEADER_BYTES:])
        return merged[_HEADER_BYTES:]

    def reduce(self, call: Call, a: Array, out: Array | None) -> None:
        def view(message: bytes) -> Array:
            return np.ndarray(a.shape, a.dtype, message, _HEADER_BYTES)

        def merge(left: bytes, right: bytes) -> bytes:
            total = np.empty(a.shape, a.dtype)
            call.ufunc(view(left), view(right), total)
            return left[:_HEADER_BYTES] + total.tobytes()

        result = self._circulate(call, a.tobytes(), merge)
        if out is not None:
            out[...] = view(result)

    def _circulate(self, call: Call, data: bytes, merge: Callable[[bytes, bytes], bytes]) -> bytes:
        self._calls += 1
        header = _HEADER.pack(self._calls, call.digest)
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
            self._explain(call)
        return message

    def _subtree(self, rank: int) -> list[int]:
        children = place_across(self._mesh.hosts, rank, 0, chain=False).children
        return [rank, *(below for child in reversed(children) for below in self._subtree(child))]
