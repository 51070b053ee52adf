"""Which of a worker's processes take part in the agreement, as launchers and torch tell it."""

import os
import sys

from shoal.protocol import environment
from shoal.records.jobs import Mode


def ranks_in_worker() -> int:
    """Return how many ranks this worker holds: one, unless a launcher started several in it."""
    variables = os.environ
    job = variables[environment.JOB_ID]
    if variables.get("TORCHELASTIC_RUN_ID", job) != job:  # torchrun has replaced shoal's variables
        return _count("LOCAL_WORLD_SIZE")
    is_gang = variables[environment.MODE] == Mode.GANG
    return max(1, _ranks_of_torch() // (_count(environment.MAX_WORKERS) if is_gang else 1))


def ranks_in_step() -> int:
    """Return how many ranks this process works with in a batch job, itself included."""
    return max(_count(environment.STEP_TASKS), _ranks_of_torch())


def is_loader_process() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _ranks_of_torch() -> int:
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if distributed and has_group else _count("WORLD_SIZE")


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return max(1, int(text)) if text.isdecimal() else 1
