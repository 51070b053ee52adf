"""What a `Trainer` and its callbacks remember, as entries of a run's state."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import ProgressCallback

from shoal.errors import CheckpointError, InvalidArgument
from shoal.torch.loop.loop import plain_copy
from shoal.torch.state.entries import Entry, Export, _frozen, _restored
from shoal.torch.state.state_dict import from_plain

_OF_TRAINER = (
    *("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    *("_initial_num_input_tokens_seen", "current_flos"),
)
_OF_STATE = (
    *("global_step", "epoch", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step"),
)


class Counters(Entry):
    """The numbers of the stock loop, which are equal in all workers."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("trainer")
        self._trainer = trainer

    def values(self) -> dict[str, Any]:
        trainer = self._trainer
        values = {name: getattr(trainer, name) for name in _OF_TRAINER}
        values |= {name: getattr(trainer.state, name) for name in _OF_STATE}
        return values | {"_tr_loss": trainer._tr_loss.item()}

    def capture(self, watched: list[torch.Tensor]) -> Export:
        return self.values().copy

    def load(self, plain: Any, written: set[int]) -> None:
        vars(self._trainer).update({name: plain[name] for name in _OF_TRAINER})
        vars(self._trainer.state).update({name: plain[name] for name in _OF_STATE})
        self._trainer._tr_loss.fill_(plain["_tr_loss"])


class History(Entry):
    """The logs, the best checkpoint's path, and what `train` returns. They hold timings."""

    is_compared = False

    def __init__(self, trainer: Any) -> None:
        super().__init__("history")
        self.output: list[Any] | None = None
        self._trainer = trainer

    def capture(self, watched: list[torch.Tensor]) -> Export:
        state = self._trainer.state
        values = [list(state.log_history), state.best_model_checkpoint, self.output]
        # As one array, since a state's layout is limited and a history has many small parts.
        return lambda: np.frombuffer(json.dumps(values, default=jsonable).encode(), np.uint8)

    def load(self, plain: Any, written: set[int]) -> None:
        state = self._trainer.state
        state.log_history, state.best_model_checkpoint, self.output = json.loads(plain.tobytes())


class CallbackMemory(Entry):
    """The attributes that callbacks have changed during the training, where they can be sent.

    They may hold timings. A reporter's attributes belong to its own process, and are left out.
    """

    is_compared = False

    def __init__(self, trainer: Any) -> None:
        super().__init__("callbacks")
        self.received: Any = None  # what was loaded last
        self._trainer = trainer
        self._unchanged = {
            (key, name): value
            for key, callback in keyed_callbacks(trainer)
            for name, value in vars(callback).items()
            if value is None or isinstance(value, int | float | str | tuple)
        }

    def capture(self, watched: list[torch.Tensor]) -> Export:
        trainer, frozen = self._trainer, {}
        held = {id(x) for x in (trainer.model, trainer.optimizer, trainer.lr_scheduler) if x}
        for key, callback in keyed_callbacks(trainer):
            for name, value in vars(callback).items():
                if id(value) not in held and self._unchanged.get((key, name), self) is not value:
                    self._unchanged.pop((key, name), None)
                    frozen[key, name] = _frozen(value, watched)

        def export() -> Any:
            plain: dict[str, dict[str, Any]] = {}
            for (key, name), value in frozen.items():
                with suppress(InvalidArgument):  # an open file, for one
                    plain.setdefault(key, {})[name] = plain_copy(value, name)
            return plain

        return export

    def load(self, plain: Any, written: set[int]) -> None:
        self.received = plain
        for key, callback in keyed_callbacks(self._trainer):
            for name, saved in plain.get(key, {}).items():
                ours = vars(callback).get(name)
                with suppress(CheckpointError):  # an object that `on_train_begin` has yet to make
                    vars(callback)[name] = _restored(ours, from_plain(saved, ours), written)


def keyed_callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the callbacks that are not reporters, each with a name that all workers give it."""
    seen = Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        if not is_reporter(callback):
            name = type(callback).__name__
            seen[name] += 1
            yield f"{name} {seen[name]}", callback


def is_reporter(callback: Any) -> bool:
    modules = (kind.__module__ for kind in type(callback).__mro__)
    is_integration = any(module.startswith("transformers.integrations") for module in modules)
    return is_integration or isinstance(callback, ProgressCallback)


def jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
