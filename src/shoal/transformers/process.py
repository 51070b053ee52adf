"""Makes each worker of a job a single process with one device, as Accelerate sees it."""

import os
from functools import wraps
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState

from shoal.protocol import environment
from shoal.records.jobs import Mode

# Accelerate starts a process group if it finds one of these.
_RANK_VARIABLES = ("LOCAL_RANK", "WORLD_SIZE")


def hide_ranks() -> None:
    """Hide a gang's ranks from Accelerate, and leave them for the script to read."""
    if not _is_in_gang():
        return
    initialize = PartialState.__init__

    @wraps(initialize)
    def as_single_process(*arguments: Any, **options: Any) -> None:
        hidden = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
        try:
            initialize(*arguments, **options)
        finally:
            os.environ.update(hidden)

    PartialState.__init__ = as_single_process


def make_single(args: Any) -> None:
    """Put `args` on this worker's own GPU, and end any process group that they have started."""
    if _is_in_gang() and args.distributed_state.use_distributed:  # made before `hide_ranks`
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)
        del args._setup_devices  # a cached property
    own = [int(ordinal) for ordinal in os.environ.get(environment.GPUS, "").split(",") if ordinal]
    if args.device.type == "cuda" and own:
        device = torch.device("cuda", own[0])
        torch.cuda.set_device(device)
        args._setup_devices = args.distributed_state.device = device
        args._n_gpu = len(own)


def _is_in_gang() -> bool:
    return os.environ.get(environment.MODE) == Mode.GANG
