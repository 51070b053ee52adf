"""The operations of a process group, as `torch.distributed` and DDP call them.

Each checks its arguments and stages its tensors on the caller's thread, then queues the transfer.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions
from torch.distributed import ReduceOp

from shoal.collective.transport.base import Array
from shoal.torch.backend import arguments as check
from shoal.torch.backend.base import ProcessGroupBase
from shoal.torch.backend.tensors import Staging, TensorReduction, dtype_name
from shoal.torch.backend.work import Work

# torch's stubs overload most of these, to take a tensor for a list, or a root or an op for `opts`.
# mypy: disable-error-code="override, assignment"

Tensors = Sequence[Tensor]


class ShoalProcessGroup(ProcessGroupBase):
    """The process group of the "shoal" backend of `torch.distributed`."""

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        work = self.allreduce_coalesced([tensor := check.only(tensors)], opts)
        if tensor.shape == (1,) and not tensor.requires_grad and getattr(opts, "asyncOp", True):
            self._recent_counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        staging = Staging()
        steps: list[Callable[[], None]] = []
        for tensor in tensors:
            reduction = self._reduction(opts, tensor)
            if tensor.is_sparse and reduction.op == "sum":
                staging.outputs.append(tensor)
                steps.append(self._collectives.allreduce_sparse(tensor, reduction))
            else:
                steps.append(partial(self._collectives.allreduce, staging.write(tensor), reduction))
        return self._start(staging, opts, steps)

    def reduce(self, tensors: Tensors | Tensor, opts: Any) -> Work:
        tensor, staging = check.only(tensors), Staging()
        reduction, root = self._reduction(opts, tensor), self._root(opts)
        step = partial(self._collectives.reduce, staging.write(tensor), reduction, root)
        return self._start(staging, opts, [step])

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        tensor, staging, root = check.only(tensors), Staging(), self._root(opts)
        a = staging.read(tensor) if root == self.rank() else staging.write(tensor)
        staging.outputs = [tensor]
        return self._start(staging, opts, [partial(self._collectives.world.broadcast, a, root)])

    def barrier(self, opts: Any = None) -> Work:
        return self._start(Staging(), opts, [self._collectives.world.barrier])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Wait at a barrier. Like any collective, it names the rank that it waited for too long."""
        opts = BarrierOptions()
        opts.timeout = timeout or timedelta()
        self.barrier(opts).wait()

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        columns = [[part] for part in check.only_list(outputs)]
        return self.allgather_coalesced(columns, [check.only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """All-gather several tensors. `outputs` has a list for each rank, shaped like `inputs`."""
        staging, steps = Staging(), []
        for mine, *parts in zip(inputs, *outputs, strict=True):
            check.parts("all_gather", parts, mine, self.size(), self.rank())
            arrays = [staging.write(part) for part in parts]
            steps.append(partial(self._collectives.allgather, staging.read(mine), arrays))
        return self._start(staging, opts, steps)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        staging, steps = Staging(), []
        for whole, mine in zip(outputs, inputs, strict=True):
            check.whole("all_gather_into_tensor", whole, mine, self.size())
            parts = np.split(staging.write(whole), self.size())
            steps.append(partial(self._collectives.allgather, staging.read(mine), parts))
        return self._start(staging, opts, steps)

    def reduce_scatter(self, outputs: Tensors | Tensor, inputs: Any, opts: Any = None) -> Work:
        mine, parts, staging = check.only(outputs), check.only_list(inputs), Staging()
        check.parts("reduce_scatter", parts, mine, self.size(), self.rank())
        arrays, reduction = [staging.read(part) for part in parts], self._reduction(opts, mine)
        step = partial(
            self._collectives.reduce_scatter_parts, arrays, staging.write(mine), reduction
        )
        return self._start(staging, opts, [step])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        staging, steps = Staging(), []
        for mine, whole in zip(outputs, inputs, strict=True):
            check.whole("reduce_scatter_tensor", whole, mine, self.size())
            a, out, reduction = (
                staging.read(whole),
                staging.write(mine),
                self._reduction(opts, mine),
            )
            steps.append(partial(self._collectives.reduce_scatter, a, out, reduction))
        return self._start(staging, opts, steps)

    def gather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = 0) -> Work:
        mine, staging, root = check.only(inputs), Staging(), self._root(opts)
        receives = dict(enumerate(map(staging.write, self._at_root("gather", root, outputs, mine))))
        call_name = f"gather({dtype_name(mine)}, root={root})"
        return self._exchange(call_name, staging, opts, {root: staging.read(mine)}, receives)

    def scatter(self, outputs: Tensors | Tensor, inputs: Any, opts: Any = 0) -> Work:
        mine, staging, root = check.only(outputs), Staging(), self._root(opts)
        sends = dict(enumerate(map(staging.read, self._at_root("scatter", root, inputs, mine))))
        call_name = f"scatter({dtype_name(mine)}, root={root})"
        return self._exchange(call_name, staging, opts, sends, {root: staging.write(mine)})

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        staging = Staging()
        check.parts("all_to_all", inputs, inputs[0], self.size())
        check.parts("all_to_all", outputs, inputs[0], self.size())
        sends = dict(enumerate(map(staging.read, inputs)))
        receives = dict(enumerate(map(staging.write, outputs)))
        return self._exchange(
            f"all_to_all({dtype_name(inputs[0])})", staging, opts, sends, receives
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        staging = Staging()
        check.same_dtype("all_to_all_single", [output], input)
        sends = check.split(staging.read(input), input, input_split_sizes, self.size())
        receives = check.split(staging.write(output), output, output_split_sizes, self.size())
        return self._exchange(f"all_to_all({dtype_name(input)})", staging, opts, sends, receives)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        check.peer(peer, self.rank(), self.size())
        return self._hand_out(
            self._point_to_point.send(check.only(tensors), peer, tag, self._timeout)
        )

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        check.peer(peer, self.rank(), self.size())
        return self._hand_out(
            self._point_to_point.receive(check.only(tensors), peer, tag, self._timeout)
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        check.peer(1 if self.rank() == 0 else 0, self.rank(), self.size())
        return self._hand_out(
            self._point_to_point.receive(check.only(tensors), None, tag, self._timeout)
        )

    # The older names, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _exchange(
        self,
        call_name: str,
        staging: Staging,
        opts: Any,
        sends: Mapping[int, Array],
        receives: Mapping[int, Array],
    ) -> Work:
        step = partial(self._collectives.exchange, call_name, sends, receives)
        return self._start(staging, opts, [step])

    def _at_root(self, name: str, root: int, lists: Any, mine: Tensor) -> Tensors:
        """Return the checked list of one tensor per rank on the root, and none on other ranks."""
        if root != self.rank():
            return []
        parts = check.only_list(lists)
        check.parts(name, parts, mine, self.size(), root)
        return parts

    def _root(self, opts: Any) -> int:
        return check.root(getattr(opts, "rootRank", opts), self.size())

    def _reduction(self, opts: Any, tensor: Tensor) -> TensorReduction:
        op = opts if type(opts) in (ReduceOp, ReduceOp.RedOpType) else ReduceOp.SUM
        return TensorReduction.of(getattr(opts, "reduceOp", op), tensor, self.size())
