"""One optimizer step of Lightning's epoch loop, with its batches shared out among the workers."""

from collections import OrderedDict
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call

from shoal.lightning.data import TrainingData
from shoal.lightning.recording import Recorder
from shoal.lightning.refusals import refusal
from shoal.torch.data.batches import Span
from shoal.torch.loop.loop import Loop, Outcome, plain_copy
from shoal.torch.seeding import seed_globals
from shoal.torch.state.digests import digest_of
from shoal.torch.state.state_dict import from_plain


class Stepper:
    """The replacement of the epoch loop's `advance`, which takes a whole step.

    The forward and backward passes run first, each in one worker. Then every worker goes through
    all the batches in order, with Lightning's hooks and counters, and repeats what each one logged.
    """

    def __init__(self, trainer: Trainer, loop: Loop) -> None:
        self._trainer, self._loop, self._epoch = trainer, loop, trainer.fit_loop.epoch_loop
        self._optimization = self._epoch.automatic_optimization
        self._recorder = Recorder(trainer)
        self._results: list[Any] = []

    def take(self, data: TrainingData, span: Span) -> bool:
        """Take the step, with any validation that is due. Return whether the epoch is over."""
        data.begin(span)
        for partition in range(span.size):
            if not self._advance(data, span, partition):
                return True
            self._epoch.on_advance_end(None)  # type: ignore[arg-type]
            if self._epoch.done:
                return True
        return span.ends_epoch

    def _advance(self, data: TrainingData, span: Span, partition: int) -> bool:
        """Go through one batch. Return False if the module asks to skip the rest of the epoch."""
        trainer, epoch, index = self._trainer, self._epoch, span.first + partition
        progress, connector = epoch.batch_progress, trainer._logger_connector
        batch = data.get(span, partition) if data.reads_all else None
        self._seed("before", span, partition)
        progress.is_last_batch = span.ends_epoch and partition == span.size - 1
        progress.increment_ready()
        connector.on_batch_start(batch)
        goes_on = self._start_batch(batch, index)
        if goes_on:
            progress.increment_started()
            if partition == 0:
                self._run_passes(data, span)
            self._seed("after", span, partition)
            output = self._finish_batch(index, *self._results[partition])
        else:
            progress.is_last_batch = True
        progress.increment_processed()
        epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        if epoch._num_ready_batches_reached():
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if goes_on:
            call._call_callback_hooks(trainer, "on_train_batch_end", output, batch, index)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", output, batch, index)
            connector.on_batch_end()
            progress.increment_completed()
            connector.update_train_step_metrics()
        return goes_on

    def _start_batch(self, batch: Any, index: int) -> bool:
        trainer, before = self._trainer, digest_of(batch)
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
        response = call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        if digest_of(batch) != before:
            raise refusal(
                "an on_train_batch_start that changes the batch",
                "Change it in on_after_batch_transfer",
            )
        return bool(response != -1)

    def _run_passes(self, data: TrainingData, span: Span) -> None:
        """Run this worker's share of the batches, and get all gradients and records."""
        optimizer, values = self._trainer.optimizers[0], dict[int, Any]()
        self._optimization._on_before_zero_grad(optimizer)
        self._optimization._optimizer_zero_grad(span.first, optimizer)
        outcome = Outcome(self._loop.backward_pass(span.size, "training_step", values))
        with outcome as partitions:
            for partition in partitions:
                output, events = self._run_batch(data.get(span, partition), span.first + partition)
                if output and not data.reads_all:  # no hook would see the rest, such as logits
                    output = {"loss": output["loss"]}
                result = output, events
                values[partition] = plain_copy(result, "what training_step returns or collects")
        outcome.value.gradients.set_grads()  # Lightning has divided each loss
        self._results = [from_plain(value) for value in outcome.value.values]

    def _run_batch(self, batch: Any, index: int) -> tuple[dict[str, Any], list[Any]]:
        if batch is None:
            return {}, []
        trainer = self._trainer
        with self._recorder.recording(batch) as events:
            arguments = self._epoch._build_kwargs(OrderedDict(), batch, index)
            result = self._optimization._training_step(arguments)
            if result.closure_loss is not None:
                loss, optimizer = result.closure_loss, trainer.optimizers[0]
                call._call_strategy_hook(trainer, "backward", loss, optimizer)
        return {} if result.loss is None else result.asdict(), events

    def _finish_batch(self, index: int, output: dict[str, Any], events: list[Any]) -> Any:
        output = move_data_to_device(output, self._trainer.lightning_module.device)
        self._recorder.replay(events)
        losses = [output.get("loss")]

        def closure() -> Any:
            if not losses:
                raise refusal("an optimizer that calls its closure twice", "Choose another")
            return losses.pop()

        if not self._epoch._should_accumulate():
            self._optimization._optimizer_step(index, closure)
        return output

    def _seed(self, when: str, span: Span, partition: int) -> None:
        seed_globals(self._loop.replica.options.seed, when, span.epoch, span.first + partition)
