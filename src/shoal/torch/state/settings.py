"""Finds the optimizer's and scheduler's settings in which a checkpoint overrides the script."""

import inspect
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.optim import Optimizer

from shoal.util.notices import warn

# The text of each value by its name, such as "scheduler.T_max". Both are stored in checkpoints.
Settings = dict[str, str]

_GROUPS, _SCHEDULER = "optimizer.param_groups", "scheduler"
# What torch's optimizers and schedulers keep beside their settings.
_NOT_SETTINGS = {
    *("params", "param_names", "verbose", "last_epoch", "_step_count", "_last_lr", "_is_initial"),
    *("_get_lr_called_within_step", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
}
_MOST_SHOWN = 6
_LONGEST_VALUE = 60


def settings_in(plain: Any, name: str) -> Settings:
    """Return the settings in an optimizer's parameter groups or a scheduler's state."""
    return dict(_walk(plain, name))


def fixed_settings(settings: Settings, optimizer: Optimizer, scheduler: Any) -> Settings:
    """Return those of the settings that training is known to leave as they are.

    Only these can be compared with a checkpoint that does not record how its training began.
    """
    is_torchs = type(scheduler).__module__.startswith("torch.")
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    # Code other than torch's may change anything in a group.
    is_known = not has_hooks and (scheduler is None or is_torchs)
    keys = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
    if is_known and type(optimizer).__module__.startswith("torch."):
        keys |= optimizer.defaults.keys()
    elif is_known:
        keys |= {"weight_decay", "momentum", "betas", "eps"}
    if scheduler is not None:
        keys.discard("lr")
    if "max_momentum" in optimizer.param_groups[0]:  # the scheduler cycles it
        keys -= {"momentum", "betas"}
    arguments = {
        f"{_SCHEDULER}.{name}" for name in inspect.signature(type(scheduler).__init__).parameters
    }
    return {
        name: value
        for name, value in settings.items()
        if (
            name.rpartition(".")[2] in keys
            if name.startswith(_GROUPS)
            else is_torchs or name in arguments
        )
    }


def warn_of_overrides(script: Settings, first: Settings, latest: Settings) -> None:
    """Name the script's settings that a checkpoint replaces with others.

    `first` has those with which the checkpoint's training began, and `latest` its current ones.
    """
    found = [
        f"{name} is {first[name]}, not {value}"
        for name, value in script.items()
        if name in first and value not in (first[name], latest.get(name))
    ]
    # The scheduler's first, since one of its arguments can change several values of each group.
    found.sort(key=lambda phrase: phrase.startswith(_GROUPS))
    if found:
        more = f"; and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
        warn(
            "the checkpoint's settings differ from the script's, and override them: "
            f"{'; '.join(found[:_MOST_SHOWN])}{more}. To train with the script's, give "
            "checkpoint= a new directory."
        )


def _walk(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            if key not in _NOT_SETTINGS:
                yield from _walk(item, f"{name}.{key}")
    elif isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _walk(item, f"{name}[{index}]")
    else:
        yield name, _short(_text(value))


def _text(value: Any) -> str:
    """Return a text that is the same for equal values, such as 0 and 0.0, or a list and a tuple."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{_text(k)}: {_text(v)}' for k, v in value.items()))}}}"
    return repr(value).removesuffix(".0")


def _short(text: str) -> str:
    """Return the text, or its start and a checksum if it is long, as a table of rates is."""
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}... (crc32 {zlib.crc32(text.encode()):08x})"
