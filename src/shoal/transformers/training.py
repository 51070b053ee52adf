"""One call of `Trainer.train`: the stock loop's epochs and steps, between which workers join."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_utils import TrainOutput

from shoal.errors import InvalidArgument
from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Span
from shoal.torch.loop.gpu_placement import warn_of_wrong_gpu
from shoal.torch.loop.loop import Loop
from shoal.torch.loop.progress import Progress
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.loop.run import Run
from shoal.torch.state.listing import entries_of
from shoal.torch.state.run_state import RunState
from shoal.transformers import checkpoints, steps
from shoal.transformers.entries import CallbackMemory, Counters, History
from shoal.transformers.evaluation import source_of
from shoal.transformers.leadership import Reports, set_process_zero
from shoal.transformers.sharing import Sharing

_REMEDY = "Change parameters in a callback, such as in on_step_end, where every worker does."
_STOPS = ("should_training_stop", "should_epoch_stop")
_OVERRIDDEN = (
    *("_run_epoch", "get_batch_samples", "_maybe_log_save_evaluate", "_evaluate"),
    *("_save_checkpoint", "_load_best_model", "_finalize_training"),
)


class _Overtaken(Exception):
    """Raised out of the stock loop when this worker has been given a later state."""


class Training:
    """The methods that stand in for a trainer's own while it trains, under the same names."""

    def __init__(self, trainer: Any, run: Run, resume: Any) -> None:
        self._trainer, self._args, self._run, self._resume = trainer, trainer.args, run, resume
        names = *_OVERRIDDEN, *steps.OVERRIDDEN
        self._own = SimpleNamespace(**{name: getattr(trainer, name) for name in names})
        self._resources = ExitStack()
        self._history, self._memory = History(trainer), CallbackMemory(trainer)
        self._reports = Reports(trainer, self._memory)
        self.sharing = Sharing(trainer, self._reports)
        self._has_begun = False
        self._is_step_used = False
        self._is_epoch_used = False
        self._stops: list[str] = []  # those asked for in the middle of a step

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            overriding(trainer, **{name: getattr(self, name) for name in _OVERRIDDEN}),
            overriding(trainer.callback_handler, call_event=self.call_event),
            self._resources,
        ):
            yield

    def call_event(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        if not self.sharing.is_open:  # the stock loop's first events wait until the state is here
            return control
        if event == "on_epoch_end":
            self._place.epoch, self._place.batch = self._place.epoch + 1, 0
        control = self._reports.call_event(event, args, state, control, **details)
        if event == "on_substep_end":  # a step is taken whole
            self._stops += [name for name in _STOPS if getattr(control, name)]
            vars(control).update(dict.fromkeys(_STOPS, False))
        elif event == "on_step_end":
            vars(control).update(dict.fromkeys(self._stops, True))
            self._stops = []
        return control

    def _run_epoch(self, *, train_dataloader: Any, **options: Any) -> None:
        """Run all the epochs that remain, from wherever the other workers are."""
        trainer = self._trainer
        self._open(train_dataloader)
        self._begin_step()
        while self._loop.is_in_step:
            with suppress(_Overtaken):
                self._catch_up(options)
                while not self._is_over():
                    self._run_stock_epoch(options)
                    if not self._is_over():
                        self._next_step()
                break
        trainer.control.should_training_stop = True

    def get_batch_samples(self, _: Any, most: int, device: torch.device) -> tuple[list[int], Any]:
        if self._is_epoch_used:
            return [], None
        if self._is_step_used:
            self._next_step()
        span = self._next_span(most)
        self._place.batch, self._is_epoch_used = span.first + span.size, span.ends_epoch
        self._is_step_used = True
        return list(range(span.size)), self._stepper.begin(span)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        self.sharing.take_leaders_control()
        control = self._trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            self._own._maybe_log_save_evaluate(*arguments, **options)
            self.sharing.take_leaders_control()

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        if not self.sharing.is_open:
            return {}
        metrics = self._own._evaluate(*arguments, **options)
        self.sharing.take_leaders_control()
        return metrics

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        trainer = self._trainer
        trainer.store_flos()

        def save() -> Any:
            set_process_zero(trainer, True)
            place = self._place.epoch, self._place.batch
            is_ending = self._is_epoch_used and self._place.batch > 0
            checkpoints.begin_folder(trainer, self._source.length, (*place, is_ending))
            self._own._save_checkpoint(*arguments, **options)
            return trainer.state.best_model_checkpoint

        trainer.state.best_model_checkpoint = self.sharing.on_leader(save, "saving a checkpoint")

    def _load_best_model(self) -> None:
        checkpoints.require_visible(self._trainer.state.best_model_checkpoint)
        self._loop.replica.lock.begin_change()
        self._own._load_best_model()

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if not self.sharing.is_open:  # there are no epochs
            return self._own._finalize_training(*arguments, **options)
        if self._loop.is_in_step:
            self._history.output = list(self._own._finalize_training(*arguments, **options))
            self.sharing.take_leaders_control()
            self._loop.end_step(is_done=True)
            self._loop.begin_step()
        elif trainer.neftune_noise_alpha is not None:  # the others have finished
            trainer.neftune_hook_handle.remove()
        set_process_zero(trainer, self._loop.call.is_leader)
        self.sharing.is_open = trainer.is_in_train = False
        assert self._history.output is not None
        return TrainOutput(*self._history.output)

    def _open(self, loader: Any) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        listed = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        entries = entries_of(listed | {"scaler": trainer.accelerator.scaler})
        self._place = Progress(entries)
        state = RunState([*entries, self._place, Counters(trainer), self._history, self._memory])
        source = self._resources.enter_context(closing(source_of(loader, self._args.seed)))
        if source.length == 0:
            raise InvalidArgument("train_dataset makes no batch. Check dataloader_drop_last.")
        most = max(trainer.state.max_steps, 1)
        options = replace(self._run._options, iterations=most, shows_bar=False)
        replica = TorchReplica(state, options)
        replica.data = "a stream" if source.length is None else f"{source.length} batches an epoch"
        replica.sample = lambda: source.sample(self._next_span(options.partitions))
        # A resumed checkpoint is loaded in the loop's first step, so seeds follow `global_step`.
        self._loop = Loop(replica, state.parameters, remedy=_REMEDY, is_seeded=False)
        self._source, self.sharing.loop = source, self._loop
        self._stepper = steps.Stepper(trainer, self._own, self.sharing, source)
        stand_ins = {name: getattr(self._stepper, name) for name in steps.OVERRIDDEN}
        self._resources.enter_context(overriding(trainer, **stand_ins))
        warn_of_wrong_gpu(parameter.device for parameter in state.parameters)
        self._resources.enter_context(self._loop.sums.hooked())
        self._resources.enter_context(self._loop.opened())
        self.sharing.is_open = True

    def _begin_step(self) -> None:
        self._is_step_used = False
        if self._loop.begin_step():
            self.sharing.settle("step")

    def _next_step(self) -> None:
        expected = self._loop.number + 1
        self._loop.end_step()
        self._begin_step()
        if self._loop.number != expected or not self._loop.is_in_step:
            raise _Overtaken

    def _catch_up(self, options: dict[str, Any]) -> None:
        """Tell the callbacks that the training has begun, and the epoch if it is under way."""
        trainer, replica = self._trainer, self._loop.replica
        self._is_epoch_used = False
        if self._loop.number == 0:
            self._resume_if_asked()
            self._announce()
            if self._args.eval_on_start:
                self._evaluate(None, options["ignore_keys_for_eval"], skip_scheduler=True)
            return
        # What the callbacks do now, they have done to the state already, on the other workers.
        snapshot, remembered = replica.snapshot(), self._memory.received
        with self.sharing.apart():
            self._announce()
        replica.load_snapshot(snapshot)
        self._memory.load(remembered, set())
        trainer.control = type(trainer.control)()
        self.sharing.seed("step")

    def _announce(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._fire("on_train_begin")
        if self._place.batch:
            self._fire("on_epoch_begin")

    def _run_stock_epoch(self, options: dict[str, Any]) -> None:
        epoch, first = self._place.epoch, self._place.batch
        if not first:
            self._fire("on_epoch_begin")
        # These make the stock loop begin at that batch, as though it resumed.
        place: dict[str, Any] = {"epoch": epoch, "epochs_trained": epoch}
        place["steps_trained_in_current_epoch"] = first
        place["resume_from_checkpoint"] = "" if first else None
        with (
            overriding(self._args, ignore_data_skip=False),
            overriding(
                self._trainer, get_resumed_dataloader=lambda *_: (), _load_rng_state=lambda _: None
            ),
        ):
            self._own._run_epoch(train_dataloader=(), **options | place)
        self._is_epoch_used = False

    def _is_over(self) -> bool:
        state = self._trainer.state
        has_steps = state.global_step < state.max_steps or self._is_epoch_used
        has_epochs = self._place.epoch < state.num_train_epochs
        return self._trainer.control.should_training_stop or not (has_steps and has_epochs)

    def _resume_if_asked(self) -> None:
        """Load the checkpoint that the leader's script names. Others may have seen a later one."""
        find = partial(checkpoints.to_resume, self._resume, self._args.output_dir)
        if folder := self.sharing.on_leader(find, "resume_from_checkpoint"):
            self._loop.replica.lock.begin_change()
            place = checkpoints.resume(self._trainer, folder, self._source.length)
            self._place.epoch, self._place.batch, self._is_epoch_used = place

    def _next_span(self, most: int) -> Span:
        return self._source.span(self._place.epoch, self._place.batch, most)

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        method = getattr(trainer.callback_handler, event)
        trainer.control = method(trainer.args, trainer.state, trainer.control)
