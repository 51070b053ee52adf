"""A trainer's state between two steps, as the entries of a run.

Lightning's own checkpoint lacks what an epoch has logged so far, by which schedulers and callbacks
steer the training.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loops.loop import _Loop
from torch import nn
from torchmetrics import Metric

from shoal.lightning import loggers
from shoal.lightning.recording import attributes_of
from shoal.torch.state.entries import Entry, Export
from shoal.torch.state.state_dict import from_plain, to_plain

_SAVER_FIELDS = (
    *("best_model_score", "best_model_path", "current_score", "best_k_models", "kth_value"),
    *("kth_best_model_path", "last_model_path", "_last_global_step_saved"),
    *("_last_checkpoint_saved", "_defer_save_until_validation"),
)
_CONNECTOR_FIELDS = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_current_fx", "_first_loop_iter"),
)
_SUM_FIELDS = ("value", "cumulated_batch_size")
_RESULT_FIELDS = ("has_reset", "_forward_cache", "_computed", "_update_count")
_META_FIELDS = (
    *("prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)
_SCALARS = (bool, int, float, str, type(None))


def state_of(trainer: Trainer) -> dict[str, Any]:
    """Return the models, optimizers and other objects that the trainer trains with."""
    state: dict[str, Any] = {"model": trainer.lightning_module, "optimizer": trainer.optimizers[0]}
    for number, config in enumerate(trainer.lr_scheduler_configs):
        state[f"scheduler {number}"] = config.scheduler
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        state["scaler"] = scaler
    if trainer.datamodule is not None and trainer.datamodule.state_dict():  # type: ignore[attr-defined]
        state["datamodule"] = trainer.datamodule  # type: ignore[attr-defined]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint | Timer):
            continue
        if type(callback).state_dict.__qualname__ != "Callback.state_dict":
            state[callback.state_key] = callback
        for name, value in vars(callback).items():  # such as an average of the weights
            if isinstance(value, nn.Module) and value is not trainer.lightning_module:
                state[f"{callback.state_key}.{name}"] = value
    return state


class Position(Entry):
    """The counters of the trainer's loops, and whether it is to stop."""

    def __init__(self, trainer: Trainer, on_load: Callable[[], None]) -> None:
        super().__init__("trainer")
        self._trainer, self._on_load = trainer, on_load

    def capture(self, watched: list[torch.Tensor]) -> Export:
        fit = self._trainer.fit_loop
        validation = fit.epoch_loop.val_loop
        plain: dict[str, Any] = {
            "loops": _Loop.state_dict(fit),
            "should_stop": bool(self._trainer.should_stop),
            "has_validated": validation._has_run,
            "validated": {at: n for at, n in validation._seen_batches_per_dataloader.items() if n},
        }
        plain["loops"]["state_dict"] = {}  # a loader's own place, which nothing reads here
        return lambda: plain

    def load(self, plain: Any, written: set[int]) -> None:
        fit = self._trainer.fit_loop
        validation = fit.epoch_loop.val_loop
        fit.load_state_dict(plain["loops"])
        end_restart(fit)
        self._trainer.should_stop = plain["should_stop"]
        validation._has_run = plain["has_validated"]
        validation._seen_batches_per_dataloader.clear()
        validation._seen_batches_per_dataloader.update(plain["validated"])
        self._on_load()


def end_restart(loop: _Loop) -> None:
    """Make a loop go on as if it had never stopped. A restarting one skips schedulers' steps."""
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if isinstance(inner, _Loop):
            end_restart(inner)


class Records(Entry):
    """What the trainer has logged, collected and saved. It may hold timings, so it is not compared.

    Attributes:
        destinations: Where the leader logs and saves, once the workers have agreed on it.
    """

    is_compared = False

    def __init__(self, trainer: Trainer) -> None:
        super().__init__("records")
        self.destinations: dict[str, Any] | None = None
        self._trainer, self._module = trainer, trainer.lightning_module
        self._metrics = {p: x for p, x in self._module.named_modules() if isinstance(x, Metric)}
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._timers = [callback for callback in callbacks if isinstance(callback, Timer)]
        self._first = {name: _copied(x) for name, x in attributes_of(self._module).items()}

    def capture(self, watched: list[torch.Tensor]) -> Export:
        trainer = self._trainer
        savers = loggers.model_checkpoints(trainer)
        values = {
            "destinations": self.destinations,
            "savers": {saver.state_key: _fields(saver, _SAVER_FIELDS) for saver in savers},
            "elapsed": [timer.time_elapsed() for timer in self._timers],
            "connector": _fields(trainer._logger_connector, _CONNECTOR_FIELDS),
            "results": [_describe(x) for x in trainer.fit_loop.epoch_loop._results.values()],
            "metrics": {
                path: _fields(metric, (*metric._defaults, "_update_count"))
                for path, metric in self._metrics.items()
            },
        }
        attributes = {name: _copied(x) for name, x in attributes_of(self._module).items()}
        histories = [(history.rows, len(history.rows)) for history in loggers.histories_of(trainer)]

        def export() -> Any:
            # What has not changed is left to the script, which may have been edited since.
            changed = {
                name: value
                for name, value in attributes.items()
                if _is_plain(value) and not _is_same(value, self._first.get(name, ...))
            }
            rows = [_bytes("\n".join(rows[:count])) for rows, count in histories]
            return to_plain(values | {"attributes": changed, "rows": rows}, self.what)

        return export

    def load(self, plain: Any, written: set[int]) -> None:
        trainer, saved = self._trainer, from_plain(plain)
        for history, rows in zip(loggers.histories_of(trainer), saved.pop("rows"), strict=False):
            history.rows = rows.numpy().tobytes().decode().splitlines()
        saved = move_data_to_device(saved, self._module.device)
        self.destinations = saved["destinations"]
        if self.destinations is not None:
            loggers.set_destinations(trainer, self.destinations)
        for saver in loggers.model_checkpoints(trainer):
            vars(saver).update(saved["savers"].get(saver.state_key, {}))
        for timer, elapsed in zip(self._timers, saved["elapsed"], strict=False):
            timer._offset += elapsed - timer.time_elapsed()
        vars(trainer._logger_connector).update(saved["connector"])
        vars(self._module).update(saved["attributes"])
        for path, metric in self._metrics.items():
            vars(metric).update(saved["metrics"].get(path, {}), _computed=None)
        self._load_results(saved["results"])

    def _load_results(self, saved: list[Any]) -> None:
        results = self._trainer.fit_loop.epoch_loop._results
        results.clear()
        for hook, name, is_tensor, options, fields in saved:
            module = self._module
            value: Any = torch.zeros((), device=module.device)
            if not is_tensor:
                value = module.get_submodule(options["metric_attribute"])
            reduce = self._trainer.strategy.reduce
            results.log(hook, name, value, sync_dist_fn=reduce, batch_size=1, **options)
            vars(results[f"{hook}.{name}"]).update(fields)


def _describe(result: Any) -> tuple[Any, ...]:
    """Return the arguments that make one of `self.log`'s running sums, and its numbers."""
    meta = result.meta
    options = _fields(meta, _META_FIELDS)
    options |= {"reduce_fx": meta.reduce_fx.__name__, "rank_zero_only": meta.sync.rank_zero_only}
    fields = _fields(result, _RESULT_FIELDS + _SUM_FIELDS * result.is_tensor)
    return meta.fx, meta.name, result.is_tensor, options, fields


def _fields(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    own = vars(holder)
    return {
        name: value.detach().clone() if torch.is_tensor(value := own[name]) else _copied(value)
        for name in names
        if name in own
    }


def _copied(value: Any) -> Any:
    """Return a container as it is now. Its items are replaced or added to, and not changed."""
    return value.copy() if type(value) in (list, dict) else value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_SCALARS, torch.Tensor))


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, _SCALARS) and a == b)


def _bytes(text: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(text.encode()), np.uint8))
