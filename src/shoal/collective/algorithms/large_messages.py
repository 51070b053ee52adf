"""Collectives on large flat arrays, for ranks that have already agreed on the call.

Each element of a result is computed by one rank and copied to the rest, so all get the same bits.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shoal.collective.algorithms import direct, ring
from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import PIPELINE_BYTES, Mesh
from shoal.collective.transport.topology import TreePosition, place_among

# Below this much for each host, a ring's many steps cost more than a tree's extra bytes.
_RING_BYTES_PER_HOST = 32 << 10


def split_point(length: int, parts: int, part: int) -> int:
    """Where `np.array_split` starts that part."""
    extra = length % parts
    return part * (length // parts) + (part if part < extra else extra)


def cut(a: Array, bounds: Sequence[int]) -> list[Array]:
    return [a[start:stop] for start, stop in pairwise(bounds)]


class LargeMessages:
    """Chooses an algorithm: direct on one host; otherwise each host's leader joins a ring."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._home = next(host for host in mesh.hosts if mesh.rank in host)
        self._leaders = [host[0] for host in mesh.hosts]
        self._leads = mesh.rank in self._leaders
        self._at_home = place_among(self._home, mesh.rank, 2)

    def allreduce(self, a: Array, combine: Combine) -> None:
        mesh = self._mesh
        if mesh.on_one_host:
            direct.allreduce(mesh, a, combine)
        elif a.nbytes < _RING_BYTES_PER_HOST * len(self._leaders):
            self._funnel(a, a, combine, mesh.place(0))
            mesh.relay(a, mesh.place(0))
        else:
            self._funnel(a, a, combine, self._at_home)
            if self._leads:
                shares = [[part] for part in np.array_split(a, len(self._leaders))]
                ring.allreduce(mesh, self._leaders, shares, combine)
            mesh.relay(a, self._at_home)

    def reduce(self, a: Array, combine: Combine, root: int) -> None:
        place = self._mesh.place(root, a.nbytes)
        self._funnel(a, a if place.parent is None else None, combine, place)

    def allgather(self, mine: Array, parts: Sequence[Array]) -> None:
        """Fill `parts`, one for each rank, with what each passed as `mine`."""
        mesh = self._mesh
        if mesh.on_one_host:
            direct.allgather(mesh, mine, parts)
            return
        if self._leads:
            parts[mesh.rank][...] = mine
            for member in self._home[1:]:
                mesh.recv_into(member, parts[member])
            ring.allgather(mesh, self._leaders, self._by_host(parts))
        else:
            mesh.send(self._home[0], mine)
        for part in parts:
            mesh.relay(part, self._at_home)

    def reduce_scatter(self, a: Array, bounds: Sequence[int], out: Array, combine: Combine) -> None:
        mesh = self._mesh
        if mesh.on_one_host:
            direct.reduce_scatter(mesh, cut(a, bounds), out, combine)
        elif self._leads:
            total = a.copy()
            self._funnel(total, total, combine, self._at_home)
            parts = cut(total, bounds)
            ring.reduce_scatter(mesh, self._leaders, self._by_host(parts), combine)
            for member in self._home[1:]:
                mesh.send(member, parts[member])
            out[...] = parts[mesh.rank]
        else:
            self._funnel(a, None, combine, self._at_home)
            mesh.recv_into(self._home[0], out)

    def _by_host(self, parts: Sequence[Array]) -> list[list[Array]]:
        return [[parts[rank] for rank in host] for host in self._mesh.hosts]

    def _funnel(self, a: Array, out: Array | None, combine: Combine, place: TreePosition) -> None:
        """Reduce up a tree, piece by piece. The subtree's total goes to `out`, if there is one."""
        if place.parent is None and not place.children:
            return
        step = PIPELINE_BYTES // a.itemsize
        scratch = np.empty(min(step, len(a)), a.dtype)
        for start in range(0, len(a), step):
            piece = a[start : start + step]
            total = scratch[: len(piece)] if out is None else out[start : start + step]
            for child in reversed(place.children):  # those on this host first
                self._mesh.recv_combine(child, piece, total, combine)
                piece = total
            if place.parent is not None:
                self._mesh.send(place.parent, piece)
