"""Lightning's fit loop on the elastic core: epochs of steps, between which workers join."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.utilities import _is_max_limit_reached
from lightning.pytorch.trainer import call

from shoal.lightning import loggers
from shoal.lightning.data import TrainingData, validate
from shoal.lightning.leadership import Leadership
from shoal.lightning.refusals import check_optimizers
from shoal.lightning.state import Position, Records, end_restart, state_of
from shoal.lightning.steps import Stepper
from shoal.torch import Run
from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Span
from shoal.torch.loop import misuse
from shoal.torch.loop.gpu_placement import warn_of_wrong_gpu
from shoal.torch.loop.loop import Loop
from shoal.torch.loop.progress import Progress
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.seeding import seed_globals
from shoal.torch.state.run_state import RunState

T = TypeVar("T")

_REMEDY = "Change parameters in a hook that every worker runs, such as on_train_batch_end."


class ElasticFit:
    """The replacement of the fit loop's `run`, for one call of `Trainer.fit`."""

    def __init__(self, trainer: Trainer, leadership: Leadership, options: dict[str, Any]) -> None:
        self._trainer, self._leadership, self._options = trainer, leadership, options
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._is_loaded = False  # the state has been replaced since the last step
        self._is_over = False

    def run(self) -> None:
        fit = self._fit
        check_optimizers(self._trainer)
        fit.setup_data()
        if fit._combined_loader is None or fit.max_batches == 0:
            return
        self._settle_counters()
        torch.set_grad_enabled(True)
        fit.on_run_start()
        self._train()
        _ = fit.done  # this says why the training has stopped
        fit.on_run_end()

    def _train(self) -> None:
        trainer, leadership = self._trainer, self._leadership
        self._records = Records(trainer)
        state = state_of(trainer) | {"records": self._records}
        state["trainer"] = Position(trainer, self._note_load)
        run = Run(state, partitions=trainer.accumulate_grad_batches, **self._options)
        with run, ExitStack() as stack:
            loop = self._loop = self._make_loop(run)
            self._data, stepper = TrainingData(trainer, loop), Stepper(trainer, loop)
            stack.callback(lambda: self._data.source.close())
            stack.enter_context(misuse.watching_optimizers(loop))
            stack.enter_context(leadership.following(loop))
            validation = self._epoch.val_loop
            seeded = partial(validate, trainer, validation.run, loop.replica.options.seed)
            stack.enter_context(overriding(validation, run=seeded))
            for saver in loggers.model_checkpoints(trainer):
                exists = partial(self._on_leader, "a look for a checkpoint", saver._fs.exists)
                link = partial(self._on_leader, "a link to a checkpoint", saver._link_checkpoint)
                methods = {"file_exists": lambda path, _, ask=exists: ask(path)}
                stack.enter_context(overriding(saver, _link_checkpoint=link, **methods))
            self._is_over = self._has_ended()
            with loop.opened():
                while loop.begin_step():
                    self._take_step(stepper)
                    loop.end_step()
        leadership.take(loop.call.is_leader)

    def _make_loop(self, run: Run) -> Loop:
        entries = run._entries()
        state = RunState([*entries, Progress(entries)])
        warn_of_wrong_gpu(parameter.device for parameter in state.parameters)
        replica = TorchReplica(state, replace(run._options, shows_bar=False))
        replica.is_exhausted = lambda: self._is_over
        if not self._trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            batches = self._trainer.num_training_batches
            replica.data = "a stream" if batches == float("inf") else f"{batches} batches an epoch"
            replica.sample = lambda: self._data.source.sample(self._next_span())
        # Seeds go by the epoch and the batch, so they also hold after `ckpt_path=`.
        return Loop(replica, state.parameters, remedy=_REMEDY, is_seeded=False)

    def _take_step(self, stepper: Stepper) -> None:
        trainer, fit, records = self._trainer, self._fit, self._records
        if self._is_loaded and self._is_in_epoch():
            self._catch_up()
        if records.destinations is None:
            found = self._on_leader("the choice of folders", loggers.destinations, trainer)
            records.destinations = found
            loggers.set_destinations(trainer, found)
        self._leadership.refresh(is_forced=self._is_loaded)
        self._is_loaded = False
        if not self._is_in_epoch():
            self._seed_epoch()
            fit.on_advance_start()
            self._epoch.reset()
            self._follow_loader()
        if stepper.take(self._data, self._next_span()):
            fit.on_advance_end()
        self._is_over = self._has_ended()

    def _catch_up(self) -> None:
        """Run the epoch's first hooks, for what they do outside the state, such as to a loader."""
        trainer, replica = self._trainer, self._loop.replica
        snapshot = replica.snapshot()
        with self._leadership.apart():
            self._seed_epoch()
            self._fit.setup_data()
            call._call_callback_hooks(trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        replica.load_snapshot(snapshot)
        self._follow_loader()

    def _follow_loader(self) -> None:
        if self._data.loader is not self._trainer.train_dataloader:
            self._data.source.close()
            self._data = TrainingData(self._trainer, self._loop)

    def _next_span(self) -> Span:
        first = self._epoch.batch_progress.current.ready if self._is_in_epoch() else 0
        trainer = self._trainer
        return self._data.source.span(trainer.current_epoch, first, trainer.accumulate_grad_batches)

    def _seed_epoch(self) -> None:
        seed_globals(self._loop.replica.options.seed, "epoch's hooks", self._trainer.current_epoch)

    def _on_leader(self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        return self._leadership.on_leader(partial(function, *arguments), name)

    def _note_load(self) -> None:
        self._is_loaded, self._is_over = True, self._has_ended()

    def _is_in_epoch(self) -> bool:
        epochs: Any = self._fit.epoch_progress.current
        return bool(epochs.started > epochs.processed)

    def _has_ended(self) -> bool:
        trainer, fit = self._trainer, self._fit
        assert fit.max_epochs is not None
        return (
            _is_max_limit_reached(trainer.global_step, fit.max_steps)
            or _is_max_limit_reached(trainer.current_epoch, fit.max_epochs)
            or (trainer.should_stop and fit._can_stop_early)
        )

    def _settle_counters(self) -> None:
        """Move the counters to a step's boundary. Lightning saves them from inside its hooks."""
        fit, batches = self._fit, self._epoch.batch_progress
        epochs: Any = fit.epoch_progress.current
        done: int = batches.current.processed  # type: ignore[attr-defined]
        is_last = batches.is_last_batch and done == batches.current.ready
        goes_on = self._is_in_epoch() and not is_last and done < fit.max_batches
        finished = epochs.processed + (self._is_in_epoch() and not goes_on)
        for tracker in epochs, fit.epoch_progress.total:
            vars(tracker).update(processed=finished, completed=finished)
            vars(tracker).update(ready=finished + goes_on, started=finished + goes_on)
        # The gradients of an unfinished step were not saved.
        lost = done % self._trainer.accumulate_grad_batches if goes_on else 0
        for tracker in batches.current, batches.total:
            vars(tracker).update(dict.fromkeys(vars(tracker), vars(tracker)["processed"] - lost))
        batches.is_last_batch = False
        self._epoch._batches_that_stepped = self._trainer.global_step
        end_restart(fit)
