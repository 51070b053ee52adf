"""The kinds of entry in a run's state, each of which can be captured and restored in place."""

import collections
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from shoal.errors import CheckpointError
from shoal.torch.state.buffers import Buffers
from shoal.torch.state.state_dict import as_tensor, from_plain, is_stateful, to_plain

# These are stored in checkpoints and compared on resuming, so they must not be reworded.
_TENSOR_PHRASE = "{dtype} of shape {shape}"
_OPTIMIZER_PHRASE = "{kind} for {groups} parameters"
_REST = "shoal.rest"

_LARGEST_COPIED = 1024  # elements of a tensor that a capture copies, and does not just watch
_SCALARS = {bool, int, float, str, type(None)}

Export = Callable[[], Any]


class Entry(ABC):
    """One named part of the state."""

    is_compared = True  # False for logs, whose timings differ between workers

    def __init__(self, name: str) -> None:
        self.name = name
        self.what = f"state[{name!r}]"

    def shapes(self) -> dict[str, str]:
        """Return phrases, by their paths in this entry, that a checkpoint must match."""
        return {}

    @abstractmethod
    def capture(self, watched: list[torch.Tensor]) -> Export:
        """Return a function that gives the entry's present value as plain values.

        This runs at every step, so it copies only what is small. Large tensors are added to
        `watched`, and the function's result is void if one of them has changed meanwhile.
        """

    @abstractmethod
    def load(self, plain: Any, written: set[int]) -> None:
        """Restore an exported value. `written` has the addresses of tensors already restored."""


class ModuleEntry(Entry):
    """A module's parameters, buffers and extra state, and whatever else its `state_dict` has."""

    def __init__(self, name: str, module: nn.Module, *, has_rest: bool = True) -> None:
        super().__init__(name)
        self.module = module
        self.parameters: dict[str, torch.Tensor] = dict(module.named_parameters())
        self.buffers = Buffers(module)
        self._has_rest = has_rest and bool(self._rest())

    def shapes(self) -> dict[str, str]:
        return {f"[{name!r}]": _describe(p) for name, p in self.parameters.items()}

    def capture(self, watched: list[torch.Tensor]) -> Export:
        watched += self.parameters.values()
        buffers = self.buffers.capture()
        rest = {_REST: _frozen(self._rest(), watched)} if self._has_rest else {}
        return lambda: to_plain(self.parameters | rest, self.what) | buffers()

    def load(self, plain: Any, written: set[int]) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(as_tensor(plain[name]))
        self.buffers.write(plain)
        if _REST in plain:
            ours = self.module.state_dict()
            ours.update(from_plain(plain[_REST], ours))
            self.module.load_state_dict(ours)
        self.buffers.commit()
        written.update(map(_address, (*self.parameters.values(), *self.module.buffers())))

    def _rest(self) -> dict[str, Any]:
        """Return what the module's own `state_dict` method or hooks add to the usual entries."""
        usual = {*map(id, self.module.parameters()), *map(id, self.module.buffers())}
        return {
            key: value
            for key, value in self.module.state_dict(keep_vars=True).items()
            if id(value) not in usual and not key.endswith("_extra_state")
        }


class OptimizerEntry(Entry):
    """An optimizer. Only its `step` changes its tensors, so they need no watching."""

    def __init__(self, name: str, optimizer: Optimizer) -> None:
        super().__init__(name)
        self.optimizer = optimizer

    def parameters(self) -> list[torch.Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def shapes(self) -> dict[str, str]:
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        return {"": _OPTIMIZER_PHRASE.format(kind=type(self.optimizer).__name__, groups=groups)}

    def groups(self) -> list[dict[str, Any]]:
        """Return the settings of each parameter group."""
        groups = self.optimizer.param_groups
        return [{key: x for key, x in group.items() if key != "params"} for group in groups]

    def capture(self, watched: list[torch.Tensor]) -> Export:
        groups = _frozen(self.groups(), watched)

        def export() -> Any:
            state = self.optimizer.state_dict()
            for group, captured in zip(state.get("param_groups", ()), groups, strict=False):
                group.update(captured)
            return to_plain(state, f"{self.name}.state_dict()")

        return export

    def load(self, plain: Any, written: set[int]) -> None:
        optimizer = self.optimizer
        saved = from_plain(plain, optimizer.state_dict())
        if len(saved["param_groups"]) != len(optimizer.param_groups):
            raise CheckpointError(
                f"{self.what} was given another parameter group during the training, which a "
                "worker that joins or resumes lacks. Give it all its groups before the loop, and "
                "keep their parameters frozen until they are needed."
            )
        optimizer.load_state_dict(saved)
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for number, parameter in zip(saved_group["params"], group["params"], strict=True):
                if number in saved["state"] and parameter in optimizer.state:
                    loaded = optimizer.state[parameter]
                    optimizer.state[parameter] = _restore_dtypes(saved["state"][number], loaded)


class ObjectEntry(Entry):
    """Anything else with a `state_dict`, such as a scheduler, or None in the place of one."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name)
        self.value = value
        if isinstance(value, torch.GradScaler) and value.is_enabled():
            # It makes its scale at the first loss, which a worker with no batch never computes.
            value.scale(torch.zeros((), device=value._device))

    def shapes(self) -> dict[str, str]:
        return {"": "None" if self.value is None else type(self.value).__name__}

    def capture(self, watched: list[torch.Tensor]) -> Export:
        state = None if self.value is None else _frozen(self.value.state_dict(), watched)
        return lambda: to_plain(state, f"{self.name}.state_dict()")

    def load(self, plain: Any, written: set[int]) -> None:
        if self.value is not None:
            self.value.load_state_dict(from_plain(plain, self.value.state_dict()))


class GeneratorEntry(Entry):
    """A `torch.Generator`."""

    def __init__(self, name: str, generator: torch.Generator) -> None:
        super().__init__(name)
        self.generator = generator

    def capture(self, watched: list[torch.Tensor]) -> Export:
        return self.generator.get_state().numpy

    def load(self, plain: Any, written: set[int]) -> None:
        self.generator.set_state(as_tensor(plain).clone())


class ValueEntry(Entry):
    """A tensor or an array, or a dict, list, set or deque of plain values."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name)
        self.value = value

    def shapes(self) -> dict[str, str]:
        return {"": _describe(self.value)} if hasattr(self.value, "shape") else {}

    def capture(self, watched: list[torch.Tensor]) -> Export:
        value = _frozen(self.value, watched)
        return lambda: to_plain(value, self.what)

    def load(self, plain: Any, written: set[int]) -> None:
        if _restored(self.value, from_plain(plain, self.value), written) is not self.value:
            raise CheckpointError(
                f"{self.what} was saved as another kind of value than the script has. Make it as "
                "before, or give checkpoint= a new directory."
            )


class _FrozenObject:
    """The `state_dict` that an object inside a container had when it was captured."""

    def __init__(self, state: Any) -> None:
        self.state_dict, self.load_state_dict = lambda: state, None


def _frozen(value: Any, watched: list[torch.Tensor]) -> Any:
    """Return a copy of a value that shares only its large tensors, and add those to `watched`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.numel() <= _LARGEST_COPIED:
            return value.detach().clone()
        if not value.is_inference():
            watched.append(value)
        return value
    if isinstance(value, dict):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = _frozen(item, watched)
        return clone
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        is_flat = _SCALARS.issuperset(map(type, value))
        items = value if is_flat else [_frozen(item, watched) for item in value]
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | set | collections.deque):
        return value.copy()
    if is_stateful(value) and not isinstance(value, Optimizer | type):
        return _FrozenObject(_frozen(value.state_dict(), watched))
    return value


def _restored(ours: Any, saved: Any, written: set[int]) -> Any:
    """Return `ours` with the contents of `saved`, or `saved` itself where they do not fit.

    The script may hold other references to a tensor or a container, so each is kept if it can be.
    """
    if isinstance(ours, torch.Tensor) and isinstance(saved, torch.Tensor):
        is_alike = (ours.shape, ours.dtype, ours.layout) == (saved.shape, saved.dtype, saved.layout)
        if not is_alike or ours.is_inference():
            return saved
        if _address(ours) in written:  # it is a view of another entry, such as of a parameter
            return ours if torch.equal(ours, saved) and ours.requires_grad else saved
        written.add(_address(ours))
        ours.detach().copy_(saved)
    elif isinstance(ours, np.ndarray) and isinstance(saved, np.ndarray):
        if (ours.shape, ours.dtype) != (saved.shape, saved.dtype):
            return saved
        ours[...] = saved
    elif isinstance(ours, dict) and isinstance(saved, dict):
        items = {key: _restored(ours.get(key), item, written) for key, item in saved.items()}
        ours.clear()
        for key, item in items.items():
            ours[key] = item
    elif isinstance(ours, list) and isinstance(saved, list):
        known = dict(enumerate(ours))
        ours[:] = [_restored(known.get(at), item, written) for at, item in enumerate(saved)]
    elif isinstance(ours, set | collections.deque) and type(saved) is type(ours):
        ours.clear()
        (ours.update if isinstance(ours, set) else ours.extend)(saved)
    else:
        return saved
    return ours


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided and tensor.numel() else id(tensor)


def _describe(tensor: Any) -> str:
    return _TENSOR_PHRASE.format(dtype=tensor.dtype, shape=tuple(tensor.shape))


def _restore_dtypes(saved: Any, loaded: Any) -> Any:
    """Return the `loaded` optimizer state with the dtypes that it has in `saved`.

    `load_state_dict` casts state to each parameter's dtype, which would make this worker differ
    from one that never reloaded.
    """
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return loaded | {
            key: _restore_dtypes(value, loaded.get(key)) for key, value in saved.items()
        }
    if type(saved) in (list, tuple) and type(loaded) is type(saved):
        return type(saved)(map(_restore_dtypes, saved, loaded))
    return saved
