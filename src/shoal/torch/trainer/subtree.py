"""Sums the gradients of partitions that form a whole subtree of the reduction on one worker.

The cost is in passes over memory. So each gradient is added to all the partial sums that it
completes as soon as the backward pass has it, while it is still in the CPU's cache.
"""

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.torch.trainer.gradient_sums import GradientSum, summed_as
from shoal.training.map_reduce import Mapper
from shoal.training.worker_group import WorkerGroup

# Gradients by their parameter's number. One that is missing counts as zero.
_Partial = dict[int, torch.Tensor]


class SplitGradient(Exception):
    """Raised when one backward pass delivered a parameter's gradient in several parts.

    The sum must then be redone, since in floating point (x + a) + b is not x + (a + b).
    """


class Subtree:
    """Runs the backward passes of a range of partitions, and sums their gradients into `result`."""

    def __init__(
        self,
        result: GradientSum,
        parameters: list[torch.Tensor],
        group: WorkerGroup,
        mapper: Mapper,
    ) -> None:
        self._result, self._parameters = result, parameters
        self._group, self._mapper = group, mapper
        self._filled: _Partial = {}  # views of the result
        self._chain: list[_Partial] = []
        self._taken: set[int] = set()
        self._is_split = False

    def fill(self, span: PartitionRange) -> None:
        result = self._result
        for counts in (result.dense, *result.rows.values()):
            counts.fill(0)
        result.loss[0] = self._visit(span, [self._filled], is_first=True)
        for index in set(range(len(self._parameters))) - set(self._filled):
            # Adding -0.0 changes no bit, so it is the same as adding nothing. 0.0 is not.
            _reals(result.gradient(index)).fill_(-0.0)

    def _visit(self, span: PartitionRange, chain: list[_Partial], *, is_first: bool) -> float:
        """Run a range of partitions, and return the sum of their losses.

        Their gradients' sum is added to the last partial sum in `chain`, that to the one before,
        and so on. `is_first` says that the chain is one empty partial sum.
        """
        if span.stop - span.start == 1:
            return self._run(span.start, chain)
        left, right = span.halves()
        chain = chain if is_first else [*chain, {}]
        loss = self._visit(left, chain[-1:], is_first=True)
        return loss + self._visit(right, chain, is_first=False)

    def _run(self, partition: int, chain: list[_Partial]) -> float:
        self._group.check()
        self._chain, self._taken = chain, set()
        loss: float = self._mapper(partition)
        for index in set(range(len(self._parameters))) - self._taken:
            self.take(index)
        if self._is_split:
            raise SplitGradient
        return loss

    def take(self, index: int) -> None:
        """Move the gradient of parameter `index` from its `grad` into the partial sums."""
        parameter = self._parameters[index]
        gradient, parameter.grad = parameter.grad, None
        self._is_split |= index in self._taken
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
    """View a complex tensor as reals, for exact addition.

    A complex addition multiplies by 1 first, which can change the sign of a zero.
    """
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
