"""Algorithms for one host, where every rank hands chunks straight to every other.

Ranks wait for each other once per chunk, however many they are, which matters most when
they outnumber the cores.
"""

from collections.abc import Sequence

from shoal.collective.transport.base import Array, Combine, Transport
from shoal.collective.transport.mesh import Mesh


def allreduce(mesh: Mesh, a: Array, combine: Combine) -> None:
    """Take a block at a time, so that it stays in the cache. Each rank reduces one slice of it.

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
        for peer, link in others:
            link.post(slices[peer])
        for link, total in unfetched:
            link.recv_into(total)
        for _, link in reversed(others):
            link.recv_combine(mine, mine, combine)
        for _, link in others:
            link.post(mine)
        unfetched = [(link, slices[peer]) for peer, link in reversed(others)]
    for link, total in unfetched:
        link.recv_into(total)
    mesh.flush()


def reduce_scatter(mesh: Mesh, parts: Sequence[Array], out: Array, combine: Combine) -> None:
    """Reduce every rank's `parts[mesh.rank]` into `out`."""
    others = _others(mesh)
    if not others:
        out[...] = parts[0]
    step = mesh.chunk_bytes // out.itemsize
    for start in range(0, max(map(len, parts)), step):
        chunk = slice(start, start + step)
        for peer, link in others:
            link.post(parts[peer][chunk])
        left, total = parts[mesh.rank][chunk], out[chunk]
        for _, link in reversed(others):
            link.recv_combine(left, total, combine)
            left = total
    mesh.flush()


def allgather(mesh: Mesh, mine: Array, parts: Sequence[Array]) -> None:
    others = _others(mesh)
    step = mesh.chunk_bytes // mine.itemsize
    for start in range(0, max(map(len, parts)), step):
        chunk = slice(start, start + step)
        piece = mine[chunk]
        for _, link in others:
            link.post(piece)
        parts[mesh.rank][chunk] = piece
        for peer, link in reversed(others):
            link.recv_into(parts[peer][chunk])
    mesh.flush()


def _others(mesh: Mesh) -> list[tuple[int, Transport]]:
    """The peers, starting after this rank. Reversed, it is the order in which they post to it."""
    peers = [(mesh.rank + offset) % mesh.size for offset in range(1, mesh.size)]
    return [(peer, mesh.transports[peer]) for peer in peers]
