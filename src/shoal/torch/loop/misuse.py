"""Finds what a user's loop trains or steps that its state does not list."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shoal.errors import InvalidArgument
from shoal.torch.loop.loop import LEFT_EARLY, Loop
from shoal.torch.state.entries import ObjectEntry
from shoal.torch.state.listing import require_plain_module
from shoal.torch.state.run_state import RunState
from shoal.util.notices import warn

_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
# Plain tensors outside the state that got a gradient. An input may, as for a gradient penalty.
_unlisted_leaves: Any = WeakIdKeyDictionary()


def check_before_loop(state: RunState) -> None:
    """Refuse a DDP wrapper around a listed model, and warn of a scheduler that is not listed."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for found in gc.get_objects():
            is_wrapper = issubclass(type(found), nn.parallel.DistributedDataParallel)
            if is_wrapper and any(p in state.names for p in found.parameters()):
                require_plain_module(found)
    has_objects = any(type(e) is ObjectEntry and hasattr(e.value, "step") for e in state.entries)
    for entry in state.optimizers:
        if not has_objects and hasattr(entry.optimizer.step, "_wrapped_by_lr_sched"):
            warn(
                f"{entry.what} has a learning rate scheduler that the state does not list, so a "
                "resumed run would begin its schedule again. Add it to the state."
            )


def warn_of_unlisted_generators(state: RunState) -> None:
    """Name a random generator that a module or an optimizer holds, and that nothing saves."""
    holders: list[tuple[str, Any]] = [
        (entry.what, entry.optimizer)
        for entry in state.optimizers
        if type(entry.optimizer).state_dict is Optimizer.state_dict
    ]
    holders += [(entry.what, part) for entry in state.modules for part in entry.module.modules()]
    seen = {*map(id, state.generators), id(torch.default_generator)}
    for what, holder in holders:
        for name, value in vars(holder).items():
            if type(value) in _GENERATORS and id(value) not in seen:
                seen.add(id(value))
                warn(
                    f"a {type(holder).__name__} in {what} has a random generator of its own, "
                    f"{name}, so the result can change with the workers or on a resume. Draw from "
                    "the global generators, or from a torch.Generator that the state lists."
                )


@contextmanager
def watching_optimizers(loop: Loop) -> Iterator[None]:
    """Refuse an optimizer that steps inside the inner loop, or that the state does not list."""
    state, checked = loop.replica.state, set[int]()
    holders = [entry.optimizer for entry in state.optimizers]
    holders += [entry.value for entry in state.entries if isinstance(entry, ObjectEntry)]

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if loop.is_left or not loop.is_in_step:
            return
        held = [p for group in optimizer.param_groups for p in group["params"]]
        ours = [p for p in held if p in state.names]
        if not (ours or loop.is_in_exchange) and any(p in _unlisted_leaves for p in held):
            raise InvalidArgument(
                f"a {type(optimizer).__name__} that the state does not list updates a tensor by "
                "this worker's gradient alone. Add it to the state."
            )
        if ours and loop.is_in_exchange:
            raise InvalidArgument(
                f"the optimizer was stepped inside the inner loop, on one batch's gradient, or "
                f"{LEFT_EARLY.format(step=loop.number)} Call optimizer.step() after it."
            )
        if ours:
            loop.replica.lock.begin_change()
        if ours and id(optimizer) not in checked:
            # A listed optimizer may wrap this one, and then has the same parameters.
            groups = (group for one in holders for group in getattr(one, "param_groups", ()))
            if not {p for group in groups for p in group["params"]}.issuperset(ours):
                raise InvalidArgument(
                    f"a {type(optimizer).__name__} that the state does not list updates "
                    f"{state.names[ours[0]]}. Add it to the state, or a worker that joins or "
                    "resumes would lack what it remembers."
                )
            checked.add(id(optimizer))

    with register_optimizer_step_pre_hook(before_step):
        yield


@contextmanager
def watching_backward(state: RunState) -> Iterator[None]:
    """Refuse a backward pass in the block that reaches a parameter outside the state."""
    backward = torch.autograd.backward

    def checked(tensors: Any, *arguments: Any, **options: Any) -> None:
        if options.get("inputs") is None:
            _require_listed(state, [tensors] if torch.is_tensor(tensors) else tensors)
        backward(tensors, *arguments, **options)

    # No hook sees the root of a backward pass.
    torch.autograd.backward = checked
    try:
        yield
    finally:
        torch.autograd.backward = backward


def _require_listed(state: RunState, roots: Any) -> None:
    nodes = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and leaf not in state.names:
            raise InvalidArgument(
                f"{_describe(leaf)} gets a gradient but is not in the state, so each worker would "
                "have its own. Add its module to the state, or freeze it: requires_grad_(False)."
            )
        if leaf is not None and leaf not in state.names:
            _unlisted_leaves[leaf] = None
        fresh = {child for child, _ in node.next_functions if child and child not in seen}
        seen |= fresh
        nodes += fresh


def _describe(parameter: nn.Parameter) -> str:
    """Name a parameter by its place in the largest module that holds it."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
    names = [
        f"{name!r} of a {type(module).__name__}"
        for module in modules
        if "_parameters" in vars(module)
        for name, held in module.named_parameters()
        if held is parameter
    ]
    longest = max(names, key=lambda name: name.count("."), default=None)
    return f"the parameter {longest or f'of shape {tuple(parameter.shape)}'}"
