"""Collectives on large flat arrays, run once the ranks have checked that their calls match.

Each element of a result is computed by one rank and copied to the rest, so results are bitwise
identical on all ranks.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shoal.collective.algorithms import direct, ring, zero_copy
from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import PIPELINE_BYTES, Mesh
from shoal.collective.transport.topology import TreePosition, tree_position

# Below this much for each host, a ring's many steps cost more than a tree's extra bytes.
_RING_BYTES_PER_HOST = 32 << 10


def split_point(length: int, parts: int, part: int) -> int:
    """Return the index at which `np.array_split` starts part number `part` of `parts`."""
    extra = length % parts
    return part * (length // parts) + (part if part < extra else extra)


def split_at(a: Array, bounds: Sequence[int]) -> list[Array]:
    """Return the views of `a` between consecutive `bounds`."""
    return [a[start:stop] for start, stop in pairwise(bounds)]


class LargeMessages:
    """The collectives for large arrays, with the algorithm chosen by where the ranks are.

    On one host, ranks send directly to each other. Across hosts, the first rank of each host, its
    leader, collects that host's data and joins a ring of leaders.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._local_ranks = next(host for host in mesh.hosts if mesh.rank in host)
        self._leaders = [host[0] for host in mesh.hosts]
        self._is_leader = mesh.rank in self._leaders
        self._local_position = tree_position(self._local_ranks, mesh.rank, 2)

    def allreduce(self, a: Array, combine: Combine) -> None:
        mesh = self._mesh
        if zero_copy.is_worthwhile(mesh, a.nbytes):
            with zero_copy.lending(mesh):
                direct.allreduce(mesh, a, combine)
        elif mesh.on_one_host:
            direct.allreduce(mesh, a, combine)
        elif a.nbytes < _RING_BYTES_PER_HOST * len(self._leaders):
            self._reduce_up(a, a, combine, mesh.place(0))
            mesh.relay(a, mesh.place(0))
        else:
            self._reduce_up(a, a, combine, self._local_position)
            if self._is_leader:
                shares = [[part] for part in np.array_split(a, len(self._leaders))]
                ring.allreduce(mesh, self._leaders, shares, combine)
            mesh.relay(a, self._local_position)

    def reduce(self, a: Array, combine: Combine, root: int) -> None:
        place = self._mesh.place(root, a.nbytes)
        self._reduce_up(a, a if place.parent is None else None, combine, place)

    def allgather(self, mine: Array, parts: Sequence[Array]) -> None:
        """Fill `parts`, which has an array for each rank, with what that rank passed as `mine`."""
        mesh = self._mesh
        if mesh.on_one_host:
            direct.allgather(mesh, mine, parts)
            return
        if self._is_leader:
            parts[mesh.rank][...] = mine
            for member in self._local_ranks[1:]:
                mesh.recv_into(member, parts[member])
            ring.allgather(mesh, self._leaders, self._by_host(parts))
        else:
            mesh.send(self._local_ranks[0], mine)
        for part in parts:
            mesh.relay(part, self._local_position)

    def reduce_scatter(self, a: Array, bounds: Sequence[int], out: Array, combine: Combine) -> None:
        mesh = self._mesh
        if mesh.on_one_host:
            direct.reduce_scatter(mesh, split_at(a, bounds), out, combine)
        elif self._is_leader:
            total = a.copy()
            self._reduce_up(total, total, combine, self._local_position)
            parts = split_at(total, bounds)
            ring.reduce_scatter(mesh, self._leaders, self._by_host(parts), combine)
            for member in self._local_ranks[1:]:
                mesh.send(member, parts[member])
            out[...] = parts[mesh.rank]
        else:
            self._reduce_up(a, None, combine, self._local_position)
            mesh.recv_into(self._local_ranks[0], out)

    def _by_host(self, parts: Sequence[Array]) -> list[list[Array]]:
        return [[parts[rank] for rank in host] for host in self._mesh.hosts]

    def _reduce_up(
        self, a: Array, out: Array | None, combine: Combine, place: TreePosition
    ) -> None:
        """Reduce `a` up a tree, piece by piece. This subtree's total goes to `out`, if given."""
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
