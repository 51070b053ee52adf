"""Validation of the arguments of training calls. Each check returns a normalised value."""

import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.collective.arguments import whole_number as whole_number
from shoal.errors import InvalidArgument
from shoal.training.replica import TrainingOptions

MAX_PARTITIONS = 1_000_000


def training_options(
    *,
    partitions: Any,
    iterations: Any,
    seed: Any,
    threads: Any,
    load: Callable[[int], Any] | None,
    checkpoint: Any,
    checkpoint_every: Any,
    round_timeout: Any,
    rebalance: Any,
    chunk_bytes: Any = None,
    keep_checkpoints: Any = 1,
    reduce: str = "sum",
) -> TrainingOptions:
    """Validate the arguments that `iterate`, `train` and `Run` share, and return them."""
    timeout = math.inf if round_timeout is None else seconds("round_timeout", round_timeout)
    if timeout == 0:
        raise InvalidArgument("round_timeout must be above 0 seconds, or None for no limit.")
    return TrainingOptions(
        partitions=whole_number("partitions", partitions, 1, MAX_PARTITIONS),
        iterations=None if iterations is None else whole_number("iterations", iterations, 0),
        seed=whole_number("seed", seed, 0),
        threads=whole_number("threads", threads, 1),
        load=load,
        checkpoint=directory("checkpoint", checkpoint),
        checkpoint_every=seconds("checkpoint_every", checkpoint_every),
        keep_checkpoints=whole_number("keep_checkpoints", keep_checkpoints, 1),
        round_timeout=None if timeout == math.inf else timeout,
        rebalance=bool(rebalance),
        chunk_bytes=None if chunk_bytes is None else whole_number("chunk_bytes", chunk_bytes, 1),
        reduce=reduce,
    )


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidArgument(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
    return float(value)


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise InvalidArgument(f"{name} must be a function, not {type(value).__name__}.")
    return value  # type: ignore[no-any-return]


def directory(name: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidArgument(f"{name} must be the path of a directory, not {value!r}.")
    return Path(os.path.expanduser(value)).absolute()
