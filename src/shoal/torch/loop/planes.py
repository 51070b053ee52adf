"""The means by which buckets of gradients move between workers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from shoal.collective.addition import add
from shoal.collective.algorithms.tree_allreduce import TreeAllreduce
from shoal.training.map_reduce import unify_nans
from shoal.training.worker_group import WorkerGroup


class Plane(Protocol):
    """An allreduce in the fixed order, among one group's workers, for flat tensors on `device`."""

    device: torch.device
    bucket_bytes: int  # the least that is worth a call
    overlaps: bool  # whether it pays to send during the backward pass

    def allreduce(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], total: torch.Tensor
    ) -> None:
        """Sum all workers' `parts`, keyed by their subtrees' first partitions, into `total`.

        `parts` stay unchanged. This raises `PeerLost` if a peer dies or the group is interrupted.
        """


class HostPlane:
    """shoal's own connections, which carry tensors in host memory."""

    device = torch.device("cpu")

    def __init__(self, group: WorkerGroup) -> None:
        self._mesh = group.mesh
        self._reductions: dict[int, TreeAllreduce] = {}  # by the number of batches
        # On one host the transfer is itself work for the CPUs, so it cannot hide behind other work.
        self.overlaps = len(group.mesh.hosts) > 1
        self.bucket_bytes = 1 << 20 if self.overlaps else 256 << 10

    def allreduce(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], total: torch.Tensor
    ) -> None:
        if len(owners) not in self._reductions:
            self._reductions[len(owners)] = TreeAllreduce(self._mesh, owners)
        arrays = {first: part.numpy() for first, part in parts.items()}
        with np.errstate(all="ignore"):
            self._reductions[len(owners)].run(arrays, total.numpy(), add, unify_nans)


def plane_for(group: WorkerGroup, parameters: list[torch.Tensor]) -> Plane:
    """Return the plane of a group. All its workers call this at the same point."""
    return HostPlane(group)
