"""What one rank needs beyond Lightning's checkpoint to go on inside an epoch as if undisturbed."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torchmetrics import Metric

_SAMPLER_PARTS = ("sampler", "batch_sampler", "dataset", "_sampler")


class Resumption:
    """A rank's place in its epoch, its random generators, and what the epoch has logged so far.

    The place is kept as the generators' states when the loader was opened and first read, which
    decide its order and its processes' seeds. A resumption reads up to there again.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch: dict[str, Any] = {}
        self._sums: dict[str, Any] = {}

    def note_opening(self, is_first: bool) -> None:
        self._epoch = {"is_first": is_first, "opened": self._generators()}

    def note_reading(self) -> None:
        if "read" not in self._epoch:
            self._epoch["read"] = self._generators()

    def capture(self) -> dict[str, Any]:
        trainer = self._trainer
        sums = {
            key: {name: getattr(result, name) for name in result._defaults}
            for key, result in self._fit.epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "epoch_number": trainer.current_epoch,
            "epoch": self._epoch,
            "generators": self._generators(),
            "has_validated": any(map(_is_open, self._validation_loaders())),
            "accumulation": trainer.accumulate_grad_batches,
            "should_stop": bool(trainer.should_stop),
            "logged": dict(trainer._logger_connector._callback_metrics),
            "sums": self._sums | sums,
            "metrics": {
                path: {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
                for path, metric in self._metrics()
            },
        }

    def restore_generators(self, saved: dict[str, Any]) -> None:
        """Put the generators back, after the draws that an undisturbed fit has behind it."""
        if saved["has_validated"]:
            self._trainer.validating = True
            self._fit.epoch_loop.val_loop.setup_data()
            self._trainer.training = True
            for loader in self._validation_loaders():
                if getattr(loader, "persistent_workers", False):
                    iter(loader)
        self._set_generators(saved["generators"])

    def restore_epoch(self, saved: dict[str, Any], fetcher: Any, must_read: bool) -> None:
        """Go on in the saved epoch. With `must_read`, read past the batches that it has used."""
        trainer, epoch = self._trainer, saved["epoch"]
        self._epoch = epoch
        if must_read:
            if epoch["is_first"]:
                fetcher.combined_loader.reset()  # ends persistent processes
            self._set_generators(epoch["opened"])
            iter(fetcher)
            self._set_generators(epoch.get("read", epoch["opened"]))
            for _ in range(self._fit.epoch_loop.batch_progress.current.completed):
                next(fetcher, None)
        self._set_generators(saved["generators"])
        trainer.accumulate_grad_batches = saved["accumulation"]
        trainer.should_stop = saved["should_stop"]
        logged, self._sums, metrics = move_data_to_device(
            [saved["logged"], saved["sums"], saved["metrics"]], trainer.strategy.root_device
        )
        trainer._logger_connector._callback_metrics.update(logged)
        for path, metric in self._metrics():
            vars(metric).update(metrics.get(path, {}))

    def add_sums(self) -> None:
        """Add the saved part of the epoch to each sum of `self.log` that exists again by now."""
        results = self._fit.epoch_loop._results
        for key in self._sums.keys() & results.keys():
            result = results[key]
            combine: Any = torch.add
            if result.meta.is_max_reduction or result.meta.is_min_reduction:
                combine = torch.maximum if result.meta.is_max_reduction else torch.minimum
            for name, value in self._sums.pop(key).items():
                setattr(result, name, combine(value, getattr(result, name)))

    def forget_sums(self) -> None:
        self._sums = {}

    def _metrics(self) -> list[tuple[str, Metric]]:
        modules = self._trainer.lightning_module.named_modules()
        return [(path, module) for path, module in modules if isinstance(module, Metric)]

    def _validation_loaders(self) -> list[Any]:
        combined = self._fit.epoch_loop.val_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _own_generators(self) -> list[torch.Generator]:
        combined = self._fit._combined_loader
        loaders = [] if combined is None else combined.flattened
        return [generator for loader in loaders for generator in _generators_in(loader)]

    def _generators(self) -> dict[str, Any]:
        device = self._trainer.strategy.root_device
        numpy_state: Any = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "loaders": [generator.get_state() for generator in self._own_generators()],
        }

    def _set_generators(self, states: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"])
        if device.type == "cuda" and states["cuda"] is not None:
            torch.cuda.set_rng_state(states["cuda"], device)
        for generator, state in zip(self._own_generators(), states["loaders"], strict=False):
            generator.set_state(state)


def _generators_in(holder: Any, depth: int = 4) -> Iterator[torch.Generator]:
    """Yield a loader's generators, down to that of a sampler that Lightning has wrapped."""
    own = getattr(holder, "__dict__", {})
    if isinstance(own.get("generator"), torch.Generator):
        yield own["generator"]
    for name in _SAMPLER_PARTS:
        if depth and name in own:
            yield from _generators_in(own[name], depth - 1)


def _is_open(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None
