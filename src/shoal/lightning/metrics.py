"""Passes what Lightning sends to its loggers on to the job's metrics, also if it has no logger."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from shoal.protocol import environment
from shoal.training.metrics.recording import log_numbers


def forward_logs(trainer: Trainer) -> None:
    """Forward the trainer's logs from now on. A logger of its own would change `trainer.logger`."""
    if environment.SECRET in os.environ:
        vars(trainer._logger_connector)["log_metrics"] = partial(_log_metrics, trainer)


def _log_metrics(trainer: Trainer, metrics: Mapping[str, Any], step: int | None = None) -> None:
    if metrics:
        values, at = dict(metrics), step
        if at is None:  # as Lightning chooses it
            values.setdefault("epoch", trainer.current_epoch)
            at = int(values.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
        log_numbers(values, at)
    connector: Any = trainer._logger_connector
    type(connector).log_metrics(connector, metrics, step)
