"""Keeps a trainer's loggers and checkpoint folders the same through a change of leader."""

import csv
import io
import json
import os
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.logger import _add_prefix
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger

# The attributes by which loggers know their run: a folder's version, W&B's id, and MLflow's.
_RUN_NAMES = ("_version", "_id", "_run_id")


class CsvHistory:
    """A `CSVLogger`'s writer whose rows every worker keeps, so that any can write the whole file.

    Lightning's own would delete the file in a new leader, and lack what the old one left unwritten.
    """

    def __init__(self, logger: CSVLogger) -> None:
        self.rows: list[str] = []  # each in JSON
        self.hparams: dict[str, Any] = {}
        self._logger = logger
        self._columns: list[str] = []
        self._written: int | None = None  # rows in the file, or None if this worker does not write
        vars(logger).update(_experiment=self, log_metrics=self.log_metrics)
        vars(logger).update(log_hyperparams=self._log_hyperparams)

    @property
    def log_dir(self) -> str:
        return self._logger.log_dir

    @property
    def metrics_file_path(self) -> str:
        return os.path.join(self.log_dir, "metrics.csv")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        named = _add_prefix(metrics, self._logger._prefix, self._logger.LOGGER_JOIN_CHAR)
        row = {name: x.item() if hasattr(x, "item") else x for name, x in named.items()}
        row["step"] = len(self.rows) if step is None else step
        self.rows.append(json.dumps(row, default=str))

    def set_writing(self, is_writing: bool) -> None:
        """Stop writing, or write the files anew."""
        self._written, self._columns = 0 if is_writing else None, []
        if is_writing:
            self._logger._fs.makedirs(self.log_dir, exist_ok=True)
            self._log_hyperparams({})
            self.save()

    def save(self) -> None:
        if self._written is None or self._written == len(self.rows):
            return
        rows = [json.loads(row) for row in self.rows[self._written :]]
        columns = sorted(set(self._columns).union(*rows))
        text, is_new = io.StringIO(), columns != self._columns
        writer = csv.DictWriter(text, columns)
        if is_new:
            writer.writeheader()
        writer.writerows(map(json.loads, self.rows) if is_new else rows)
        with self._logger._fs.open(self.metrics_file_path, "wb" if is_new else "ab") as file:
            file.write(text.getvalue().encode())
        self._written, self._columns = len(self.rows), columns

    def _log_hyperparams(self, params: Any = None) -> None:
        self.hparams.update(
            params if isinstance(params, Mapping) else vars(params) if params else {}
        )
        if self._written is not None:
            save_hparams_to_yaml(os.path.join(self.log_dir, "hparams.yaml"), self.hparams)


def histories_of(trainer: Trainer) -> list[CsvHistory]:
    """Return the history of each `CSVLogger`, and give it one if it has none."""
    return [
        history if isinstance(history := logger._experiment, CsvHistory) else CsvHistory(logger)
        for logger in trainer.loggers
        if isinstance(logger, CSVLogger)
    ]


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]


def destinations(trainer: Trainer) -> dict[str, Any]:
    """Return where the trainer logs and saves. Each worker would pick a new version of its own."""
    runs = [{n: vars(log)[n] for n in _RUN_NAMES if n in vars(log)} for log in trainer.loggers]
    return {"runs": runs, "folders": [str(saver.dirpath) for saver in model_checkpoints(trainer)]}


def set_destinations(trainer: Trainer, found: dict[str, Any]) -> None:
    for logger, run in zip(trainer.loggers, found["runs"], strict=False):
        names = {name: x for name, x in run.items() if vars(logger).get(name, x) != x}
        vars(logger).update(names)
        if names and not isinstance(logger, CSVLogger) and hasattr(logger, "_experiment"):
            logger._experiment = None
        if "_id" in names and hasattr(logger, "_wandb_init"):
            logger._wandb_init["id"] = names["_id"]
    for saver, folder in zip(model_checkpoints(trainer), found["folders"], strict=False):
        saver.dirpath = folder
