"""The warning that a worker trains on another worker's GPU."""

import os
from collections.abc import Iterable

import torch

from shoal.protocol import environment
from shoal.util.notices import warn


def warn_of_wrong_gpu(devices: Iterable[torch.device]) -> None:
    """Warn if a model on these devices uses other GPUs of the job, and none of this worker's own.

    Workers that share a GPU on purpose have none of their own, or have hidden it.
    """
    own = [int(ordinal) for ordinal in os.environ.get(environment.GPUS, "").split(",") if ordinal]
    visible = os.environ.get(environment.VISIBLE_GPUS, "").split(",")
    used = {device.index for device in devices if device.type == "cuda"}
    if own and used and used.isdisjoint(own) and max(own) < len(visible):
        warn(
            f"this worker's model is on cuda:{min(used)}, which is another worker's GPU, and not "
            f"on its own, cuda:{own[0]}. Before you make the model, call "
            f'torch.cuda.set_device(int(os.environ["{environment.GPUS}"].split(",")[0])).'
        )
