"""`shoal.torch.train`: elastic data-parallel training, bitwise identical for any worker count."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from shoal.torch.seeding import reseed
from shoal.torch.trainer import checks
from shoal.torch.trainer.callbacks import Report
from shoal.torch.trainer.train_loop import TrainLoop
from shoal.torch.trainer.train_replica import TrainReplica
from shoal.training import arguments
from shoal.training.context import current, unwrapping

Model = TypeVar("Model", bound=torch.nn.Module)
Data = TypeVar("Data")


@dataclass(frozen=True)
class Result:
    """What `train` returns. It is the same in every worker, but `is_leader` is true in only one.

    Attributes:
        steps: The steps taken, resumed ones too.
        loss: The mean loss of the last step, or NaN if there was none.
        stopped: Whether `on_step` ended the training before its last step.
    """

    steps: int
    loss: float
    stopped: bool
    is_leader: bool


def train(
    model: Model,
    optimizer: torch.optim.Optimizer,
    *,
    partitions: int,
    steps: int | None,
    load: Callable[[int], Data],
    loss: Callable[[Model, Data, int], torch.Tensor],
    scheduler: Any = None,
    on_step: Callable[[Report], object] | None = None,
    clip_norm: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    threads: int = 1,
    seed: int = 0,
    round_timeout: float | None = None,
    rebalance: bool = True,
    state: Mapping[str, Any] | None = None,
) -> Result:
    """Train a model, updating it, the optimizer and the scheduler in place in every worker.

    A step applies the mean of the partitions' gradients, and buffers follow partition 0. The
    result is bitwise identical for any number of workers, whichever of them die on the way.

    Args:
        model: If workers start with different weights, one worker's are used.
        optimizer: Any that needs no closure.
        partitions: Into how many parts the data is cut. The exact result depends on this number.
        steps: At most this many. None runs until `on_step` says to stop.
        load: Called once for each partition that a worker takes.
        loss: Called as `loss(model, data, step)`. It may run more than once for a step.
        scheduler: Stepped after every step; `ReduceLROnPlateau` with the mean loss.
        on_step: Called on the leader with a `Report` after each step. Return True to stop.
        clip_norm: Scale the mean gradient down to at most this 2-norm.
        checkpoint: A directory to save to and resume from, also across jobs.
        checkpoint_every: Seconds between background checkpoints.
        threads: Threads of torch and the math libraries. The exact result depends on this number.
        seed: With the step and the partition, it seeds the global random generators.
        round_timeout: Replace a worker that spends more seconds than this on one step.
        rebalance: Move partitions away from a worker that is steadily slower.
        state: Further objects to hand over and save, by name, as for `Run`.
    """
    checks.require_trainable(model, optimizer, scheduler)
    checks.require_loss(loss)
    options = arguments.training_options(
        partitions=partitions,
        iterations=None if steps is None else arguments.whole_number("steps", steps, 0),
        seed=seed,
        threads=threads,
        load=partial(_load, arguments.function("load", load), seed),
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        round_timeout=round_timeout,
        rebalance=rebalance,
    )
    replica = TrainReplica(model, optimizer, scheduler, {} if state is None else state, options)
    loop = TrainLoop(
        replica,
        arguments.function("loss", loss),
        None if on_step is None else arguments.function("on_step", on_step),
        checks.clip_limit(clip_norm),
    )
    is_leader = unwrapping(loop.run)
    replica.state.drop_gradients()
    assert replica.version is not None
    rounds, _, stopped = replica.version
    return Result(rounds - stopped, replica.last["loss"], stopped, is_leader)


def _load(load: Callable[[int], Any], seed: int, partition: int) -> Any:
    reseed(seed, "load", current())
    return load(partition)
