"""The planes over shoal's own connections."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from shoal.collective.addition import add
from shoal.collective.algorithms.tree_allreduce import TreeAllreduce
from shoal.torch.loop.planes.base import DEVICE_BUCKET_BYTES, Plane
from shoal.torch.transfers import on_gpu_of, to_host
from shoal.training.map_reduce import unify_nans
from shoal.training.worker_group import WorkerGroup


class HostPlane(Plane):
    """shoal's own connections, which carry tensors in host memory."""

    device = torch.device("cpu")

    def __init__(self, group: WorkerGroup) -> None:
        self._mesh, self._waits = group.mesh, True
        self._reductions: dict[tuple[int, ...], TreeAllreduce] = {}  # by the batches' owners
        # On one host the transfer is itself work for the CPUs, so it cannot hide behind other work.
        self.overlaps = len(group.mesh.hosts) > 1
        self.bucket_bytes = 1 << 20 if self.overlaps else 256 << 10

    def allreduce(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], total: torch.Tensor
    ) -> None:
        if (key := tuple(owners)) not in self._reductions:
            self._reductions[key] = TreeAllreduce(self._mesh, owners)
        arrays = {first: part.numpy() for first, part in parts.items()}
        with np.errstate(all="ignore"):
            self._reductions[key].run(arrays, total.numpy(), add, unify_nans, waits=self._waits)

    @contextmanager
    def pipelined(self) -> Iterator[None]:
        self._waits = False
        try:
            yield
        finally:
            self._waits = True
        with np.errstate(all="ignore"):
            for reduction in self._reductions.values():
                reduction.wait()


class StagedPlane(Plane):
    """shoal's own connections for tensors on a GPU, which pass through pinned host memory."""

    bucket_bytes = DEVICE_BUCKET_BYTES
    overlaps = True

    def __init__(self, group: WorkerGroup, device: torch.device) -> None:
        self.device, self._host = device, HostPlane(group)

    def allreduce(
        self, owners: Sequence[int], parts: Mapping[int, torch.Tensor], total: torch.Tensor
    ) -> None:
        with on_gpu_of(total):
            staged = torch.empty_like(total, device="cpu", pin_memory=total.is_cuda)
            self._host.allreduce(owners, {at: to_host(x) for at, x in parts.items()}, staged)
            total.copy_(staged)
