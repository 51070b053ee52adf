"""Records what a batch's `training_step` logs and collects, so that every worker can repeat it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
)
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric, MetricCollection

from shoal.lightning.refusals import refusal
from shoal.torch.adapters import overriding

_METHODS = ("forward", "update", "reset", "compute")
_LOG_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch"),
    *("add_dataloader_idx", "metric_attribute", "rank_zero_only"),
)

# A kind, the name of what it acts on, and plain arguments.
Event = tuple[str, str, Any]


def attributes_of(module: LightningModule) -> dict[str, Any]:
    """Return the attributes that the user's code has given the module."""
    return {name: x for name, x in vars(module).items() if name not in _STOCK_ATTRIBUTES}


_STOCK_ATTRIBUTES = frozenset(vars(LightningModule()))


class _LogRecorder(_ResultCollection):
    """What `self.log` writes to while a batch is recorded."""

    def __init__(self, events: list[Event], batch: Any) -> None:
        super().__init__(training=True)
        self._events, self.batch = events, batch

    def log(self, fx: str, name: str, value: Any, **given: Any) -> None:
        meta = _Metadata(fx, name, reduce_fx=given["reduce_fx"])
        size, is_metric = given["batch_size"], isinstance(value, Metric)
        if size is None and given["on_epoch"] and meta.is_mean_reduction and not is_metric:
            size = extract_batch_size(self.batch)  # type: ignore[arg-type]
        options = {option: given[option] for option in _LOG_OPTIONS}
        options |= {"reduce_fx": meta.reduce_fx.__name__, "batch_size": size}
        options["logger"] = None if options["logger"] else False  # True warns without a logger
        self._events.append(("log", name, (fx, None if is_metric else value, options)))


class Recorder:
    """The recorder of one module's `self.log` calls, metric updates and appends to its lists."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._metrics = {
            path: part
            for path, part in self._module.named_modules()
            if isinstance(part, Metric | MetricCollection)
        }
        self._spares: dict[str, Any] = {}  # copies of metrics, which compute a batch's own value
        self._events: list[Event] = []

    @contextmanager
    def recording(self, batch: Any) -> Iterator[list[Event]]:
        """Yield a list that receives the block's effects, which do not take place."""
        events = self._events = []
        trainer, before = self._trainer, attributes_of(self._module)
        lengths = {name: len(x) for name, x in before.items() if type(x) is list}
        with ExitStack() as stack:
            results = _LogRecorder(events, batch)
            stack.enter_context(overriding(trainer.fit_loop.epoch_loop, _results=results))
            stack.enter_context(overriding(trainer._logger_connector, _current_fx=None))
            stack.enter_context(overriding(trainer, should_stop=trainer.should_stop))
            for path, metric in self._metrics.items():
                methods = {name: partial(self._intercept, path, name) for name in _METHODS}
                stack.enter_context(overriding(metric, **methods))
            yield events
            if trainer.should_stop:
                events.append(("stop", "", None))
        for name, value in before.items():
            if name in lengths and len(value) > lengths[name]:
                events.append(("extend", name, value[lengths[name] :]))
                del value[lengths[name] :]
            if _has_changed(value, vars(self._module).get(name)):
                raise refusal(
                    f"a training_step that changes self.{name}, since each worker runs only some "
                    "of the batches",
                    "Use self.log, a metric or self.global_step, or change it in "
                    "on_train_batch_end",
                )

    def replay(self, events: list[Event]) -> None:
        module = self._module
        for kind, name, arguments in move_data_to_device(events, module.device):
            if kind == "log":
                hook, value, options = arguments
                if value is None:
                    value = module.get_submodule(options["metric_attribute"])
                with overriding(module, _current_fx_name=hook):
                    LightningModule.log(module, name, value, **options)
            elif kind == "stop":
                self._trainer.should_stop = True
            elif kind == "extend":
                getattr(module, name).extend(arguments)
            else:
                getattr(self._metrics[name], kind)(*arguments[0], **arguments[1])

    def _intercept(self, path: str, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "compute":  # over the earlier steps and this batch
            metric = self._copy(path)
            for kind, name, arguments in self._events:
                if name == path and kind in _METHODS:
                    getattr(metric, kind)(*arguments[0], **arguments[1])
            return metric.compute()
        self._events.append((method, path, (args, kwargs)))
        if method != "forward":
            return None
        if path not in self._spares:
            self._spares[path] = self._copy(path)
        self._spares[path].reset()
        return self._spares[path](*args, **kwargs)

    def _copy(self, path: str) -> Any:
        """Return a copy of a metric that records nothing."""
        parts = [
            x for x in self._metrics[path].modules() if isinstance(x, Metric | MetricCollection)
        ]
        shadows = [{name: vars(part).pop(name) for name in _METHODS} for part in parts]
        try:
            return copy.deepcopy(self._metrics[path])
        finally:
            for part, shadow in zip(parts, shadows, strict=True):
                vars(part).update(shadow)


def _has_changed(before: Any, after: Any) -> bool:
    if isinstance(before, torch.Tensor):
        return after is not before
    return isinstance(before, int | float) and after is not before and bool(after != before)
