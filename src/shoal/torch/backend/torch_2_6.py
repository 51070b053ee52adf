"""What torch 2.6 leaves to a process group written in Python, and later releases do for it."""

import sys
from typing import Any

import torch
from torch.distributed import distributed_c10d

from shoal.torch.backend.work import Work

IS_RUNNING = torch.__version__ < "2.7"


def keep_for_cpp(work: Work) -> None:
    """Keep `work` alive until it is waited for, if the caller may be torch's C++.

    C++ holds only the base of the Python object, on which a wait would never end.
    """
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__package__") == __package__:
        caller = caller.f_back
    if caller.f_globals is not vars(distributed_c10d):
        work.keep_until_awaited()


def shut_down_when_destroyed(kind: type[Any]) -> None:
    """Make `destroy_process_group`, which shuts down only NCCL, do so for groups of `kind`."""
    others = vars(distributed_c10d)["_shutdown_backend"]
    vars(distributed_c10d)["_shutdown_backend"] = lambda group: (
        group.shutdown() if isinstance(group, kind) else others(group)
    )
