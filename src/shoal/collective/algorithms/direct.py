"""Collective algorithms for one host, where every rank sends chunks directly to every other.

Ranks wait for each other once per chunk, however many they are, which matters most when they
outnumber the cores.
"""

from collections.abc import Sequence

from shoal.collective.transport.base import Array, Combine, Transport
from shoal.collective.transport.mesh import Mesh


def allreduce(mesh: Mesh, a: Array, combine: Combine) -> None:
    """Allreduce `a` in place, in cache-sized blocks. Each rank reduces a slice of a block.

    A block's totals are fetched once the next block is on its way, which saves a wait for each.
    """
    others = _others(mesh)
    block_length = mesh.size * (mesh.chunk_bytes // a.itemsize)
    unfetched: list[tuple[Transport, Array]] = []
    for start in range(0, len(a), block_length):
        block = a[start : start + block_length]
        step = -(-len(block) // mesh.size)
        slices = [block[rank * step : (rank + 1) * step] for rank in range(mesh.size)]
        mine = slices[mesh.rank]
        for peer, transport in others:
            transport.post(slices[peer])
        for transport, total in unfetched:
            transport.recv_into(total)
        for _, transport in reversed(others):
            transport.recv_combine(mine, mine, combine)
        for _, transport in others:
            transport.post(mine)
        unfetched = [(transport, slices[peer]) for peer, transport in reversed(others)]
    for transport, total in unfetched:
        transport.recv_into(total)
    mesh.flush()


def reduce_scatter(mesh: Mesh, parts: Sequence[Array], out: Array, combine: Combine) -> None:
    """Reduce every rank's `parts[mesh.rank]` into `out`."""
    others = _others(mesh)
    if not others:
        out[...] = parts[0]
    step = mesh.chunk_bytes // out.itemsize
    for start in range(0, max(map(len, parts)), step):
        chunk = slice(start, start + step)
        for peer, transport in others:
            transport.post(parts[peer][chunk])
        left, total = parts[mesh.rank][chunk], out[chunk]
        for _, transport in reversed(others):
            transport.recv_combine(left, total, combine)
            left = total
    mesh.flush()


def allgather(mesh: Mesh, mine: Array, parts: Sequence[Array]) -> None:
    others = _others(mesh)
    step = mesh.chunk_bytes // mine.itemsize
    for start in range(0, max(map(len, parts)), step):
        chunk = slice(start, start + step)
        piece = mine[chunk]
        for _, transport in others:
            transport.post(piece)
        parts[mesh.rank][chunk] = piece
        for peer, transport in reversed(others):
            transport.recv_into(parts[peer][chunk])
    mesh.flush()


def _others(mesh: Mesh) -> list[tuple[int, Transport]]:
    """Return each peer and its transport, starting after this rank.

    Reversed, this is the order in which the peers send to this rank.
    """
    peers = [(mesh.rank + offset) % mesh.size for offset in range(1, mesh.size)]
    return [(peer, mesh.transports[peer]) for peer in peers]
