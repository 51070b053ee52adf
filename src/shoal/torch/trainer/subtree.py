"""Summing the gradients of partitions that form a whole subtree on one worker.

Passes over memory are what this costs. So each gradient is added to all the partial sums that it
completes as soon as the backward pass has it, while it is still in the cache.
"""

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.torch.trainer.gradient_sums import GradientSum, summed_as
from shoal.training.map_reduce import Mapper
from shoal.training.worker_group import WorkerGroup

# Gradients by their parameter's number. One that is missing counts as zero.
_Partial = dict[int, torch.Tensor]


class InPieces(Exception):
    """A gradient was taken in parts, and (x + a) + b is not x + (a + b)."""


class Subtree:
    """The partitions of one span on their way into `result`."""

    def __init__(
        self, result: GradientSum, parameters: list[torch.Tensor], team: WorkerGroup, mapper: Mapper
    ) -> None:
        self._result, self._parameters = result, parameters
        self._team, self._mapper = team, mapper
        self._filled: _Partial = {}  # views of the result
        self._chain: list[_Partial] = []
        self._taken: set[int] = set()
        self._is_spoilt = False

    def fill(self, span: PartitionRange) -> None:
        result = self._result
        for counts in (result.dense, *result.rows.values()):
            counts.fill(0)
        result.loss[0] = self._visit(span, [self._filled], is_first=True)
        for index in set(range(len(self._parameters))) - set(self._filled):
            # Adding -0.0 changes no bit, so it is the same as adding nothing. 0.0 is not.
            _reals(result.gradient(index)).fill_(-0.0)

    def _visit(self, span: PartitionRange, chain: list[_Partial], *, is_first: bool) -> float:
        """Add the span's sum to the last in `chain`, that to the one before, and so on.

        `is_first` says that the chain is one empty partial sum. Returns the sum of the losses.
        """
        if span.stop - span.start == 1:
            return self._run(span.start, chain)
        left, right = span.halves()
        chain = chain if is_first else [*chain, {}]
        loss = self._visit(left, chain[-1:], is_first=True)
        return loss + self._visit(right, chain, is_first=False)

    def _run(self, partition: int, chain: list[_Partial]) -> float:
        self._team.check()
        self._chain, self._taken = chain, set()
        loss: float = self._mapper(partition)
        for index in set(range(len(self._parameters))) - self._taken:
            self.take(index)
        if self._is_spoilt:
            raise InPieces
        return loss

    def take(self, index: int) -> None:
        parameter = self._parameters[index]
        gradient, parameter.grad = parameter.grad, None
        self._is_spoilt |= index in self._taken
        self._taken.add(index)
        if gradient is not None:
            gradient = gradient.detach().cpu()
            self._result.count(index, gradient)
            gradient = gradient.to_dense().resolve_conj().to(summed_as(parameter.dtype))
        outer, *inner = self._chain
        for earlier in (held.pop(index) for held in reversed(inner) if index in held):
            gradient = earlier if gradient is None else _add(gradient, earlier)
        if gradient is None:
            return
        if index in outer:
            _add(outer[index], gradient)
        elif outer is self._filled:
            outer[index] = self._result.gradient(index).copy_(gradient)
        else:
            outer[index] = gradient


def _add(into: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    _reals(into).add_(_reals(other))
    return into


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    """A complex addition multiplies by 1 first, which can change the sign of a zero."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
