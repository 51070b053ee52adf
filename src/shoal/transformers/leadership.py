"""Makes the leader Hugging Face's "process zero", and hands the reporting to its successor."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import TrainerState

from shoal.transformers.entries import CallbackMemory, is_reporter

_FLAGS = ("is_world_process_zero", "is_local_process_zero")
# Events in which callbacks write and do not train, so that a second call is harmless.
_REPORTS = ("on_train_begin", "on_log", "on_save", "on_train_end")


def set_process_zero(trainer: Any, is_leader: bool) -> None:
    """Set all that tells a process whether to save and to log, such as `args.should_save`."""
    for state in trainer.args.distributed_state, trainer.accelerator.state:
        set_process_index(state, is_leader)
    vars(trainer.state).update(dict.fromkeys(_FLAGS, is_leader))


def set_process_index(accelerate_state: Any, is_leader: bool) -> None:
    accelerate_state.process_index = accelerate_state.local_process_index = int(not is_leader)


class Reports:
    """The calls in which a callback of this worker found that it was not process zero.

    They are made again if it becomes the leader before the old one is known to have made them.
    """

    def __init__(self, trainer: Any, memory: CallbackMemory) -> None:
        self._trainer, self._memory = trainer, memory
        self._call_event: Callable[..., Any] = trainer.callback_handler.call_event
        self._missed: list[tuple[str, Any, dict[str, Any]]] = []

    def call_event(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        if state.is_world_process_zero or event not in _REPORTS:
            return self._call_event(event, args, state, control, **details)
        for callback in list(self._trainer.callback_handler.callbacks):
            state.__class__, _WatchedState.was_asked = _WatchedState, False
            try:
                control = self._call_one(callback, event, control, details)
            finally:
                state.__class__ = TrainerState
            if _WatchedState.was_asked or is_reporter(callback):
                self._missed.append((event, callback, details))
        return control

    def settle(self, is_leader: bool) -> None:
        """Follow the leadership. The workers have just met, so a living leader is up to date."""
        set_process_zero(self._trainer, is_leader)
        missed = self._missed
        self._missed = [call for call in missed if call[0] == "on_train_begin" and not is_leader]
        if is_leader and missed:
            remembered = self._memory.capture([])()
            for event, callback, details in missed:
                if event == "on_train_begin" and is_reporter(callback):
                    callback._initialized = False  # or it would skip its `setup`
                self._call_one(callback, event, type(self._trainer.control)(), details)
            self._memory.load(remembered, set())

    def _call_one(self, callback: Any, event: str, control: Any, details: dict[str, Any]) -> Any:
        trainer = self._trainer
        handler = copy.copy(trainer.callback_handler)  # a callback may add others to the real one
        handler.callbacks = [callback]
        arguments = event, trainer.args, trainer.state, control
        return type(handler).call_event(handler, *arguments, **details)


class _WatchedState(TrainerState):
    """A state that notes when it is asked whether this is process zero."""

    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        if name in _FLAGS:
            _WatchedState.was_asked = True
        return super().__getattribute__(name)
