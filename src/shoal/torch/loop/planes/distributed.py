"""The plane over `torch.distributed`, on which gradients never leave their device."""

import weakref
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange, whole_subtrees
from shoal.torch.loop.planes.base import DEVICE_BUCKET_BYTES, Plane, unify_nans_on_device
from shoal.torch.loop.planes.process_group import ProcessGroup
from shoal.torch.transfers import on_gpu_of
from shoal.training.worker_group import WorkerGroup


class DistributedPlane(Plane):
    """An all-to-all of subtotals, the fixed tree for one slice on each worker, and an all-gather.

    The backend only moves bytes, so its own order of additions never matters.
    """

    bucket_bytes = DEVICE_BUCKET_BYTES
    overlaps = True

    def __init__(self, backend: str, group: WorkerGroup, device: torch.device) -> None:
        self.device, self.process_group = device, ProcessGroup(backend, group, device)
        self._rank, self._size = group.mesh.rank, group.mesh.size
        weakref.finalize(self, self.process_group.close)

    def allreduce(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], total: torch.Tensor
    ) -> None:
        if not (length := len(total)):
            return
        width = -(-length // self._size)
        with on_gpu_of(total):
            ours = _tree_sum(PartitionRange(0, len(owners)), self._scatter(owners, parts, total))
            unify_nans_on_device(ours)
            if len(ours) < width:  # the slices of an all-gather are equal
                ours = torch.cat([ours, ours.new_zeros(width - len(ours))])
            padded = total if width * self._size == length else total.new_empty(width * self._size)
            self.process_group.all_gather(padded, ours)
            if padded is not total:
                total.copy_(padded[:length])
            if total.is_cuda:
                torch.cuda.current_stream().synchronize()

    def _scatter(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], like: torch.Tensor
    ) -> dict[PartitionRange, torch.Tensor]:
        """Return a copy of this worker's slice of every worker's subtotals."""
        width, ranks = -(-len(like) // self._size), range(self._size)
        lengths = [max(0, min(width, len(like) - rank * width)) for rank in ranks]
        subtrees = whole_subtrees(owners)
        slices: dict[PartitionRange, torch.Tensor] = {}
        held = [[span for span in subtrees if owners[span.start] == rank] for rank in ranks]
        # Each round takes one subtotal from each worker that has one left, so none is repacked.
        for spans in zip_longest(*held):
            takes = [lengths[self._rank] if span else 0 for span in spans]
            received, span = like.new_empty(sum(takes)), spans[self._rank]
            sent, gives = (parts[span.start], lengths) if span else (like[:0], [0] * self._size)
            self.process_group.all_to_all(received, sent, takes, gives)
            slices |= {at: x for at, x in zip(spans, received.split(takes), strict=True) if at}  # type: ignore[no-untyped-call]
        return slices


def _tree_sum(span: PartitionRange, slices: dict[PartitionRange, torch.Tensor]) -> torch.Tensor:
    if span in slices:
        return slices[span]
    left, right = span.halves()
    return _tree_sum(left, slices).add_(_tree_sum(right, slices))
