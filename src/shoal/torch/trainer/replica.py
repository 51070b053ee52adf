"""One step of `train`, in which every worker applies the optimizer to the same reduced gradient.

    on_step (leader) ─ decision ─ backward passes ─ reduce ─ broadcast ─ optimizer (everyone)

Nothing changes before the last of these, which needs no peer. A step's `on_step` call opens the
next iteration, so that it sees the updated model and a new leader can make it again.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shoal.errors import InvalidArgument
from shoal.torch.trainer import unfinished
from shoal.torch.trainer.callbacks import Report, wants_stop
from shoal.torch.trainer.gradient_sums import GradientSum
from shoal.torch.trainer.gradients import Gradients
from shoal.torch.trainer.seeding import reseed
from shoal.torch.trainer.settings import fixed_settings, settings_in, warn_of_overrides
from shoal.torch.trainer.state_dict import broadcast_value, from_plain, pack, to_plain
from shoal.torch.trainer.train_state import TrainState
from shoal.training.context import TaskContext, call_user
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Snapshot, StateVersion, TrainingOptions
from shoal.training.state.packing import Packed
from shoal.training.worker_group import WorkerGroup


class TorchReplica:
    """One worker's copy of a `train` computation, updated in place.

    A stop from `on_step` takes an iteration of its own, so a version with `is_done` counts one more
    iteration than there were steps.
    """

    def __init__(
        self,
        train_state: TrainState,
        options: TrainingOptions,
        loss: Callable[..., Any],
        on_step: Callable[[Report], Any] | None,
        clip_norm: float | None,
    ) -> None:
        self.gradients = Gradients(train_state)
        self.version: StateVersion | None = None
        # Plain values, which are replaced and never changed.
        self.last: dict[str, Any] = {"loss": math.nan, "grad_norm": math.nan, "memory": {}}
        self._train_state, self._options = train_state, options
        self._loss, self._on_step, self._clip_norm = loss, on_step, clip_norm
        self._lock = train_state.lock
        # What this iteration has produced so far, in case it is repeated.
        self._decision: Packed | None = None
        self._first_buffers: dict[str, Any] = {}
        # The settings with which the training began, as JSON. A checkpoint may lack them.
        self._first_settings: str | None = json.dumps(train_state.settings())

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """If an exception ends the block, let the next call with this model go on from there."""
        try:
            yield
        except BaseException:
            if self.version is not None and (self.version.rounds or self._lock.has_failed):
                unfinished.remember(
                    self._train_state, self._options, self.version, self.last, self._first_settings
                )
            raise
        unfinished.forget(self._train_state.model)

    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        earlier = unfinished.recall(self._train_state.model)
        if saved is not None:
            self._warn_of_overrides(saved.state.unpack(writable=False), earlier)
            return saved
        version = StateVersion(0, generation)
        if earlier is not None and earlier.can_resume(self._train_state, self._options):
            version, self.last = earlier.version._replace(generation=generation), earlier.last
            self._first_settings = earlier.first_settings
        return Snapshot(version, self._pack())

    def shapes(self) -> dict[str, str]:
        return self._train_state.shapes()

    def snapshot(self) -> Snapshot:
        with self._lock.reading():
            assert self.version is not None
            return Snapshot(self.version, self._pack())

    def load_snapshot(self, snapshot: Snapshot) -> None:
        state = snapshot.state.unpack(writable=True)
        last = pack(state["last"], "the state").unpack(writable=True)  # a view would pin it all
        with self._lock.changing():
            self._train_state.load(state)
            self._first_settings = state.get("settings")
            self._advance_to(snapshot.version, last)

    def step(self, group: WorkerGroup, cache: PartitionCache) -> bool:
        assert self.version is not None
        step, mesh, leader = self.version.rounds, group.mesh, group.plan.root
        decision = broadcast_value(
            mesh, leader, self.run_on_step(group.call) if group.is_leader else None
        )
        if decision["stop"]:
            with self._lock.changing():
                last = self.last | {"memory": decision["memory"]}
                self._advance_to(StateVersion(step + 1, group.generation, is_done=True), last)
            return False

        packed = self.gradients.run(group, partial(self._run_partition, group, cache, step))
        total = None if packed is None else self.gradients.view(packed)
        header = broadcast_value(
            mesh, leader, self._make_header(group, step, total) if total else None
        )
        total = total or self.gradients.view(self.gradients.buffer_for_total())
        mesh.broadcast(total.packed.buffer, leader)

        loss = float(total.loss[0]) / self._options.partitions
        last = {"loss": loss, "grad_norm": header["norm"], "memory": decision["memory"]}
        context = TaskContext("the optimizer", self._options.seed, step, None)
        with self._lock.changing():
            group.call(context, self._apply, context, total, header, loss)
            self._advance_to(StateVersion(step + 1, group.generation), last)
        return bool(header["pause"])

    def run_on_step(self, call: Callable[..., Any] = call_user) -> Packed:
        """Call `on_step` for the last step, and return its stop decision and its memory, packed.

        The answer is cached, so a step repeated after a failure does not call it again here.
        """
        assert self.version is not None
        if self._decision is None:
            stop, memory = False, self.last["memory"]
            if self._on_step is not None and self.version.rounds and not self.version.is_done:
                step, last = self.version.rounds - 1, self.last
                report = Report(step, last["loss"], last["grad_norm"], from_plain(memory))
                context = TaskContext("on_step", self._options.seed, step, None)
                reseed(self._options.seed, "on_step", context)
                with self._train_state.isolated("on_step", is_strict=True):
                    stop = wants_stop(call(context, self._on_step, report))
                memory = to_plain(report.memory, "on_step's memory")
            self._decision = pack({"stop": stop, "memory": memory}, "on_step's memory")
        return self._decision

    def _pack(self) -> Packed:
        more = {"last": self.last, "settings": self._first_settings}
        return pack(self._train_state.state() | more, "the training state")

    def _warn_of_overrides(
        self, saved: dict[str, Any], earlier: unfinished.UnfinishedCall | None
    ) -> None:
        """Say in which settings the state of a checkpoint overrides the script."""
        ours = self._train_state
        script = ours.settings()
        latest = settings_in(saved["optimizer"]["param_groups"], saved["scheduler"])
        if earlier is not None and earlier.has_optimizer_of(ours):
            # The rest of the values are those that training left, and not the script's.
            script, first = dict(script.items() - earlier.settings.items()), latest
        elif saved.get("settings") is not None:
            first = json.loads(saved["settings"])
        else:
            first = fixed_settings(latest, ours.optimizer, ours.scheduler)
        warn_of_overrides(script, first, latest)

    def _run_partition(
        self, group: WorkerGroup, cache: PartitionCache, step: int, partition: int
    ) -> float:
        data, context = (
            cache.get(partition),
            TaskContext("loss", self._options.seed, step, partition),
        )
        reseed(self._options.seed, "loss", context)
        self._train_state.drop_gradients()
        with self._train_state.isolated("loss"):
            loss: float = group.call(context, self._forward_and_backward, data, step)
            if partition == 0:  # its owner is the leader
                self._first_buffers = self._train_state.buffers.changes()
        return loss

    def _forward_and_backward(self, data: Any, step: int) -> float:
        torch.clear_autocast_cache()  # an autocast around `train` would keep old weights
        # A GPU's backward pass would get a thread of its own, which knows no `shoal.current()`.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            with self.gradients.forward_only():
                loss = self._loss(self._train_state.model, data, step)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                got = getattr(loss, "shape", type(loss).__name__)
                raise InvalidArgument(f"loss must return a tensor of one number, not {got}.")
            if loss.requires_grad:  # a partition with nothing to learn from may return a constant
                (loss / self._options.partitions).backward()  # type: ignore[no-untyped-call]
        return float(loss.detach())

    def _make_header(self, group: WorkerGroup, step: int, total: GradientSum) -> Packed:
        """Return what the leader sends ahead of the total: norm, clip scale, buffers and pause."""
        if not total.used():
            raise InvalidArgument(
                f"in step {step}, no partition's loss depends on a parameter of the optimizer. "
                "Compute it from the model, without detach() or no_grad()."
            )
        is_needed = self._on_step is not None or self._clip_norm is not None
        norm = total.norm() if is_needed else math.nan
        # The same rule as that of torch.nn.utils.clip_grad_norm_.
        scale = 1.0 if self._clip_norm is None else min(self._clip_norm / (norm + 1e-6), 1.0)
        header = {"norm": norm, "scale": scale, "buffers": self._first_buffers}
        return pack(header | {"pause": group.wants_pause()}, "the model's buffers")

    def _apply(
        self, context: TaskContext, total: GradientSum, header: dict[str, Any], loss: float
    ) -> None:
        train_state = self._train_state
        reseed(self._options.seed, "optimizer", context)
        train_state.buffers.write(header["buffers"])
        train_state.drop_gradients()
        total.set_grads(header["scale"])
        train_state.step(loss)
        train_state.drop_gradients()
        train_state.buffers.commit()

    def _advance_to(self, version: StateVersion, last: dict[str, Any]) -> None:
        """Move to a new state version, and drop what was cached for the previous step."""
        self.version, self.last = version, last
        self._decision, self._first_buffers = None, {}
        self.gradients.clear_subtotals()
        if self._options.is_over(version):
            self.gradients.release()  # the last checkpoint needs the memory
