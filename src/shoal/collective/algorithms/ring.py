"""Ring algorithms between hosts, which keep every network link equally busy.

`leaders` has one rank of each host, and each sends to the next. `shares` has, for each leader, the
arrays that it owns. A piece is passed on as soon as it has arrived, without waiting for it to
leave; that is safe because connections between hosts are sockets.
"""

from collections.abc import Iterator, Sequence

from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import PIPELINE_BYTES, Mesh

Shares = Sequence[Sequence[Array]]


def reduce_scatter(mesh: Mesh, leaders: Sequence[int], shares: Shares, combine: Combine) -> None:
    """Reduce around the ring, so each leader has its own share's total. Others are overwritten."""
    _pass_around(mesh, leaders, shares, -1, [combine] * (len(leaders) - 1))


def allgather(mesh: Mesh, leaders: Sequence[int], shares: Shares) -> None:
    _pass_around(mesh, leaders, shares, 0, [None] * (len(leaders) - 1))


def allreduce(mesh: Mesh, leaders: Sequence[int], shares: Shares, combine: Combine) -> None:
    hops = len(leaders) - 1
    _pass_around(
        mesh, leaders, shares, -1, [combine if hop < hops else None for hop in range(2 * hops)]
    )


def _pass_around(
    mesh: Mesh, leaders: Sequence[int], shares: Shares, first: int, steps: Sequence[Combine | None]
) -> None:
    """Pass shares around the ring, starting with the one `first` places from this leader's own.

    Each of `steps` receives the share before the last one, and combines it or, for None, copies it.
    """
    index, count = leaders.index(mesh.rank), len(leaders)
    before, after = (
        mesh.transports[leaders[index - 1]],
        mesh.transports[leaders[(index + 1) % count]],
    )
    for part in shares[(index + first) % count]:
        after.post(part)
    for number, combine in enumerate(steps, 1):
        for piece in _pieces(shares[(index + first - number) % count]):
            if combine is None:
                before.recv_into(piece)
            else:
                before.recv_combine(piece, piece, combine)
            if number < len(steps):
                after.post(piece)
    after.flush()


def _pieces(share: Sequence[Array]) -> Iterator[Array]:
    for part in share:
        step = PIPELINE_BYTES // part.itemsize
        for start in range(0, len(part), step):
            yield part[start : start + step]
