"""Importing this module registers the `shoal` backend of `torch.distributed`."""

from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


def _create_group(store: "Store", rank: int, size: int, timeout: timedelta) -> object:
    # Imported lazily, so that a script that only uses `train` does not pay for them.
    from shoal.torch.backend.errors import as_torch_errors
    from shoal.torch.backend.process_group import ShoalProcessGroup
    from shoal.torch.backend.rendezvous import join

    seconds = timeout.total_seconds()
    with as_torch_errors():
        return ShoalProcessGroup(store, join(store, rank, size, seconds), seconds)


if dist.is_available():
    dist.Backend.register_backend("shoal", _create_group, devices=["cpu", "cuda"])
