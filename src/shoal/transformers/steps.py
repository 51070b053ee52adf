"""One optimizer step of the stock loop, with its batches shared out among the workers.

The stock loop counts a step's batches for its callbacks and its logs, so it is given all of them,
as numbers. The first runs this worker's share and sums the gradients. Each then returns its loss.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from shoal.torch.adapters import overriding
from shoal.torch.data.batches import Batches, Span
from shoal.torch.loop.loop import Outcome, plain_copy
from shoal.torch.loop.step import StepBatches
from shoal.torch.state.state_dict import from_plain
from shoal.transformers.sharing import Sharing

OVERRIDDEN = ("training_step", "floating_point_ops", "_track_num_input_tokens")


class Stepper:
    """The stand-ins for a trainer's methods that take a batch. These take its number."""

    def __init__(self, trainer: Any, own: Any, sharing: Sharing, source: Batches) -> None:
        self._trainer, self._own, self._sharing = trainer, own, sharing
        self._batches = StepBatches(source, sharing.loop)
        self._made: dict[int, Any] = {}
        self._results: list[SimpleNamespace] = []

    def begin(self, span: Span) -> Any:
        """Begin the step. Return its number of labels, or None if the loss does not need that."""
        self._span, self._made = span, {}
        if not self._may_count():  # then no worker waits for another before its passes
            self._sharing.seed("get_batch_samples")
            return None

        def count_items(partition: int) -> Any:
            self._made[partition], count = self._batch(partition)
            return count

        counts = self._sharing.map(
            count_items, span.size, "get_batch_samples", follows_batches=True
        )
        total = None if None in counts else sum(counts)
        return total.to(self._trainer.args.device) if torch.is_tensor(total) else total

    def training_step(self, model: Any, partition: int, num_items_in_batch: Any = None) -> Any:
        if partition == 0:
            self._run_passes(model, num_items_in_batch)
        trainer, result = self._trainer, self._results[partition]
        for arguments, options in result.logs:
            trainer.log(*arguments, **options)
        vars(trainer.control).update(result.control)
        return torch.tensor(result.loss, device=trainer.args.device)

    def floating_point_ops(self, inputs: Any) -> Any:
        if isinstance(inputs, int):
            return self._results[inputs].operations
        return self._own.floating_point_ops(inputs)

    def _track_num_input_tokens(self, partition: int) -> None:
        self._trainer.state.num_input_tokens_seen += self._results[partition].tokens

    def _may_count(self) -> bool:
        trainer = self._trainer
        is_stock = _is_stock(self._own, "get_batch_samples")
        is_stock &= _is_stock(trainer, "_get_num_items_in_batch")
        is_used = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        return is_used or not is_stock

    def _batch(self, partition: int) -> tuple[Any, Any]:
        """Return one of the step's batches, and its number of labels if the loss needs that."""
        batch = self._trainer._prepare_input(self._batches.get(self._span, partition))
        self._sharing.seed("batch", partition)
        [batch], count = self._own.get_batch_samples(iter([batch]), 1, self._trainer.args.device)
        return batch, count

    def _run_passes(self, model: Any, num_items: Any) -> None:
        """Set the sum of the step's gradients, and get every batch's result."""
        values = dict[int, Any]()
        # The stock method does this for each batch, but a worker may have none.
        model.train()
        self._trainer.optimizer.train()
        passes = self._sharing.loop.backward_pass(self._span.size, "training_step", values)
        with (outcome := Outcome(passes)) as partitions:
            for partition in partitions:
                result = self._run_batch(model, partition, num_items)
                values[partition] = plain_copy(result, "what training_step logs")
        outcome.value.gradients.set_grads()
        self._results = [SimpleNamespace(**from_plain(value)) for value in outcome.value.values]
        self._sharing.settle("update")

    def _run_batch(self, model: Any, partition: int, num_items: Any) -> dict[str, Any]:
        """Run a batch. What it logs, counts or decides is returned, for every worker to repeat."""
        trainer, logs = self._trainer, list[Any]()
        batch = self._made.pop(partition) if partition in self._made else self._batch(partition)[0]
        before = vars(trainer.control).copy()
        self._sharing.seed("training_step", partition)

        def log(*arguments: Any, **options: Any) -> None:
            logs.append(plain_copy((arguments, options), "what training_step logs"))

        # A subclass's method may read the gradients.
        is_eager = _is_stock(self._own, "training_step")
        with overriding(trainer, log=log), overriding(trainer.control, **before):
            with self._sharing.loop.sums.eagerly() if is_eager else nullcontext():
                loss = self._own.training_step(model, batch, num_items)
            control = {
                name: x for name, x in vars(trainer.control).items() if x != before.get(name)
            }
        with overriding(trainer.state, num_input_tokens_seen=0):
            self._own._track_num_input_tokens(batch)
            tokens = trainer.state.num_input_tokens_seen
        result = {"loss": float(loss), "operations": float(self._own.floating_point_ops(batch))}
        return result | {"tokens": tokens, "logs": from_plain(logs), "control": control}


def _is_stock(holder: Any, method: str) -> bool:
    function = getattr(getattr(holder, method), "__func__", None)
    return function is getattr(transformers.Trainer, method)
