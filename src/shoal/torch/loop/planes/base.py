"""The interface of a data plane."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch

# Each bucket makes the host wait for the GPU, so those on a GPU are about as large as DDP's.
DEVICE_BUCKET_BYTES = 16 << 20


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
        On a GPU it follows the current stream's work, and is complete when it returns.
        """

    def pipelined(self) -> AbstractContextManager[None]:
        """Return a context in which `allreduce` may return early. It is complete at the end."""
        return nullcontext()


def unify_nans_on_device(reals: torch.Tensor) -> None:
    """Give every NaN the bits that `unify_nans` gives it, without waiting for the device."""
    reals.nan_to_num_(math.nan, math.inf, -math.inf)
