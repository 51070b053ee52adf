"""An allreduce in the fixed order of `reduction_order.py`, which moves as much as a ring does.

The tree fixes the order of additions for each element, and not where they are made. So an array is
cut into slices, and each slice is finished by another rank:

1. On each host, through shared memory, a few ranks each take one slice of all the host's subtotals,
   and combine them into the largest subtrees that the host has whole.
2. The ranks that have the same slice, one on each host, cut it again. Each finishes the tree for
   its piece, and sends that to the others. So every element crosses the network once each way.
3. On each host, those ranks pass their slices to the rest.

Between hosts three rounds are under way at once: one sends its subtotals, the one before it is
finished, and the one before that is received. So a link always has something to carry, and no rank
waits for what was sent a moment ago. All ranks take these turns in the same order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shoal.collective.algorithms.reduction_order import PartitionRange, whole_subtrees
from shoal.collective.transport.base import Array, Combine
from shoal.collective.transport.mesh import Mesh

# Below this size, another slice costs more in messages than it saves in bytes.
_SMALLEST_SLICE_BYTES = 16 << 10
# The size of a round between hosts. Larger ones leave more to send after the last array, and let
# one connection fall further behind the others.
_ROUND_BYTES = 512 << 10
_LEAST_BYTES_PER_RANK = 64 << 10

Finish = Callable[[Array], None]


class _Piece(NamedTuple):
    """A subtree whose subtotal one rank has."""

    span: PartitionRange
    rank: int


class _Stage:
    """One rank's part in combining pieces into larger subtrees, a slice on each of some ranks."""

    def __init__(self, mesh: Mesh, pieces: list[_Piece], results: list[PartitionRange]) -> None:
        self.results = results
        self._mesh = mesh
        self._ranks = dict(pieces)
        self._own = [piece.span for piece in pieces if piece.rank == mesh.rank]
        self._scratch: dict[tuple[int, np.dtype[np.generic]], Array] = {}

    def run(
        self,
        parts: Mapping[int, Array],
        cuts: Mapping[int, slice],
        outs: Sequence[Array],
        combine: Combine,
    ) -> None:
        """Send each rank its cut of `parts`, and combine this rank's cut into `outs`.

        A sender waits when shared memory is full, so beyond its first piece it sends in the order
        in which all receive.
        """
        unsent = self._own[::-1]
        others = {rank: cut for rank, cut in cuts.items() if rank != self._mesh.rank}
        self._parts, self._others, self._unsent = parts, others, unsent
        self._cut, self._combine = cuts.get(self._mesh.rank), combine
        if unsent:
            self._send_through(unsent[0 if self._cut is None else -1])
        if self._cut is not None:
            for span, out in zip(self.results, outs, strict=True):
                if (value := self._evaluate(span, out, 0)) is not out:
                    out[...] = value
        self._parts = {}

    def post(self, parts: Mapping[int, Array], cuts: Mapping[int, slice]) -> None:
        """Queue each other rank's cut of `parts` on its socket, ahead of a `run` for this one's."""
        for span in self._own:
            for rank, cut in cuts.items():
                if rank != self._mesh.rank:
                    self._mesh.transports[rank].post(parts[span.start][cut])

    def _send_through(self, last: PartitionRange) -> None:
        while self._unsent and self._unsent[-1] <= last:
            part = self._parts[self._unsent.pop().start]
            for rank, cut in self._others.items():
                self._mesh.transports[rank].post(part[cut])

    def _evaluate(self, span: PartitionRange, out: Array, depth: int) -> Array:
        """Return this rank's cut of a subtree's total: in `out`, or in place if it is its own."""
        mesh, combine, rank = self._mesh, self._combine, self._ranks.get(span)
        if rank == mesh.rank:
            self._send_through(span)
            return self._parts[span.start][self._cut]
        if rank is not None:
            mesh.recv_into(rank, out)
            return out
        left, right = span.halves()
        left_rank, right_rank = self._ranks.get(left), self._ranks.get(right)
        if left_rank is not None and right_rank == mesh.rank != left_rank:
            ours = self._parts[right.start][self._cut]
            mesh.recv_combine(left_rank, ours, out, lambda a, b, out: combine(b, a, out=out))
            self._send_through(right)
            return out
        value = self._evaluate(left, out, depth)
        if right_rank is not None and right_rank != mesh.rank:
            mesh.recv_combine(right_rank, value, out, combine)
        else:
            combine(value, self._evaluate(right, self._buffer(depth, out), depth + 1), out=out)
        return out

    def _buffer(self, depth: int, like: Array) -> Array:
        buffer = self._scratch.get((depth, like.dtype))
        if buffer is None or len(buffer) < len(like):
            buffer = self._scratch[depth, like.dtype] = np.empty_like(like)
        return buffer[: len(like)]


class TreeAllreduce:
    """The reduction of partitions' subtotals among a mesh's ranks.

    `owners[i]` is the rank with partition i. All ranks take part, even those with no partition.
    """

    def __init__(self, mesh: Mesh, owners: Sequence[int]) -> None:
        self._mesh = mesh
        host_of = {rank: index for index, host in enumerate(mesh.hosts) for rank in host}
        self._home = host_of[mesh.rank]
        pieces = [_Piece(span, owners[span.start]) for span in whole_subtrees(owners)]
        blocks = whole_subtrees([host_of[owner] for owner in owners])
        self._blocks = [(span, host_of[owners[span.start]]) for span in blocks]
        self._whole = PartitionRange(0, len(owners))
        self._local = _Stage(
            mesh,
            [piece for piece in pieces if host_of[piece.rank] == self._home],
            [span for span, host in self._blocks if host == self._home],
        )
        self._across: dict[tuple[int, ...], _Stage] = {}
        self._rounds: list[Iterator[bool]] = []  # those under way, the newest first

    def run(
        self,
        parts: Mapping[int, Array],
        total: Array,
        combine: Combine,
        finish: Finish = lambda _: None,
        *,
        root: int | None = None,
        chunk_bytes: int | None = None,
        waits: bool = True,
    ) -> None:
        """Combine all ranks' `parts` into `total`: on every rank, or else only on `root`.

        `parts` are flat arrays like `total`, keyed by the start of each of this rank's subtrees,
        and stay unchanged. `finish` is given each slice of the result while that is in the cache.
        Without `waits`, the arrays and the mesh are in use until `wait`, and only `run` may follow.
        """
        mesh, hosts = self._mesh, self._mesh.hosts
        if root is not None:  # so that the root has the slice if there is only one
            hosts = [sorted(host, key=lambda rank: rank != root) for host in hosts]
        slices = max(1, total.nbytes // _SMALLEST_SLICE_BYTES)
        holders = [host[: min(slices, *map(len, hosts))] for host in hosts]
        chunk = max(1, min(chunk_bytes or mesh.chunk_bytes, mesh.chunk_bytes) // total.itemsize)
        round_length = chunk * len(holders[0])
        if len(hosts) > 1:
            round_bytes = max(_ROUND_BYTES, sum(map(len, holders)) * _LEAST_BYTES_PER_RANK)
            round_length = chunk * round_bytes // mesh.chunk_bytes
        rounds = -(-len(total) // round_length)
        for cut in _cuts(len(total), rounds) if rounds else ():
            pieces = {start: part[cut] for start, part in parts.items()}
            if len(hosts) == 1:
                self._on_one_host(pieces, total[cut], holders[0], chunk, combine, finish, root)
            else:
                work = pieces, total[cut], holders, chunk, combine, finish, root
                self._rounds.insert(0, self._between_hosts(*work))
                self._advance()
        if waits:
            self.wait()

    def wait(self) -> None:
        """Complete every total."""
        while self._rounds:
            self._advance()
        self._mesh.flush()

    def _advance(self) -> None:
        self._rounds = [each for each in self._rounds if next(each, False)]

    def _on_one_host(
        self,
        parts: Mapping[int, Array],
        total: Array,
        holders: list[int],
        chunk: int,
        combine: Combine,
        finish: Finish,
        root: int | None,
    ) -> None:
        cuts = dict(zip(holders, _cuts(len(total), len(holders)), strict=True))
        ours = cuts.get(self._mesh.rank, slice(0))
        self._local.run(parts, cuts, [total[ours]], combine)
        finish(total[ours])
        self._spread(total, cuts, self._mesh.hosts[0] if root is None else [root], chunk)

    def _between_hosts(
        self,
        parts: Mapping[int, Array],
        total: Array,
        holders: list[list[int]],
        chunk: int,
        combine: Combine,
        finish: Finish,
        root: int | None,
    ) -> Iterator[bool]:
        """Run one round, and pause after each of its two sends to the other hosts."""
        mesh, ours, neighbours = self._mesh, holders[self._home], self._mesh.hosts[self._home]
        cuts = dict(zip(ours, _cuts(len(total), len(ours)), strict=True))
        if len(neighbours) > 1:
            parts = self._on_host(parts, total, cuts, chunk, combine)
        if mesh.rank in cuts:
            peers = tuple(host[ours.index(mesh.rank)] for host in holders)
            takers = [
                peer for peer, host in zip(peers, holders, strict=True) if root in (None, *host)
            ]
            yield from self._among(peers, parts, total[cuts[mesh.rank]], combine, finish, takers)
        else:
            yield from (True, True)
        if len(neighbours) > 1 and root in (None, *neighbours):
            self._spread(total, cuts, neighbours if root is None else [root], chunk)

    def _on_host(
        self,
        parts: Mapping[int, Array],
        total: Array,
        cuts: dict[int, slice],
        chunk: int,
        combine: Combine,
    ) -> dict[int, Array]:
        """Return this rank's cut of each subtree that its host has whole."""
        ours = cuts.get(self._mesh.rank, slice(0))
        sums = [np.empty_like(total[ours]) for _ in self._local.results]
        for offset in range(0, -(-len(total) // len(cuts)), chunk):
            pieces = {rank: _within(cut, offset, chunk) for rank, cut in cuts.items()}
            self._local.run(parts, pieces, [x[offset : offset + chunk] for x in sums], combine)
        return {span.start: x for span, x in zip(self._local.results, sums, strict=True)}

    def _among(
        self,
        peers: tuple[int, ...],
        parts: Mapping[int, Array],
        total: Array,
        combine: Combine,
        finish: Finish,
        takers: list[int],
    ) -> Iterator[bool]:
        """Finish the tree among one rank of each host, and leave the total with `takers`."""
        if peers not in self._across:
            pieces = [_Piece(span, peers[host]) for span, host in self._blocks]
            self._across[peers] = _Stage(self._mesh, pieces, [self._whole])
        count = min(len(peers), max(1, total.nbytes // _SMALLEST_SLICE_BYTES))
        finishers = sorted(peers, key=lambda peer: peer not in takers)[:count]
        cuts = dict(zip(finishers, _cuts(len(total), count), strict=True))
        ours = total[cuts.get(self._mesh.rank, slice(0))]
        self._across[peers].post(parts, cuts)
        yield True
        if self._mesh.rank in cuts:
            self._across[peers].run(
                parts, {self._mesh.rank: cuts[self._mesh.rank]}, [ours], combine
            )
            finish(ours)
        self._offer(total, cuts, takers)
        yield True
        self._collect(total, cuts, takers)

    def _spread(self, total: Array, cuts: dict[int, slice], takers: list[int], chunk: int) -> None:
        """Send each rank's cut of `total` to `takers`, in pieces that shared memory can hold."""
        for offset in range(0, -(-len(total) // len(cuts)), chunk):
            pieces = {rank: _within(cut, offset, chunk) for rank, cut in cuts.items()}
            self._offer(total, pieces, takers)
            self._collect(total, pieces, takers)

    def _offer(self, total: Array, cuts: dict[int, slice], takers: list[int]) -> None:
        rank = self._mesh.rank
        for taker in takers if rank in cuts else ():
            if taker != rank:
                self._mesh.transports[taker].post(total[cuts[rank]])

    def _collect(self, total: Array, cuts: dict[int, slice], takers: list[int]) -> None:
        rank = self._mesh.rank
        for holder, cut in cuts.items() if rank in takers else ():
            if holder != rank:
                self._mesh.transports[holder].recv_into(total[cut])


def _cuts(length: int, count: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(length * at // count for at in range(count + 1))]


def _within(cut: slice, offset: int, length: int) -> slice:
    return slice(min(cut.start + offset, cut.stop), min(cut.start + offset + length, cut.stop))
