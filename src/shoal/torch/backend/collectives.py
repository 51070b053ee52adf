"""torch's collectives, implemented on flat NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from shoal.collective import Communicator
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument, Mismatch, PeerLost
from shoal.torch.backend.rendezvous import GroupConnections
from shoal.torch.backend.tensors import Staging, TensorReduction
from shoal.torch.transfers import on_gpu_of

_CALL_NAME_BYTES = 64


class Collectives:
    """The collectives of one process group. Each blocks, and one runs at a time."""

    def __init__(self, connections: GroupConnections) -> None:
        self.world = Communicator(connections.collectives)
        self._mesh = connections.collectives
        self._connections = connections

    def run(self, operation: Callable[[], object], timeout: float) -> None:
        """Run one collective. A failure that may leave the ranks out of step fails the group."""
        try:
            self._connections.interrupt.check()
            self._mesh.set_timeout(timeout)
            operation()
        except (InvalidArgument, Mismatch):
            raise
        except BaseException as error:
            self._connections.fail(error if isinstance(error, PeerLost) else repr(error))
            raise

    def allreduce(self, a: Array, reduction: TensorReduction) -> None:
        reduction.finish(self.world.allreduce(reduction.operand(a), reduction.op), a)

    def allreduce_sparse(
        self, tensor: torch.Tensor, reduction: TensorReduction
    ) -> Callable[[], None]:
        """Stage a sparse tensor, and return the operation that sums every rank's entries."""
        mine, staging = tensor.detach().cpu().coalesce(), Staging()
        indices = mine.indices().T.contiguous().numpy()
        values = reduction.operand(staging.read(mine.values())).reshape(mine.values().shape)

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
            reduction.finish(sums, sums)
            with on_gpu_of(tensor), torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total)
                if tensor.is_cuda:  # this thread's stream need not be the caller's
                    torch.cuda.current_stream(tensor.device).synchronize()

        return operation

    def reduce(self, a: Array, reduction: TensorReduction, root: int) -> None:
        total = self.world.reduce(reduction.operand(a), reduction.op, root)
        if root == self.world.rank:
            reduction.finish(total, a)

    def allgather(self, mine: Array, parts: Sequence[Array]) -> None:
        if len(set(map(len, parts))) > 1:
            to_all = dict.fromkeys(range(len(parts)), mine)
            self.exchange(f"all_gather({mine.dtype})", to_all, dict(enumerate(parts)))
            return
        for part, gathered in zip(parts, self.world.allgather(mine), strict=True):
            part[...] = gathered

    def reduce_scatter(self, whole: Array, out: Array, reduction: TensorReduction) -> None:
        reduction.finish(self.world.reduce_scatter(reduction.operand(whole), reduction.op), out)

    def reduce_scatter_parts(
        self, parts: Sequence[Array], out: Array, reduction: TensorReduction
    ) -> None:
        whole = np.concatenate(parts)
        if len(set(map(len, parts))) == 1:
            self.reduce_scatter(whole, out, reduction)
            return
        self.allreduce(whole, reduction)
        start = sum(map(len, parts[: self.world.rank]))
        out[...] = whole[start : start + len(out)]

    def exchange(
        self, call_name: str, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> None:
        """Send arrays to some ranks and receive from others, as in gather or all-to-all.

        The ranks first check that they make the same call, with matching sizes.
        """
        self._check_consistency(call_name, sends, receives)
        mesh = self._mesh
        outgoing = {peer: a.view(np.uint8) for peer, a in sends.items()}
        incoming = {peer: a.view(np.uint8) for peer, a in receives.items()}
        if len(own := outgoing.pop(mesh.rank, ())):
            incoming[mesh.rank][...] = own
        incoming.pop(mesh.rank, None)
        longest = max(map(len, [*outgoing.values(), *incoming.values()]), default=0)
        # A chunk for each peer at a time, since a transport buffers only so much unread data.
        for start in range(0, longest, mesh.chunk_bytes):
            chunk = slice(start, start + mesh.chunk_bytes)
            for peer, a in outgoing.items():
                mesh.transports[peer].post(a[chunk])
            for peer, a in incoming.items():
                mesh.recv_into(peer, a[chunk])
        mesh.flush()

    def _check_consistency(
        self, call_name: str, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> None:
        """Raise `Mismatch` unless all ranks make the same call and their sizes match."""
        size = self.world.size
        counts = [len(side.get(peer, ())) for side in (sends, receives) for peer in range(size)]
        words = np.frombuffer(call_name.encode().ljust(_CALL_NAME_BYTES), np.int64)
        table = self.world.allgather(np.concatenate([counts, words]))
        sent, expected, call_names = np.split(table, [size, 2 * size], axis=1)
        if (call_names != words).any():
            calls = (
                f"\n  rank {n}: {t.tobytes().decode().strip()}" for n, t in enumerate(call_names)
            )
            raise Mismatch(f"the ranks disagree. All must make the same call:{''.join(calls)}")
        for source, target in np.argwhere(sent != expected.T):
            raise Mismatch(
                f"in {call_name}, rank {source} sends {sent[source, target]} elements to rank "
                f"{target}, which expects {expected[target, source]}. Make the sizes match."
            )
