"""Turns the dict that a user gives as a run's state into entries, or says what is wrong with it."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from shoal.errors import InvalidArgument
from shoal.torch.state.entries import (
    Entry,
    GeneratorEntry,
    ModuleEntry,
    ObjectEntry,
    OptimizerEntry,
    ValueEntry,
)
from shoal.torch.state.state_dict import is_stateful

# The names of shoal's own data in a checkpoint. An entry that has one is stored under another.
RESERVED = HOMES, SETTINGS, PROGRESS = "homes", "settings", "progress"
_MUTABLE = (torch.Tensor, np.ndarray, dict, list, set, collections.deque)


def entries_of(state: Any) -> list[Entry]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InvalidArgument(
            "the state must be a dict of all that the loop remembers, by name, such as "
            f'{{"model": model, "optimizer": optimizer}}, and not a {type(state).__name__}.'
        )
    return [
        entry
        for name, value in state.items()
        for entry in _entries(f"{name} " if name in RESERVED else name, value)
    ]


def require_plain_module(module: nn.Module) -> None:
    """Refuse a module that is wrapped for another kind of parallelism, or has no weights yet."""
    for part in module.modules():
        kinds = {kind.__name__ for kind in type(part).__mro__}
        if "DistributedDataParallel" in kinds:
            raise InvalidArgument(
                "the model is wrapped in DistributedDataParallel, but shoal averages the gradients "
                "itself. Pass the model without DDP, and leave out init_process_group."
            )
        if kinds & {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}:
            raise InvalidArgument(
                f"the model is sharded by {type(part).__name__}, but every elastic worker holds "
                "the whole state. Run it as a gang, and save when shoal.should_stop() says so."
            )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgument(
                f"{name} belongs to a lazy module and has no shape yet. Run one batch through "
                "the model before you make the optimizer."
            )
        if tensor.is_meta:
            raise InvalidArgument(f"{name} is on the meta device. Load the model's weights first.")


def _entries(name: str, value: Any) -> Iterator[Entry]:
    if isinstance(value, Entry):  # made by an adapter
        yield value
    elif isinstance(value, nn.Module):
        require_plain_module(value)
        yield ModuleEntry(name, value)
    elif isinstance(value, Optimizer):
        yield OptimizerEntry(name, value)
    elif isinstance(value, torch.Generator):
        yield GeneratorEntry(name, value)
    elif value is None or is_stateful(value):
        yield ObjectEntry(name, value)
    elif members := _members(value):
        for key, member in members:
            yield from _entries(f"{name}.{key}", member)
    elif isinstance(value, _MUTABLE):
        yield ValueEntry(name, value)
    elif isinstance(value, int | float | str | tuple | np.generic):
        raise InvalidArgument(
            f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Keep "
            f'it in a dict, as in {name} = {{"value": {value!r:.40}}}, and list that.'
        )
    else:
        raise InvalidArgument(
            f"state[{name!r}] is a {type(value).__name__}, which shoal cannot send or save. Give "
            "it state_dict and load_state_dict methods, or keep what it remembers in a dict."
        )


def _members(value: Any) -> list[tuple[Any, Any]]:
    """Return the items of a container of models, optimizers and the like, or else none."""
    if not isinstance(value, dict | list | tuple):
        return []
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    is_objects = all(is_stateful(x) or isinstance(x, torch.Generator) for _, x in items)
    return items if is_objects else []
