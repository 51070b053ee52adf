"""The sum of the partitions' gradients, in the order of `collective/tree.py`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch

from shoal.collective.algorithms.reduction_order import PartitionRange, reduce_across
from shoal.errors import InvalidArgument
from shoal.torch.trainer.gradient_sums import GradientSum, layout_for
from shoal.torch.trainer.subtree import InPieces, Subtree
from shoal.torch.trainer.train_state import TrainState
from shoal.training.map_reduce import ElementwiseMapReduce, Mapper, unify_nans
from shoal.training.state.packing import BufferPool, Packed
from shoal.training.worker_group import WorkerGroup


class Gradients(ElementwiseMapReduce):
    """Its mapper runs a partition's backward pass and returns the loss."""

    def __init__(self, learner: TrainState) -> None:
        super().__init__("sum", None)
        self._parameters = learner.trained
        self._strides = [torch.empty_like(p, device="meta").stride() for p in learner.trained]
        self._layout = layout_for(learner)
        self._is_eager = True
        self._subtree: Subtree | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hook = partial(self._on_gradient, index)
                hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            yield

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """A backward pass in here may serve the loss, as for an adversarial input, but no more."""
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

    def room_for_total(self) -> Packed:
        """A subtotal's memory, which is free once the leader has the total."""
        self.forget()
        return self._pool.take(self._layout)

    def release(self) -> None:
        self.forget()
        self._pool = BufferPool()

    def _subtotal(self, span: PartitionRange, team: WorkerGroup, mapper: Mapper) -> Packed:
        if span not in self._subtotals:
            if any(
                span.start <= known.start < known.stop <= span.stop for known in self._subtotals
            ):
                result, other = (self._subtotal(half, team, mapper) for half in span.halves())
                for half in span.halves():
                    del self._subtotals[half]
                self._absorb(result, other.layout, other.leaves, 0, 0)
            else:
                result = self._pool.take(self._layout)
                try:
                    self._fill(result, span, team, mapper)
                except InPieces:  # as under reentrant checkpointing
                    self._is_eager = False
                    self._fill(result, span, team, mapper)
            self._subtotals[span] = result
        return self._subtotals[span]

    def _fill(
        self, result: Packed, span: PartitionRange, team: WorkerGroup, mapper: Mapper
    ) -> None:
        self._subtree = Subtree(self.view(result), self._parameters, team, mapper)
        try:
            self._subtree.fill(span)
        finally:
            self._subtree = None

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        if self._subtree is not None and self._is_eager:
            self._subtree.take(index)

    def _across(self, team: WorkerGroup, subtotals: dict[int, Packed]) -> Packed | None:
        """The leader sums into its own first subtotal, which saves a buffer and a pass."""
        mesh, plan = team.mesh, team.plan
        # A peer that died in its backward passes is missed here, with the subtotals still whole.
        for _, _, keeper, giver in plan.steps:
            if giver != mesh.rank:
                mesh.recv_message(giver)
            elif keeper != mesh.rank:
                mesh.send_message(keeper, b"")
        if team.is_leader:
            self.forget()
        for index in range(len(self._layout.segments)):
            parts = {first: packed.segments[index] for first, packed in subtotals.items()}
            reduce_across(mesh, plan, parts, parts.get(0), np.add, self._chunk_bytes, unify_nans)
        return subtotals.get(0)
