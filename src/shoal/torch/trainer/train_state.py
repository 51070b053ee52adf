"""The state that `train` replicates: a model with its optimizer and learning rate scheduler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.errors import InvalidArgument
from shoal.torch.trainer.buffers import Buffers
from shoal.torch.trainer.settings import Settings, settings_in
from shoal.torch.trainer.state_dict import as_tensor, from_plain, pack, to_plain
from shoal.torch.trainer.state_lock import StateLock

# These phrases are stored in checkpoints and compared on resuming, so they must not be reworded.
_PARAMETER_PATH = "['model'][{name!r}]"
_PARAMETER_PHRASE = "{dtype} of shape {shape}"
_OUTSIDE_PARAMETER_NAME = "the optimizer's parameter {number}"
_OPTIMIZER_PATH = "['optimizer']"
_OPTIMIZER_PHRASE = "{kind} for {groups} parameters"
_SCHEDULER_PATH = "['scheduler']"
_NO_SCHEDULER_PHRASE = "None"


class TrainState:
    """A model, optimizer and scheduler, with methods to step them and to export and load state."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, scheduler: Any) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        names = {parameter: name for name, parameter in model.named_parameters()}
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        if not any(p in names and p.requires_grad for p in optimized):
            raise InvalidArgument(
                "the optimizer has none of the model's trainable parameters. Make it from "
                "model.parameters(), after the model is complete and on its device."
            )
        # An optimizer may also hold parameters from outside the model, such as those of a loss.
        for number, parameter in enumerate(optimized):
            names.setdefault(parameter, _OUTSIDE_PARAMETER_NAME.format(number=number))
        self._parameters: dict[str, torch.Tensor] = {name: p for p, name in names.items()}
        self.trained = list(dict.fromkeys(p for p in optimized if p.requires_grad))
        self._frozen = {names[p]: p for p in optimized if not p.requires_grad}
        self.buffers = Buffers(model)
        self.lock = StateLock()
        # State that cannot be saved is refused here, and not at the first checkpoint.
        pack(self._hyperparameters(), "the optimizer or the scheduler")

    def shapes(self) -> dict[str, str]:
        """Describe the parameters, optimizer and scheduler, for comparing with a checkpoint."""
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        return {
            _PARAMETER_PATH.format(name=name): _PARAMETER_PHRASE.format(
                dtype=p.dtype, shape=tuple(p.shape)
            )
            for name, p in self._parameters.items()
        } | {
            _OPTIMIZER_PATH: _OPTIMIZER_PHRASE.format(
                kind=type(self.optimizer).__name__, groups=groups
            ),
            _SCHEDULER_PATH: type(self.scheduler).__name__.replace(
                "NoneType", _NO_SCHEDULER_PHRASE
            ),
        }

    def state(self) -> dict[str, Any]:
        """Return the whole state as plain values, which share the CPU tensors' memory."""
        for gpu in {p.device for p in self._parameters.values() if p.is_cuda}:
            torch.cuda.synchronize(gpu)  # a saving thread's stream need not be the optimizer's
        model = to_plain(self._parameters, "the model's parameters") | self.buffers.committed()
        optimizer = to_plain(self.optimizer.state_dict(), "optimizer.state_dict()")
        state = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": self._hyperparameters()["scheduler"],
        }
        devices = self._state_devices()
        return state | {"homes": devices} if devices else state

    def load(self, state: dict[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.detach().copy_(as_tensor(state["model"][name]))
        self.buffers.write(state["model"])
        self.buffers.commit()
        # The optimizer is last because a scheduler may set the learning rate as it loads.
        if self.scheduler is not None:
            ours = self.scheduler.state_dict()
            self.scheduler.load_state_dict(from_plain(state["scheduler"], ours))
        self._load_optimizer(from_plain(state["optimizer"], self.optimizer.state_dict()))
        self._restore_devices(state.get("homes", {}))

    def settings(self) -> Settings:
        """Return the optimizer's and the scheduler's settings as they stand."""
        return settings_in(**self._hyperparameters())

    def parameter_versions(self) -> list[int]:
        """Return a number for each parameter, which rises when it is changed in place."""
        return [parameter._version for parameter in self._parameters.values()]

    def step(self, loss: float) -> None:
        self.optimizer.step()
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None:
            self.scheduler.step()

    def drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                parameter.grad = None

    @contextmanager
    def isolated(self, function: str, *, is_strict: bool = False) -> Iterator[None]:
        """Undo what the block does to the model's buffers, and refuse other changes to the state.

        The user's `function` runs on one worker, so any change would make that worker's copy differ
        from the rest. `is_strict` also checks the optimizer's and the scheduler's settings.
        """
        versions = self.parameter_versions()
        settings = self._fingerprint() if is_strict else None
        try:
            yield
        finally:
            self.buffers.restore()
        if change := self._forbidden_change(versions, settings):
            with self.lock.changing():  # the state is corrupt, and must not be saved
                raise InvalidArgument(f"{function} {change}")

    def _forbidden_change(self, versions: list[int], settings: object) -> str | None:
        for (name, parameter), version in zip(self._parameters.items(), versions, strict=True):
            if parameter._version != version:
                return (
                    f"changed {name} in place, which would happen on one worker only. "
                    "Change parameters in optimizer.register_step_post_hook instead."
                )
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                return f"unfroze {name}. Call train again for each stage of the training."
        if settings is not None and settings != self._fingerprint():
            return (
                "changed the optimizer, the scheduler or what is frozen, which would happen on "
                "the leader only. Leave the learning rate to scheduler=."
            )
        return None

    def _hyperparameters(self) -> dict[str, Any]:
        """Return the optimizer's parameter groups and the scheduler's state as plain values."""
        groups = [group | {"params": len(group["params"])} for group in self.optimizer.param_groups]
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {
            "groups": to_plain(groups, "optimizer.param_groups"),
            "scheduler": to_plain(scheduler, "scheduler.state_dict()"),
        }

    def _fingerprint(self) -> object:
        """Return a comparable copy of the hyperparameters, and of which parameters are trained."""
        packed = pack(self._hyperparameters(), "the optimizer or the scheduler")
        values = [view.tobytes() for view in packed.leaves]
        return (
            packed.layout.encoded,
            values,
            [parameter.requires_grad for parameter in self.trained],
        )

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved)
        groups = zip(saved["param_groups"], self.optimizer.param_groups, strict=True)
        for saved_group, group in groups:
            for number, parameter in zip(saved_group["params"], group["params"], strict=True):
                if number in saved["state"] and parameter in self.optimizer.state:
                    loaded = self.optimizer.state[parameter]
                    self.optimizer.state[parameter] = _restore_dtypes(
                        saved["state"][number], loaded
                    )

    def _state_devices(self) -> dict[str, dict[Any, str]]:
        """Return the device type of each optimizer state tensor, for parameters not on the CPU."""
        state = self.optimizer.state
        return {
            name: {key: x.device.type for key, x in state[p].items() if torch.is_tensor(x)}
            for name, p in self._parameters.items()
            if not p.is_cpu and p in state
        }

    def _restore_devices(self, devices: dict[str, dict[Any, str]]) -> None:
        """Move the optimizer's state tensors to the device types that were recorded for them.

        `load_state_dict` guesses the devices, and a CPU and a GPU round differently.
        """
        for name, kinds in devices.items():
            parameter = self._parameters[name]
            state = self.optimizer.state[parameter]
            for key in kinds.keys() & state.keys():
                state[key] = state[key].to("cpu" if kinds[key] == "cpu" else parameter.device)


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
