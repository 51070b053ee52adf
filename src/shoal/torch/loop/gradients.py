"""Sums the gradients of one worker's batches, in the fixed tree order of `reduction_order.py`.

The sums are kept on the parameters' devices, in the tensors that the backward passes made.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange

_WIDE = (torch.float64, torch.complex64, torch.complex128)

# Gradients by their parameter's number. One that is missing counts as zero.
Gradients = dict[int, torch.Tensor]


class _SplitGradient(Exception):
    """Raised when one backward pass delivered a parameter's gradient in several parts.

    The sum must then be redone, since in floating point (x + a) + b is not x + (a + b).
    """


def summed_as(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum gradients: at least float32, or small terms are lost."""
    return dtype if dtype in _WIDE else torch.float32


class PartialSums:
    """The sums of the whole subtrees whose batches this worker has run in the current pass.

    They are kept until `clear`, so a pass that goes on after a failure runs no batch twice.
    """

    def __init__(self, parameters: list[torch.Tensor], may_be_sparse: set[torch.Tensor]) -> None:
        self.parameters = parameters
        self.strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        self.subtotals: dict[PartitionRange, Gradients] = {}
        # The parameters that got a dense gradient, and the rows of those that got a sparse one.
        self.dense: set[int] = set()
        self.rows: dict[int, torch.Tensor] = {}
        self._may_be_sparse = {at for at, p in enumerate(parameters) if p in may_be_sparse}
        # The running batch's own sum, and the sums that it completes, the outermost first.
        self._chain: list[Gradients] = []
        self._taken: set[int] = set()
        self._storages: set[int] = set()
        self._is_split = self._is_eager = self._was_ever_split = False

    def clear(self) -> None:
        self.subtotals, self.dense, self.rows, self._chain = {}, set(), {}, []

    def most_host_bytes(self, partitions: int) -> int:
        """Return the host memory that the sums and a batch's gradients take at their peak."""
        trained = (p for p in self.parameters if p.requires_grad and p.is_cpu)
        nbytes = sum(p.numel() * summed_as(p.dtype).itemsize for p in trained)
        return nbytes * (partitions.bit_length() + 1)

    def run(self, subtrees: Sequence[PartitionRange]) -> Iterator[int]:
        """Yield each partition of `subtrees` that is not summed yet, then take its gradients."""
        for known in list(self.subtotals):
            if not any(span.start <= known.start < known.stop <= span.stop for span in subtrees):
                del self.subtotals[known]
        for span in subtrees:
            while span not in self.subtotals:
                try:
                    yield from self._visit(span, [])
                except _SplitGradient:  # as under reentrant checkpointing
                    self._was_ever_split = True

    def terms_of(self, index: int) -> list[torch.Tensor]:
        """Return what the running batch would add up for a parameter if it ended now, in order."""
        gradient = self.parameters[index].grad
        terms = [sums[index] for sums in reversed(self._chain) if index in sums]
        return terms if gradient is None else [gradient.detach().to_dense(), *terms]

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Install the hooks that `eagerly` needs."""
        with ExitStack() as hooks:
            for index, parameter in enumerate(self.parameters):
                if parameter.requires_grad:
                    hook = partial(self._on_gradient, index)
                    handle = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                    hooks.enter_context(handle)
            yield

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Take each gradient as soon as the block's backward pass has it, while it is in the cache.

        This saves a copy of the gradients, but the block cannot read or change them.
        """
        self._is_eager = not self._was_ever_split
        try:
            yield
        finally:
            self._is_eager = False

    def _visit(self, span: PartitionRange, lefts: list[PartitionRange]) -> Iterator[int]:
        """Sum a range, and add it to the adjacent finished ranges in `lefts`, the last first."""
        if span not in self.subtotals and span.stop - span.start > 1:
            left, right = span.halves()
            yield from self._visit(left, [])
            yield from self._visit(right, [*lefts, left])
            return
        self._chain = [*(self.subtotals[left] for left in lefts), self.subtotals.get(span, {})]
        if span in self.subtotals:
            for index in set().union(*self._chain[1:]):
                self._fold(index, self._chain[-1].pop(index, None))
        else:
            self._taken, self._storages, self._is_split = set(), set(), False
            yield span.start
            for index in range(len(self.parameters)):
                if index not in self._taken:
                    self._take(index)
        for part in (*lefts, span):
            self.subtotals.pop(part, None)
        if self._is_split:
            self._is_split = False
            raise _SplitGradient
        self.subtotals[PartitionRange((lefts or [span])[0].start, span.stop)] = self._chain[0]

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        if self._is_eager:
            self._is_split |= index in self._taken
            self._taken.add(index)
            self._take(index)

    def _take(self, index: int) -> None:
        """Move the gradient of parameter `index` from its `grad` into the partial sums."""
        parameter = self.parameters[index]
        gradient = parameter.grad
        if gradient is not None:
            parameter.grad = None
            # A reference beside this function's two is the script's, which may use it again.
            is_shared = sys.getrefcount(gradient) > 2
            gradient = self._standard(index, gradient, is_shared=is_shared)
        self._fold(index, gradient)

    def _standard(self, index: int, gradient: torch.Tensor, *, is_shared: bool) -> torch.Tensor:
        """Return a gradient as a dense tensor of its own, laid out like its parameter."""
        if gradient.is_sparse and index in self._may_be_sparse:
            if index not in self.rows:
                self.rows[index] = torch.zeros(len(gradient), dtype=torch.bool, device="cpu")
            self.rows[index][gradient._indices()[0].cpu()] = True
        else:
            self.dense.add(index)
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        dtype, strides = summed_as(gradient.dtype), self.strides[index]
        # Two parameters' gradients can be views of one tensor.
        storage = gradient.untyped_storage().data_ptr()
        is_shared = is_shared or storage in self._storages or gradient._base is not None
        is_special = gradient.requires_grad or gradient.is_conj() or gradient.storage_offset()
        if is_shared or is_special or gradient.dtype != dtype or gradient.stride() != strides:
            copy = torch.empty_strided(gradient.shape, strides, dtype=dtype, device=gradient.device)
            return copy.copy_(gradient.detach())
        if not any(index in sums for sums in self._chain):  # it will be kept, and not added
            self._storages.add(storage)
        return gradient

    def _fold(self, index: int, gradient: torch.Tensor | None) -> None:
        for sums in reversed(self._chain):
            earlier = sums.pop(index, None)
            if earlier is not None and gradient is not None:
                reals(earlier).add_(reals(gradient))
            gradient = gradient if earlier is None else earlier
        if gradient is not None:
            self._chain[0][index] = gradient


def reals(tensor: torch.Tensor) -> torch.Tensor:
    """View a complex tensor as reals, for exact addition.

    A complex addition multiplies by 1 first, which can change the sign of a zero.
    """
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
