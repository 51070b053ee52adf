"""Checks that refuse, before the first step, arguments that `train` cannot work with."""

import inspect
import numbers
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.errors import InvalidArgument
from shoal.torch.state.listing import require_plain_module


def clip_limit(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InvalidArgument(f"clip_norm must be a number above 0, or None, not {value!r}.")
    return float(value)


def require_loss(loss: Any) -> None:
    if isinstance(loss, nn.modules.loss._Loss):
        raise InvalidArgument(
            f"loss is called as loss(model, data, step), so it cannot be a {type(loss).__name__}. "
            "Pass a function that runs the model on the data and returns the criterion's value."
        )


def require_trainable(model: Any, optimizer: Any, scheduler: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    require_plain_module(model)
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgument(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    if _needs_arguments(type(optimizer).step):
        raise InvalidArgument(
            f"{type(optimizer).__name__} evaluates the loss itself, through a closure, while train "
            "gives an optimizer one gradient for each step. Choose another, such as Adam or SGD."
        )
    if scheduler is None:
        return
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise InvalidArgument(
            "scheduler must have step, state_dict and load_state_dict, as those of "
            f"torch.optim.lr_scheduler do. A {type(scheduler).__name__} does not."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InvalidArgument("the scheduler was made for another optimizer. Make it for this one.")
    if _needs_arguments(type(scheduler).step) and not isinstance(scheduler, ReduceLROnPlateau):
        raise InvalidArgument(
            f"{type(scheduler).__name__}.step needs arguments, and train calls it with none. "
            "Subclass it to supply them."
        )


def _needs_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind("self")
    except TypeError:
        return True
    return False
