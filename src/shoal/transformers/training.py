"""One call of `Trainer.train` on the elastic core.

The stock loop counts a step's batches for its callbacks and its logs, so it is given all of them,
as numbers. The first runs this worker's share and sums the gradients. Each then returns its loss.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from shoal.errors import InvalidArgument
from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Span
from shoal.torch.loop.gpu_placement import warn_of_wrong_gpu
from shoal.torch.loop.loop import Loop, Outcome
from shoal.torch.loop.progress import Progress
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.loop.run import Run
from shoal.torch.loop.step import StepBatches
from shoal.torch.seeding import seed_globals
from shoal.torch.state.listing import entries_of
from shoal.torch.state.run_state import RunState
from shoal.transformers import checkpoints
from shoal.transformers.entries import CallbackMemory, Counters, History, keyed_callbacks
from shoal.transformers.evaluation import alone, source_of
from shoal.transformers.leadership import Reports, set_process_zero

_REMEDY = "Change parameters in a callback, such as in on_step_end, where every worker does."
_STOPS = ("should_training_stop", "should_epoch_stop")
_OVERRIDDEN = (
    *("_run_epoch", "get_batch_samples", "training_step", "floating_point_ops"),
    *("_track_num_input_tokens", "_maybe_log_save_evaluate", "_evaluate", "_save_checkpoint"),
    *("_load_best_model", "_finalize_training"),
)


class _Overtaken(Exception):
    """Raised out of the stock loop when this worker has been given a later state."""


class Training:
    """The methods that stand in for a trainer's own while it trains, under the same names."""

    def __init__(self, trainer: Any, run: Run, resume: Any) -> None:
        self._trainer, self._args, self._run, self._resume = trainer, trainer.args, run, resume
        self._own = SimpleNamespace(**{name: getattr(trainer, name) for name in _OVERRIDDEN})
        self._resources = ExitStack()
        self._history = History(trainer)
        self._is_open = False  # the stock loop's first events wait until the state is here
        self._is_alone = False  # the others are not making the calls that this worker is in
        self._has_begun = False
        self._is_step_used = False
        self._is_epoch_used = False
        self._stops: list[str] = []  # those asked for in the middle of a step

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        self._memory = CallbackMemory(trainer)
        self._reports = Reports(trainer, self._memory)
        with (
            overriding(trainer, **{name: getattr(self, name) for name in _OVERRIDDEN}),
            overriding(trainer.callback_handler, call_event=self.call_event),
            self._resources,
        ):
            yield

    def share(self, task: Callable[[int], Any], count: int, name: str, **options: Any) -> list[Any]:
        """Share out tasks among the workers, if all of them are making this call."""
        if self._is_alone or not self._is_open or self._loop.is_in_exchange:
            return alone(task, count, name, expect=options.get("expect", lambda _: None))
        results = self._loop.map(task, count, name, **options)
        self._after_meeting(name)
        return results

    def call_event(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        if not self._is_open:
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
        span = self._span = self._next_span(most)
        self._place.batch, self._is_epoch_used = span.first + span.size, span.ends_epoch
        self._is_step_used, self._made = True, dict[int, Any]()

        def count_items(partition: int) -> Any:
            self._made[partition], count = self._batch(partition)
            return count

        counts = self.share(count_items, span.size, "get_batch_samples", follows_batches=True)
        total = None if None in counts else sum(counts)
        return list(range(span.size)), total.to(device) if torch.is_tensor(total) else total

    def training_step(self, model: Any, partition: int, num_items_in_batch: Any = None) -> Any:
        if partition == 0:
            self._values = self._backward(model, num_items_in_batch)
        return torch.tensor(self._values[partition][0], device=self._args.device)

    def floating_point_ops(self, inputs: Any) -> Any:
        is_number = isinstance(inputs, int)
        return self._values[inputs][1] if is_number else self._own.floating_point_ops(inputs)

    def _track_num_input_tokens(self, partition: int) -> None:
        self._trainer.state.num_input_tokens_seen += self._values[partition][2]

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        self._take_leaders_control()
        control = self._trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            self._own._maybe_log_save_evaluate(*arguments, **options)
            self._take_leaders_control()

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        if not self._is_open:
            return {}
        metrics = self._own._evaluate(*arguments, **options)
        self._take_leaders_control()
        return metrics

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        trainer = self._trainer
        trainer.store_flos()

        def save(_: int) -> str | None:
            set_process_zero(trainer, True)
            checkpoints.begin_folder(self._args.output_dir, self._step(), self._notes())
            self._own._save_checkpoint(*arguments, **options)
            best: str | None = trainer.state.best_model_checkpoint
            return best

        [trainer.state.best_model_checkpoint] = self.share(save, 1, "saving a checkpoint")

    def _load_best_model(self) -> None:
        checkpoints.require_visible(self._trainer.state.best_model_checkpoint)
        self._loop.replica.lock.begin_change()
        self._own._load_best_model()

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if not self._is_open:  # there are no epochs
            return self._own._finalize_training(*arguments, **options)
        if self._loop.is_in_step:
            self._history.output = list(self._own._finalize_training(*arguments, **options))
            self._take_leaders_control()
            self._loop.end_step(is_done=True)
            self._loop.begin_step()
        elif trainer.neftune_noise_alpha is not None:  # the others have finished
            trainer.neftune_hook_handle.remove()
        set_process_zero(trainer, self._loop.call.is_leader)
        self._is_open = trainer.is_in_train = False
        assert self._history.output is not None
        return TrainOutput(*self._history.output)

    def _open(self, loader: Any) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self._counters = Counters(trainer)
        listed = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        entries = entries_of(listed | {"scaler": trainer.accelerator.scaler})
        self._place = Progress(entries)
        state = RunState([*entries, self._place, self._counters, self._history, self._memory])
        source = self._resources.enter_context(closing(source_of(loader, self._args.seed)))
        if source.length == 0:
            raise InvalidArgument("train_dataset makes no batch. Check dataloader_drop_last.")
        steps = max(trainer.state.max_steps, 1)
        options = replace(self._run._options, iterations=steps, shows_bar=False)
        replica = TorchReplica(state, options)
        replica.data = "a stream" if source.length is None else f"{source.length} batches an epoch"
        replica.sample = lambda: source.sample(self._next_span(options.partitions))
        # A resumed checkpoint is loaded in the loop's first step, so seeds follow `global_step`.
        self._loop = Loop(replica, state.parameters, remedy=_REMEDY, is_seeded=False)
        self._batches = StepBatches(source, self._loop)
        warn_of_wrong_gpu(parameter.device for parameter in state.parameters)
        self._resources.enter_context(self._loop.sums.hooked())
        self._resources.enter_context(self._loop.opened())
        self._is_open = True

    def _begin_step(self) -> None:
        self._is_step_used = False
        if self._loop.begin_step():
            self._after_meeting("step")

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
        with overriding(self, _is_alone=True):
            self._announce()
        replica.load_snapshot(snapshot)
        self._memory.load(remembered, set())
        trainer.control = type(trainer.control)()
        self._seed("step")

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
        trainer, args, wanted = self._trainer, self._args, self._resume
        [folder] = self.share(
            lambda _: checkpoints.to_resume(wanted, args.output_dir) if wanted else None,
            1,
            "resume_from_checkpoint",
        )
        if folder is None:
            return
        checkpoints.require_visible(folder)
        self._loop.replica.lock.begin_change()
        trainer._load_from_checkpoint(folder)
        trainer._load_optimizer_and_scheduler(folder)
        trainer._load_scaler(folder)
        length, state = self._batches.source.length, trainer.state
        in_epoch = -(-length // args.gradient_accumulation_steps) if length else state.max_steps
        self._place.epoch, self._place.batch = trainer._init_training_state(
            state.max_steps, in_epoch, state.num_train_epochs, folder, None
        )
        trainer._initial_global_step = trainer._globalstep_last_logged = self._step()
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        if notes := checkpoints.read_notes(folder):
            self._counters.load(notes["counters"], set())
            if notes["data"] == self._data() and not args.ignore_data_skip:
                self._place.epoch, self._place.batch, self._is_epoch_used = notes["place"]
            for key, callback in keyed_callbacks(trainer):
                vars(callback).update(notes["callbacks"].get(key, {}))
            # The last step was saved before its epoch's end, which may log and evaluate.
            self._is_epoch_used |= self._place.batch > 0 and self._step() >= state.max_steps

    def _notes(self) -> dict[str, Any]:
        """Return what a stock checkpoint lacks for the same bits and logs."""
        return {
            "counters": self._counters.values(),
            "data": self._data(),
            "place": [self._place.epoch, self._place.batch, self._is_ending_epoch()],
            "callbacks": {
                key: callback.state().get("attributes", {})
                for key, callback in keyed_callbacks(self._trainer)
                if isinstance(callback, ExportableState)
            },
        }

    def _is_ending_epoch(self) -> bool:
        return self._is_epoch_used and self._place.batch > 0

    def _data(self) -> list[int | None]:
        return [self._batches.source.length, self._args.gradient_accumulation_steps]

    def _next_span(self, most: int) -> Span:
        return self._batches.source.span(self._place.epoch, self._place.batch, most)

    def _batch(self, partition: int) -> tuple[Any, Any]:
        """Return one of the step's batches, and its number of labels if the loss needs that."""
        batch = self._trainer._prepare_input(self._batches.get(self._span, partition))
        self._seed("batch", partition)
        [batch], count = self._own.get_batch_samples(iter([batch]), 1, self._args.device)
        return batch, count

    def _backward(self, model: Any, num_items: Any) -> list[Any]:
        """Set the sum of the step's gradients. Return each batch's loss, operations and tokens."""
        trainer, loop, values = self._trainer, self._loop, dict[int, Any]()
        # The stock method does this for each batch, but a worker may have none.
        model.train()
        trainer.optimizer.train()
        # A subclass's method may read the gradients.
        is_stock = self._own.training_step.__func__ is transformers.Trainer.training_step
        outcome = Outcome(loop.backward_pass(self._span.size, "training_step", values))
        with outcome as partitions:
            for partition in partitions:
                is_made = partition in self._made
                batch = self._made.pop(partition) if is_made else self._batch(partition)[0]
                self._seed("training_step", partition)
                with loop.sums.eagerly() if is_stock else nullcontext():
                    loss = self._own.training_step(model, batch, num_items)
                with overriding(trainer.state, num_input_tokens_seen=0):
                    self._own._track_num_input_tokens(batch)
                    tokens = trainer.state.num_input_tokens_seen
                values[partition] = float(loss), float(self.floating_point_ops(batch)), tokens
        outcome.value.gradients.set_grads()
        self._after_meeting("update")
        all_values: list[Any] = outcome.value.values
        return all_values

    def _take_leaders_control(self) -> None:
        """Decide as the leader does, since a callback may go by a clock or a file."""
        control = self._trainer.control
        [decided] = self.share(lambda _: dict(vars(control)), 1, "the callbacks")
        vars(control).update(decided)

    def _after_meeting(self, name: str) -> None:
        with overriding(self, _is_alone=True):
            self._reports.settle(self._loop.call.is_leader)
        self._seed(name)

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        method = getattr(trainer.callback_handler, event)
        trainer.control = method(trainer.args, trainer.state, trainer.control)

    def _seed(self, *key: object) -> None:
        seed_globals(self._args.seed, self._step(), *key)

    def _step(self) -> int:
        step: int = self._trainer.state.global_step
        return step
