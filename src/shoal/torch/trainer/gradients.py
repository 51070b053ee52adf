"""Sums the partitions' gradients, in the fixed tree order of `reduction_order.py`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch

from shoal.collective.algorithms.reduction_order import PartitionRange, reduce_across
from shoal.errors import InvalidArgument
from shoal.torch.trainer.gradient_sums import GradientSum, layout_for
from shoal.torch.trainer.subtree import SplitGradient, Subtree
from shoal.torch.trainer.train_state import TrainState
from shoal.training.map_reduce import ElementwiseMapReduce, Mapper, unify_nans
from shoal.training.state.packing import BufferPool, Packed
from shoal.training.worker_group import WorkerGroup


class Gradients(ElementwiseMapReduce):
    """The map and reduce of one `train` step, which sums gradients over partitions and workers.

    Its mapper runs one partition's forward and backward passes, and returns the loss.
    """

    def __init__(self, train_state: TrainState) -> None:
        super().__init__("sum", None)
        self._parameters = train_state.trained
        self._strides = [torch.empty_like(p, device="meta").stride() for p in train_state.trained]
        self._layout = layout_for(train_state)
        self._is_eager = True
        self._subtree: Subtree | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Install hooks that add each gradient to the sum as soon as the backward pass has it."""
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hook = partial(self._on_gradient, index)
                hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            yield

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """Ignore gradients inside the block, and raise if it leaves any on the parameters.

        The user's `loss` may run a backward pass of its own, as for an adversarial input.
        """
        subtree, self._subtree = self._subtree, None
        try:
            yield
        finally:
            self._subtree = subtree
        if any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters):
            raise InvalidArgument(
                "loss called backward(), which train does itself. Just return the loss, or call "
                "model.zero_grad() after a backward pass that it needs for something else."
            )

    def view(self, packed: Packed) -> GradientSum:
        return GradientSum(packed, self._strides, self._parameters)

    def buffer_for_total(self) -> Packed:
        """Return a buffer in which to receive the total, reusing a subtotal's memory."""
        self.clear_subtotals()
        return self._pool.take(self._layout)

    def release(self) -> None:
        self.clear_subtotals()
        self._pool = BufferPool()

    def _subtotal(self, span: PartitionRange, group: WorkerGroup, mapper: Mapper) -> Packed:
        if span not in self._subtotals:
            if any(
                span.start <= known.start < known.stop <= span.stop for known in self._subtotals
            ):
                result, other = (self._subtotal(half, group, mapper) for half in span.halves())
                for half in span.halves():
                    del self._subtotals[half]
                self._combine_into(result, other.layout, other.leaves, 0, 0)
            else:
                result = self._pool.take(self._layout)
                try:
                    self._fill(result, span, group, mapper)
                except SplitGradient:  # as under reentrant checkpointing
                    self._is_eager = False
                    self._fill(result, span, group, mapper)
            self._subtotals[span] = result
        return self._subtotals[span]

    def _fill(
        self, result: Packed, span: PartitionRange, group: WorkerGroup, mapper: Mapper
    ) -> None:
        self._subtree = Subtree(self.view(result), self._parameters, group, mapper)
        try:
            self._subtree.fill(span)
        finally:
            self._subtree = None

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        if self._subtree is not None and self._is_eager:
            self._subtree.take(index)

    def _reduce_across_workers(
        self, group: WorkerGroup, subtotals: dict[int, Packed]
    ) -> Packed | None:
        """Sum all workers' partial gradients in place in the leader's first, which saves a copy."""
        mesh, plan = group.mesh, group.plan
        # A peer that died in its backward passes is noticed here, before any subtotal changes.
        for _, _, receiver, sender in plan.steps:
            if sender != mesh.rank:
                mesh.recv_message(sender)
            elif receiver != mesh.rank:
                mesh.send_message(receiver, b"")
        if group.is_leader:
            self.clear_subtotals()
        for index in range(len(self._layout.segments)):
            parts = {first: packed.segments[index] for first, packed in subtotals.items()}
            reduce_across(mesh, plan, parts, parts.get(0), np.add, self._chunk_bytes, unify_nans)
        return subtotals.get(0)
