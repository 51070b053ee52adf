"""The argument and the return value of `train`'s `on_step` callback."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Report:
    """What `on_step` is told about the step that the model has just taken.

    Attributes:
        step: The number that `loss` was given, from 0.
        loss: The mean of the partitions' losses.
        grad_norm: The 2-norm of the mean gradient, before clipping.
        memory: The callback's own dict, such as of the best loss so far. It is replicated and
            saved with the model, so it outlives the leader.
    """

    step: int
    loss: float
    grad_norm: float
    memory: dict[Any, Any]


def wants_stop(answer: Any) -> bool:
    """Return whether `on_step`'s return value asks to stop. Only a boolean true does.

    Otherwise a callback such as `lambda r: log.write(...)` would end the training.
    """
    if isinstance(answer, torch.Tensor):
        return answer.dtype == torch.bool and bool(answer)
    if isinstance(answer, np.ndarray) and answer.dtype == bool:
        return bool(answer)
    return isinstance(answer, bool | np.bool_) and bool(answer)
