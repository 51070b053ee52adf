"""The sum of the partitions' gradients, in the fixed order, gathered in host memory.

A hook moves each gradient into a subtotal as soon as the backward pass has it, while it is still
in the cache, so a partition's whole gradient never exists beside the subtotals.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.collective.tree import Span
from shoal.torch.learner import Learner
from shoal.training.packing import Packed, Pool, flatten
from shoal.training.reduction import Elementwise, Mapper
from shoal.training.team import Team

# Any other type is summed in float32, since a sum in 16 bits would lose its small terms.
_SUMMED_AS = {
    torch.float64: "float64",
    torch.complex64: "complex64",
    torch.complex128: "complex128",
}


class Sum:
    """A subtotal or the total, seen as tensors that are shaped like the parameters."""

    def __init__(self, packed: Packed, strides: list[tuple[int, ...]], like: list[Any]) -> None:
        self.packed = packed
        self._strides, self._parameters = strides, like
        parts = packed.unpack(writable=True)
        self._flat: list[Any] = parts["gradients"]
        self.loss: Any = parts["loss"]
        # How many partitions gave each parameter a dense gradient, and each row a sparse one.
        self.dense: Any = parts["dense"]
        self.rows: dict[int, Any] = parts["rows"]

    def gradient(self, index: int) -> torch.Tensor:
        shape = self._parameters[index].shape
        return torch.from_numpy(self._flat[index]).as_strided(shape, self._strides[index])

    def used(self) -> list[int]:
        return [index for index, count in enumerate(self.dense) if count or self._has_rows(index)]

    def norm(self) -> float:
        flats = (torch.from_numpy(self._flat[index]) for index in self.used())
        return math.hypot(*(float(torch.linalg.vector_norm(flat)) for flat in flats))

    def hand_over(self, scale: float) -> None:
        """Set `grad`, except where no partition used a parameter: optimizers skip those."""
        for index in self.used():
            parameter, gradient = self._parameters[index], self.gradient(index)
            if scale != 1:
                gradient.mul_(scale)
            if not self.dense[index]:
                rows = torch.from_numpy(np.flatnonzero(self.rows[index][1:]))
                parts = rows[None], gradient[rows], gradient.shape
                gradient = torch.sparse_coo_tensor(
                    *parts, is_coalesced=True, check_invariants=False
                )
            parameter.grad = gradient.to(parameter.device, parameter.dtype)

    def _has_rows(self, index: int) -> bool:
        return index in self.rows and bool(self.rows[index][0])


class Gradients(Elementwise):
    """Its mapper runs a partition's backward pass and returns the loss."""

    def __init__(self, learner: Learner) -> None:
        super().__init__("sum", None)
        self._parameters = parameters = learner.trained
        self._strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        sparse = _may_be_sparse(learner)
        value = {
            "gradients": [
                _blank(p.numel(), _SUMMED_AS.get(p.dtype, "float32")) for p in parameters
            ],
            "loss": _blank(1, "float64"),
            "dense": _blank(len(parameters), "int32"),
            # The first count is of sparse gradients, empty ones included. The rows follow it.
            "rows": {
                i: _blank(1 + len(p), "int32") for i, p in enumerate(parameters) if p in sparse
            },
        }
        self._layout, _ = flatten(value, "the gradients")
        self._target: Sum | None = None
        self._is_adding = self._comes_in_pieces = False
        self._arrived: set[int] = set()

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hook = partial(self._take_gradient, index)
                hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            yield

    def view(self, packed: Packed) -> Sum:
        return Sum(packed, self._strides, self._parameters)

    def room_for_total(self) -> Packed:
        """A subtotal's memory, which is free once the leader has the total."""
        self.forget()
        return self._pool.take(self._layout)

    def release(self) -> None:
        self.forget()
        self._pool = Pool()

    def _subtotal(self, span: Span, team: Team, mapper: Mapper) -> Packed:
        if (known := self._subtotals.get(span)) is not None:
            return known
        if span.stop - span.start == 1:
            result = self._pool.take(self._layout)
            self._run(span.start, team, mapper, self.view(result), is_adding=False)
        else:
            left, right = span.halves()
            result = self._subtotal(left, team, mapper)
            is_single = right.stop - right.start == 1 and right not in self._subtotals
            if is_single and not self._comes_in_pieces:
                team.check()
                del self._subtotals[left]
                self._run(right.start, team, mapper, self.view(result), is_adding=True)
                if self._comes_in_pieces:
                    # As under reentrant checkpointing. (left + a) + b is not left + (a + b).
                    return self._subtotal(span, team, mapper)
            else:
                other = self._subtotal(right, team, mapper)
                del self._subtotals[left], self._subtotals[right]
                for dtype, start, stop in self._layout.segments:
                    ours = result.buffer[start:stop].view(dtype)
                    np.add(ours, other.buffer[start:stop].view(dtype), out=ours)
        self._subtotals[span] = result
        return result

    def _run(self, partition: int, team: Team, mapper: Mapper, into: Sum, is_adding: bool) -> None:
        if not is_adding:
            team.check()
            for counts in (into.dense, *into.rows.values()):
                counts.fill(0)
            into.loss.fill(-0.0)
        self._target, self._is_adding, self._arrived = into, is_adding, set()
        try:
            into.loss += mapper(partition)
        finally:
            self._target = None
        if not is_adding:
            for index in set(range(len(self._parameters))) - self._arrived:
                # Adding -0.0 changes no bit, so it is the same as adding nothing. 0.0 is not.
                _reals(into.gradient(index)).fill_(-0.0)

    def _take_gradient(self, index: int, parameter: torch.Tensor) -> None:
        into, gradient = self._target, parameter.grad
        if into is None or gradient is None:
            return
        parameter.grad = None
        gradient = gradient.detach().cpu()
        if index in into.rows and gradient.is_sparse:
            into.rows[index][0] += 1
            into.rows[index][1 + gradient._indices()[0].numpy()] += 1
        else:
            into.dense[index] += 1
        ours, gradient = into.gradient(index), gradient.to_dense().resolve_conj()
        is_again = index in self._arrived
        self._arrived.add(index)
        self._comes_in_pieces |= is_again
        if self._is_adding or is_again:
            _reals(ours).add_(_reals(gradient))
        else:
            ours.copy_(gradient)


def _may_be_sparse(learner: Learner) -> set[torch.Tensor]:
    """A sparse gradient for any other parameter is handed to the optimizer as a dense one."""
    if isinstance(learner.optimizer, torch.optim.SparseAdam):
        return set(learner.trained)
    tables = (m for m in learner.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def _blank(length: int, dtype: str) -> Any:
    return np.broadcast_to(np.zeros((), dtype), (length,))


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
