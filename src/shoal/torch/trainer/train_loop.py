"""The loop of `train`, over a `Run` whose partitions each have data of their own."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.errors import InvalidArgument
from shoal.torch.loop.exchanges import PassResult
from shoal.torch.loop.loop import Loop, Outcome, plain_copy
from shoal.torch.loop.run import Run
from shoal.torch.seeding import reseed
from shoal.torch.state.state_dict import from_plain
from shoal.torch.trainer.callbacks import Report, wants_stop
from shoal.torch.trainer.train_replica import TrainReplica
from shoal.training.context import TaskContext, call_user
from shoal.training.metrics.recording import log_numbers
from shoal.util.notices import warn

_REMEDY = "Change parameters in optimizer.register_step_post_hook instead."


class TrainLoop:
    """Calls the user's functions for each step.

    A step's `on_step` call opens the next, so that it sees the updated model and a new leader can
    make it again. A stop therefore takes an iteration of its own.
    """

    def __init__(
        self,
        replica: TrainReplica,
        loss: Callable[..., Any],
        on_step: Callable[[Report], Any] | None,
        clip_norm: float | None,
    ) -> None:
        self._replica, self._loss, self._on_step, self._clip_norm = (
            replica,
            loss,
            on_step,
            clip_norm,
        )
        self._loop = Loop(replica, replica.trained, remedy=_REMEDY, is_seeded=False)
        self._has_warned = False

    def run(self) -> bool:
        """Train to the end, and return whether this worker is the leader."""
        replica, loop = self._replica, self._loop
        with (
            replica.resumable(),
            loop.sums.hooked(),
            Run({}, threads=replica.options.threads) as run,
        ):
            for step in run._iterate(loop):
                memory = replica.last["memory"]
                if self._on_step is not None and step:
                    wants_to_stop, memory = loop.on_leader(self._report, "on_step")
                    if wants_to_stop:
                        replica.last["memory"] = memory
                        break
                self._update(step, self._backward(step), memory)
            else:
                if self._on_step is not None and run.is_leader:
                    self._report_last_step()
        return run.is_leader

    def _report(self) -> tuple[bool, dict[Any, Any]]:
        """Call `on_step` for the last finished step. Return whether to stop, and its memory."""
        assert self._on_step is not None
        last, step = self._replica.last, self._replica.rounds - 1
        memory = from_plain(plain_copy(last["memory"], "on_step's memory"))
        report = Report(step, last["loss"], last["grad_norm"], memory)
        with self._replica.guarded("on_step", is_strict=True):
            answer = self._call("on_step", "on_step", step, None, self._on_step, report)
        plain_copy(memory, "on_step's memory")  # so that an error names it
        return wants_stop(answer), memory

    def _report_last_step(self) -> None:
        """Call `on_step` for the final step, which has no next one to do so."""
        assert self._replica.version is not None
        if self._replica.rounds and not self._replica.version.is_done:
            isolation = self._loop.isolate()
            try:
                self._report()
            finally:
                isolation.roll_back()
            isolation.require_unchanged("on_step")

    def _backward(self, step: int) -> PassResult:
        replica, loop, losses = self._replica, self._loop, dict[int, Any]()
        outcome = Outcome(loop.backward_pass(replica.options.partitions, "loss", losses))
        with outcome as partitions:
            for partition in partitions:
                work = partial(self._forward_and_backward, self._data(partition), step)
                replica.state.drop_gradients()
                with replica.guarded("loss"):
                    losses[partition] = self._call("loss", "loss", step, partition, work)
        result: PassResult = outcome.value
        return result

    def _data(self, partition: int) -> Any:
        data = self._loop.call.cache.get(partition)
        if isinstance(data, Iterator) and not self._has_warned:
            self._has_warned = True
            warn(
                f"load returned an iterator, a {type(data).__name__}, which starts again when its "
                "partition moves or the run resumes, so the result can change. Pick each batch by "
                "the step's number, or give a DataLoader to shoal.torch.Run."
            )
        return data

    def _forward_and_backward(self, data: Any, step: int) -> float:
        replica = self._replica
        # A GPU's backward pass would get a thread of its own, which knows no `shoal.current()`.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss = self._loss(replica.model, data, step)
            # It may run a backward pass of its own, as for an adversarial input.
            if any(p.grad is not None and p.grad.to_dense().any() for p in replica.trained):
                raise InvalidArgument(
                    "loss called backward(), which train does itself. Just return the loss, or "
                    "call model.zero_grad() after a backward pass that it needs for something else."
                )
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                got = getattr(loss, "shape", type(loss).__name__)
                raise InvalidArgument(f"loss must return a tensor of one number, not {got}.")
            if loss.requires_grad:  # a partition with nothing to learn from may return a constant
                with self._loop.sums.eagerly():
                    (loss / replica.options.partitions).backward()  # type: ignore[no-untyped-call]
        return float(loss.detach())

    def _update(self, step: int, result: PassResult, memory: dict[Any, Any]) -> None:
        replica, total, count = self._replica, result.gradients, len(result.values)
        if not total.gradients:
            raise InvalidArgument(
                f"in step {step}, no partition's loss depends on a parameter of the optimizer. "
                "Compute it from the model, without detach() or no_grad()."
            )
        loss = _tree_sum(result.values, PartitionRange(0, count)) / count
        is_needed = self._on_step is not None or self._clip_norm is not None
        norm = total.norm() if is_needed else math.nan
        # The same rule as that of torch.nn.utils.clip_grad_norm_.
        scale = 1.0 if self._clip_norm is None else min(self._clip_norm / (norm + 1e-6), 1.0)
        replica.state.drop_gradients()
        total.set_grads(factor=scale)
        self._call("the optimizer", "optimizer", step, None, self._step_optimizer, loss)
        replica.state.drop_gradients()
        replica.last.update(loss=loss, grad_norm=norm, memory=memory)
        log_numbers({"loss": loss, "grad_norm": norm} if is_needed else {"loss": loss}, step)

    def _step_optimizer(self, loss: float) -> None:
        self._replica.optimizer.step()
        if isinstance(scheduler := self._replica.scheduler, ReduceLROnPlateau):
            scheduler.step(loss)
        elif scheduler is not None:
            scheduler.step()

    def _call(
        self,
        name: str,
        stream: str,
        step: int,
        partition: int | None,
        function: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Call a user's function with `shoal.current()` set, and the generators at `stream`."""
        context = TaskContext(name, self._replica.options.seed, step, partition)
        reseed(self._replica.options.seed, stream, context)
        return call_user(context, function, *arguments)


def _tree_sum(values: list[float], span: PartitionRange) -> float:
    if span.stop - span.start == 1:
        return values[span.start]
    left, right = span.halves()
    return _tree_sum(values, left) + _tree_sum(values, right)
