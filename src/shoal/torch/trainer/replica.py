"""A `Replica` in which every worker applies the optimizer to the same reduced gradient.

    on_step (leader) ─ verdict ─ backward passes ─ reduce ─ broadcast ─ optimizer (everyone)

Nothing changes before the last of these, which needs no peer. A step's `on_step` call opens the
next round, so that it sees the updated model and a new leader can make it again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shoal.errors import InvalidArgument
from shoal.torch.trainer.callbacks import Report, wants_stop
from shoal.torch.trainer.gradient_sums import GradientSum
from shoal.torch.trainer.gradients import Gradients
from shoal.torch.trainer.seeding import reseed
from shoal.torch.trainer.state_dict import from_plain, pack, share, to_plain
from shoal.torch.trainer.train_state import TrainState
from shoal.training.context import TaskContext, call_user
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Snapshot, StateVersion, TrainingOptions
from shoal.training.state.packing import Packed
from shoal.training.worker_group import WorkerGroup


class TorchReplica:
    """A stop takes a round of its own, so a stamp that is done has one more round than steps."""

    def __init__(
        self,
        learner: TrainState,
        schedule: TrainingOptions,
        loss: Callable[..., Any],
        on_step: Callable[[Report], Any] | None,
        clip_norm: float | None,
    ) -> None:
        self.gradients = Gradients(learner)
        self.stamp: StateVersion | None = None
        # Plain values, which are replaced and never changed.
        self.last: dict[str, Any] = {"loss": math.nan, "grad_norm": math.nan, "memory": {}}
        self._learner, self._schedule = learner, schedule
        self._loss, self._on_step, self._clip_norm = loss, on_step, clip_norm
        self._latch = learner.latch
        # What this round has produced so far, in case it is repeated.
        self._verdict: Packed | None = None
        self._first_buffers: dict[str, Any] = {}

    def initial_state(self) -> Packed:
        return pack(self._learner.state() | {"last": self.last}, "the training state")

    def shapes(self) -> dict[str, str]:
        return self._learner.shapes()

    def snapshot(self) -> Snapshot:
        with self._latch.reading():
            assert self.stamp is not None
            return Snapshot(self.stamp, self.initial_state())

    def adopt(self, snapshot: Snapshot) -> None:
        state = snapshot.state.unpack(writable=True)
        last = pack(state["last"], "the state").unpack(writable=True)  # a view would pin it all
        with self._latch.changing():
            self._learner.load(state)
            self._arrive(snapshot.stamp, last)

    def step(self, team: WorkerGroup, shelf: PartitionCache) -> bool:
        assert self.stamp is not None
        step, mesh, leader = self.stamp.rounds, team.mesh, team.plan.root
        verdict = share(mesh, leader, self.judge(team.call) if team.is_leader else None)
        if verdict["stop"]:
            with self._latch.changing():
                last = self.last | {"memory": verdict["memory"]}
                self._arrive(StateVersion(step + 1, team.generation, is_done=True), last)
            return False

        packed = self.gradients.run(team, partial(self._run_partition, team, shelf, step))
        total = None if packed is None else self.gradients.view(packed)
        header = share(mesh, leader, self._sum_up(team, step, total) if total else None)
        total = total or self.gradients.view(self.gradients.room_for_total())
        mesh.broadcast(total.packed.buffer, leader)

        loss = float(total.loss[0]) / self._schedule.partitions
        last = {"loss": loss, "grad_norm": header["norm"], "memory": verdict["memory"]}
        here = TaskContext("the optimizer", self._schedule.seed, step, None)
        with self._latch.changing():
            team.call(here, self._apply, here, total, header, loss)
            self._arrive(StateVersion(step + 1, team.generation), last)
        return bool(header["pause"])

    def judge(self, call: Callable[..., Any] = call_user) -> Packed:
        """Tell `on_step` of the last step, unless this worker has done so."""
        assert self.stamp is not None
        if self._verdict is None:
            stop, memory = False, self.last["memory"]
            if self._on_step is not None and self.stamp.rounds and not self.stamp.is_done:
                step, last = self.stamp.rounds - 1, self.last
                report = Report(step, last["loss"], last["grad_norm"], from_plain(memory))
                here = TaskContext("on_step", self._schedule.seed, step, None)
                reseed(self._schedule.seed, "on_step", here)
                with self._learner.undisturbed("on_step", is_strict=True):
                    stop = wants_stop(call(here, self._on_step, report))
                memory = to_plain(report.memory, "on_step's memory")
            self._verdict = pack({"stop": stop, "memory": memory}, "on_step's memory")
        return self._verdict

    def _run_partition(
        self, team: WorkerGroup, shelf: PartitionCache, step: int, partition: int
    ) -> float:
        data, here = shelf.get(partition), TaskContext("loss", self._schedule.seed, step, partition)
        reseed(self._schedule.seed, "loss", here)
        self._learner.drop_gradients()
        with self._learner.undisturbed("loss"):
            loss: float = team.call(here, self._forward_and_backward, data, step)
            if partition == 0:  # its owner is the leader
                self._first_buffers = self._learner.buffers.changes()
        return loss

    def _forward_and_backward(self, data: Any, step: int) -> float:
        torch.clear_autocast_cache()  # an autocast around `train` would keep old weights
        # A GPU's backward pass would get a thread of its own, which knows no `shoal.current()`.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            with self.gradients.forward_only():
                loss = self._loss(self._learner.model, data, step)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                got = getattr(loss, "shape", type(loss).__name__)
                raise InvalidArgument(f"loss must return a tensor of one number, not {got}.")
            if loss.requires_grad:  # a partition with nothing to learn from may return a constant
                (loss / self._schedule.partitions).backward()  # type: ignore[no-untyped-call]
        return float(loss.detach())

    def _sum_up(self, team: WorkerGroup, step: int, total: GradientSum) -> Packed:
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
        return pack(header | {"pause": team.wants_pause()}, "the model's buffers")

    def _apply(
        self, here: TaskContext, total: GradientSum, header: dict[str, Any], loss: float
    ) -> None:
        learner = self._learner
        reseed(self._schedule.seed, "optimizer", here)
        learner.buffers.write(header["buffers"])
        learner.drop_gradients()
        total.hand_over(header["scale"])
        learner.step(loss)
        learner.drop_gradients()
        learner.buffers.keep()

    def _arrive(self, stamp: StateVersion, last: dict[str, Any]) -> None:
        self.stamp, self.last = stamp, last
        self._verdict, self._first_buffers = None, {}
        self.gradients.forget()
        if self._schedule.is_over(stamp):
            self.gradients.release()  # the last save needs the room
