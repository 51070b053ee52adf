"""torch's collectives on flat arrays. Each blocks, and one runs at a time."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from shoal.collective import Communicator
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument, Mismatch, PeerLost
from shoal.torch.backend.rendezvous import GroupConnections
from shoal.torch.backend.tensors import Staging, TensorReduction

_TITLE_BYTES = 64


class Collectives:
    def __init__(self, joined: GroupConnections) -> None:
        self.world = Communicator(joined.collectives)
        self._mesh = joined.collectives
        self._joined = joined

    def run(self, operation: Callable[[], object], timeout: float) -> None:
        """Any failure that may leave the ranks out of step ends the whole group."""
        try:
            self._joined.interrupt.check()
            self._mesh.set_timeout(timeout)
            operation()
        except (InvalidArgument, Mismatch):
            raise
        except BaseException as error:
            self._joined.fail(error if isinstance(error, PeerLost) else repr(error))
            raise

    def allreduce(self, a: Array, how: TensorReduction) -> None:
        how.finish(self.world.allreduce(how.operand(a), how.op), a)

    def allreduce_sparse(self, tensor: torch.Tensor, how: TensorReduction) -> Callable[[], None]:
        """Stage a sparse tensor, and return the operation that sums every rank's entries."""
        mine, staging = tensor.detach().cpu().coalesce(), Staging()
        indices = mine.indices().T.contiguous().numpy()
        values = how.operand(staging.read(mine.values())).reshape(mine.values().shape)

        def operation() -> None:
            shapes = self.world.allgather(np.array(mine.shape))
            if (shapes != shapes[0]).any():
                raise Mismatch(f"the ranks' sparse tensors differ in shape: {shapes.tolist()}")
            where = torch.from_numpy(self.world.allgatherv(indices)[0]).T
            gathered = self.world.allgatherv(values)[0]
            entries = torch.empty(gathered.shape, dtype=mine.dtype, device="cpu")
            staging.write(entries)[...] = gathered.ravel()
            total = torch.sparse_coo_tensor(
                where, entries, mine.shape, device="cpu", check_invariants=True
            ).coalesce()
            sums = staging.write(total.values())
            how.finish(sums, sums)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total)
            if tensor.is_cuda:  # this thread's stream need not be the caller's
                torch.cuda.current_stream(tensor.device).synchronize()

        return operation

    def reduce(self, a: Array, how: TensorReduction, root: int) -> None:
        total = self.world.reduce(how.operand(a), how.op, root)
        if root == self.world.rank:
            how.finish(total, a)

    def allgather(self, mine: Array, parts: Sequence[Array]) -> None:
        if len(set(map(len, parts))) > 1:
            to_all = dict.fromkeys(range(len(parts)), mine)
            self.exchange(f"all_gather({mine.dtype})", to_all, dict(enumerate(parts)))
            return
        for part, gathered in zip(parts, self.world.allgather(mine), strict=True):
            part[...] = gathered

    def reduce_scatter(self, whole: Array, out: Array, how: TensorReduction) -> None:
        how.finish(self.world.reduce_scatter(how.operand(whole), how.op), out)

    def reduce_scatter_parts(
        self, parts: Sequence[Array], out: Array, how: TensorReduction
    ) -> None:
        whole = np.concatenate(parts)
        if len(set(map(len, parts))) == 1:
            self.reduce_scatter(whole, out, how)
            return
        self.allreduce(whole, how)
        start = sum(map(len, parts[: self.world.rank]))
        out[...] = whole[start : start + len(out)]

    def exchange(self, title: str, sends: Mapping[int, Array], takes: Mapping[int, Array]) -> None:
        """Send an array to some ranks and take one from some, once all agree on who does which."""
        self._agree(title, sends, takes)
        mesh = self._mesh
        outgoing = {peer: a.view(np.uint8) for peer, a in sends.items()}
        incoming = {peer: a.view(np.uint8) for peer, a in takes.items()}
        if len(own := outgoing.pop(mesh.rank, ())):
            incoming[mesh.rank][...] = own
        incoming.pop(mesh.rank, None)
        longest = max(map(len, [*outgoing.values(), *incoming.values()]), default=0)
        # A chunk for each peer at a time, since a link holds only so much that is unread.
        for start in range(0, longest, mesh.chunk_bytes):
            chunk = slice(start, start + mesh.chunk_bytes)
            for peer, a in outgoing.items():
                mesh.transports[peer].post(a[chunk])
            for peer, a in incoming.items():
                mesh.recv_into(peer, a[chunk])
        mesh.flush()

    def _agree(self, title: str, sends: Mapping[int, Array], takes: Mapping[int, Array]) -> None:
        size = self.world.size
        counts = [len(side.get(peer, ())) for side in (sends, takes) for peer in range(size)]
        words = np.frombuffer(title.encode().ljust(_TITLE_BYTES), np.int64)
        table = self.world.allgather(np.concatenate([counts, words]))
        sent, taken, titles = np.split(table, [size, 2 * size], axis=1)
        if (titles != words).any():
            calls = (f"\n  rank {n}: {t.tobytes().decode().strip()}" for n, t in enumerate(titles))
            raise Mismatch(f"the ranks disagree. All must make the same call:{''.join(calls)}")
        for source, target in np.argwhere(sent != taken.T):
            raise Mismatch(
                f"in {title}, rank {source} sends {sent[source, target]} elements to rank "
                f"{target}, which expects {taken[target, source]}. Make the sizes match."
            )
