"""The state that a run replicates: its entries, and the parameters that they hold together."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from shoal.errors import CheckpointError
from shoal.torch.state.entries import (
    Entry,
    GeneratorEntry,
    ModuleEntry,
    ObjectEntry,
    OptimizerEntry,
    ValueEntry,
)
from shoal.torch.state.listing import HOMES, RESERVED
from shoal.torch.state.settings import Settings, settings_in
from shoal.torch.state.state_dict import as_tensor, is_tensor, to_plain

E = TypeVar("E", bound=Entry)

# These are stored in checkpoints, and must not be reworded.
_OUTSIDE_PARAMETER_NAME = "the {optimizer}'s parameter {number}"
_OUTSIDE_ENTRY = "the optimizers' parameters"


class Capture:
    """The state at one moment, which can be exported for as long as its large tensors are left."""

    def __init__(self, entries: Iterable[Entry], homes: Callable[[], dict[str, Any]]) -> None:
        self._watched: list[torch.Tensor] = []
        self._exports = {entry.name: entry.capture(self._watched) for entry in entries}
        self._homes = homes
        self._versions = versions_of(self._watched)

    def is_intact(self) -> bool:
        return self._versions == versions_of(self._watched)

    def export(self) -> dict[str, Any]:
        """Return the whole state as plain values, which share the CPU tensors' memory."""
        for gpu in {tensor.device for tensor in self._watched if tensor.is_cuda}:
            torch.cuda.synchronize(gpu)  # a saving thread's stream need not be the optimizer's
        state = {name: export() for name, export in self._exports.items()}
        return state | {HOMES: homes} if (homes := self._homes()) else state


class RunState:
    """The entries of a run's state, with methods to capture and load all of them."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.optimizers = self._of_kind(OptimizerEntry)
        self.generators = [entry.generator for entry in self._of_kind(GeneratorEntry)]
        # Whatever can be given a gradient, with the name by which messages call it.
        self.names: dict[torch.Tensor, str] = {}
        for entry in self._of_kind(ModuleEntry):
            prefix = "" if entry.name == "model" else f"{entry.name}."
            for name, parameter in entry.parameters.items():
                self.names.setdefault(parameter, prefix + name)
        for values in self._of_kind(ValueEntry):
            for path, tensor in _leaves(values.value, values.name):
                self.names.setdefault(tensor, path)
        self._adopt_outside_parameters()
        self.modules = self._of_kind(ModuleEntry)
        self.parameters = list(self.names)
        # A mask may be a parameter, and holds infinities from the start.
        self._never_finite = {p for p in self.parameters if p.requires_grad and not _is_finite(p)}

    def shapes(self) -> dict[str, str]:
        return {
            f"[{entry.name!r}]{path}": phrase
            for entry in self.entries
            for path, phrase in entry.shapes().items()
        }

    def capture(self) -> Capture:
        return Capture(self.entries, self._state_devices)

    def load(self, state: dict[str, Any]) -> None:
        ours, theirs = {entry.name for entry in self.entries}, state.keys() - set(RESERVED)
        for name in sorted((ours - state.keys()) | (theirs - ours)):
            raise CheckpointError(
                f"the saved state {'lacks' if name in ours else 'has'} the entry {name!r}, which "
                f"the script {'lists' if name in ours else 'does not list'}. List the same entries "
                "as before, or give checkpoint= a new directory."
            )
        written: set[int] = set()
        # Optimizers are last because a scheduler may set the learning rate as it loads.
        order: dict[type, int] = {ModuleEntry: 0, OptimizerEntry: 2}
        for entry in sorted(self.entries, key=lambda entry: order.get(type(entry), 1)):
            entry.load(state[entry.name], written)
        homes = state.get(HOMES, {})
        for label, parameter, moments in self._optimizer_states():
            # `load_state_dict` guesses the devices, and a CPU and a GPU round differently.
            for key in homes.get(label, {}).keys() & moments.keys():
                is_cpu = homes[label][key] == "cpu"
                moments[key] = moments[key].to("cpu" if is_cpu else parameter.device)

    def settings(self, saved: dict[str, Any] | None = None) -> Settings:
        """Return the optimizers' and schedulers' settings: as they stand, or in a saved state."""
        found: Settings = {}
        for entry in self.entries:
            plain = None if saved is None else saved.get(entry.name)
            if isinstance(entry, OptimizerEntry):
                name = f"{entry.name}.param_groups"
                groups = plain["param_groups"] if plain else to_plain(entry.groups(), name)
                found |= settings_in(groups, name)
            elif _is_scheduler(entry):
                found |= settings_in(plain or entry.capture([])(), entry.name)
        return found

    def non_finite(self, state: dict[str, Any]) -> str | None:
        """Name a trained parameter or an optimizer's tensor in `state` that is not finite."""
        trained = {p for p in self.parameters if p.requires_grad}
        trained |= {p for entry in self.optimizers for p in entry.parameters()}
        trained -= self._never_finite
        found: dict[str, Any] = {}
        for module in self.modules:
            for name, parameter in module.parameters.items():
                if parameter in trained:
                    found[f"{module.what}[{name!r}]"] = state[module.name][name]
        for values in self._of_kind(ValueEntry):
            if isinstance(values.value, torch.Tensor) and values.value in trained:
                found[values.what] = state[values.name]
        for optimizer in self.optimizers:
            for number, moments in state[optimizer.name].get("state", {}).items():
                for key, plain in moments.items() if isinstance(moments, dict) else ():
                    found[f"{optimizer.what}['state'][{number}][{key!r}]"] = plain
        tensors = ((name, as_tensor(plain)) for name, plain in found.items() if is_tensor(plain))
        return next((name for name, tensor in tensors if not _is_finite(tensor)), None)

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = None

    def may_be_sparse(self) -> set[torch.Tensor]:
        """Return the parameters whose gradients may stay sparse. All others are made dense."""
        parts = (part for entry in self.modules for part in entry.module.modules())
        tables = (part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        optimizers = (o for o in self.optimizers if isinstance(o.optimizer, torch.optim.SparseAdam))
        return {table.weight for table in tables if table.sparse}.union(
            *(entry.parameters() for entry in optimizers)
        )

    def _of_kind(self, kind: type[E]) -> list[E]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def _adopt_outside_parameters(self) -> None:
        """Store with the first module the parameters that only an optimizer holds, as a loss's."""
        for entry in self.optimizers:
            for number, parameter in enumerate(entry.parameters()):
                if parameter not in self.names:
                    if not self._of_kind(ModuleEntry):
                        self.entries.append(ModuleEntry(_OUTSIDE_ENTRY, nn.Module()))
                    name = _OUTSIDE_PARAMETER_NAME.format(optimizer=entry.name, number=number)
                    self.names[parameter] = name
                    self._of_kind(ModuleEntry)[0].parameters[name] = parameter

    def _optimizer_states(self) -> Iterator[tuple[str, torch.Tensor, dict[Any, Any]]]:
        """Yield a label, a parameter and its optimizer's state, for parameters not on the CPU."""
        for entry in self.optimizers:
            prefix = "" if entry.name == "optimizer" else f"{entry.name}: "
            for parameter in entry.parameters():
                if not parameter.is_cpu and parameter in entry.optimizer.state:
                    yield (
                        prefix + self.names[parameter],
                        parameter,
                        entry.optimizer.state[parameter],
                    )

    def _state_devices(self) -> dict[str, dict[Any, str]]:
        return {
            label: {key: x.device.type for key, x in moments.items() if torch.is_tensor(x)}
            for label, _, moments in self._optimizer_states()
        }


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return a number for each tensor, which rises when it is changed in place."""
    return [tensor._version for tensor in tensors]


def _is_scheduler(entry: Entry) -> bool:
    if not isinstance(entry, ObjectEntry):
        return False
    return entry.name == "scheduler" or hasattr(entry.value, "optimizer")


def _leaves(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in a nested value that a backward pass can give a gradient."""
    if isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")


def _is_finite(tensor: torch.Tensor) -> bool:
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or not values.numel():
        return True
    # Unlike `isfinite`, this makes no tensor of the same size.
    ends = torch.aminmax(values.float() if values.itemsize == 1 else values)
    return all(bool(end.isfinite()) for end in ends)
