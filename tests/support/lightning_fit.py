"""A Lightning script for fault injection: `python lightning_fit.py SETTINGS_JSON`.

It uses the faults and the journal of `trainer.py`, and has all that could make workers differ:
shuffling, dropout, buffers, metrics, lists of outputs, three schedulers and the usual callbacks.
"""

import csv
import json
import os
import sys
import time
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import shoal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer as faults
from support.torch_trainer import digest

PARTITIONS = 4
STEPS_IN_EPOCH = 3  # of 4, 4 and 2 batches
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def note(point, **facts):
    if __name__ == "__main__":
        faults.record(point, **facts)
        faults.fault_point(point, **facts)


def rows(count):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x[:, :3].argmax(1))


class Data(lightning.LightningDataModule):
    def __init__(self, is_random=True):
        super().__init__()
        self.is_random = is_random

    def train_dataloader(self):
        return DataLoader(rows(48), batch_size=5, shuffle=self.is_random)

    def val_dataloader(self):
        return DataLoader(rows(14), batch_size=5)

    test_dataloader = predict_dataloader = val_dataloader


class Classifier(lightning.LightningModule):
    def __init__(self, is_random=True, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        noisy = [nn.BatchNorm1d(16), nn.Dropout(0.3)] if is_random else []
        self.net = nn.Sequential(nn.Linear(8, 16), *noisy, nn.Tanh(), nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = torchmetrics.Precision, torchmetrics.Recall
        self.scores = torchmetrics.MetricCollection(
            [score("multiclass", num_classes=3, average="macro") for score in scores]
        )
        self.losses, self.held_out = [], []

    def on_train_epoch_start(self):
        self.net.smoothing = 0.1 / (1 + self.current_epoch)  # no state holds this

    def training_step(self, batch, batch_idx):
        note("batch", step=self.global_step, index=batch_idx)
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1], label_smoothing=self.net.smoothing)
        self.accuracy(logits, batch[1])
        self.scores.update(logits, batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        return {"loss": loss, "rows": len(logits)}

    def on_before_optimizer_step(self, optimizer):
        note("update", step=self.global_step)
        time.sleep(faults.SETTINGS.get("pause", 0))
        self.log("gradient", self.net[0].weight.grad.norm())

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max())
        self.losses.clear()
        if faults.SETTINGS.get("until_told"):
            self.trainer.should_stop |= self.trainer.strategy.broadcast(Path("enough").exists())

    def validation_step(self, batch, batch_idx):
        note("validation", step=self.global_step)
        self.held_out.append(nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.held_out).mean())
        self.held_out.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.8, patience=0)
        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class BatchSums(lightning.Callback):
    """A callback that looks at every batch and output, and has a state."""

    def __init__(self):
        self.total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total += float(batch[0].sum()) * outputs["rows"]
        module.log("total", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class HalfWritten(TorchCheckpointIO):
    """A writer of checkpoints that can be killed with half a file written."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(path).write_bytes(b"half")
        note("save", step=checkpoint["global_step"])
        super().save_checkpoint(checkpoint, path)


def run(settings, directory, *, strategy=None, ckpt_path=None):
    """Fit and test. Return the outcome, which must be equal in all workers, and the trainer."""
    is_random = settings.get("is_random", True)
    last = settings.get("hooks", 0) == 1 or "link"
    saver = callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=last)
    # It stops when the loss has not risen for this long.
    stopper = callbacks.EarlyStopping(
        "val_loss", mode="max", patience=settings.get("patience", 999)
    )
    used = [saver, stopper, callbacks.LearningRateMonitor("step"), *settings.get("callbacks", [])]
    used += [BatchSums(), callbacks.EMAWeightAveraging(decay=0.5)] * settings.get("hooks", 0)
    trainer = lightning.Trainer(
        strategy=strategy or shoal.lightning.ElasticStrategy(**settings.get("options", {})),
        accumulate_grad_batches=PARTITIONS,
        max_epochs=settings.get("epochs", -1),
        gradient_clip_val=0.5,
        log_every_n_steps=1,
        logger=CSVLogger(directory),
        callbacks=used,
        plugins=[HalfWritten()],
        **(QUIET | settings.get("trainer", {})),
    )
    model, data = Classifier(is_random), Data(is_random)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    note("fitted", leader=trainer.is_global_zero)
    outcome = {
        "digest": digest(model, *trainer.optimizers),
        "epochs": trainer.current_epoch,
        "steps": trainer.global_step,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "best": os.path.relpath(saver.best_model_path, directory),
    }
    outcome["test"] = trainer.test(datamodule=data, ckpt_path="best", verbose=False)
    outcome["predicted"] = torch.cat(trainer.predict(model, data)).tolist()
    return outcome, trainer


def files(directory):
    """Return the logged rows, and the digest of each checkpoint by its path."""
    (history,) = Path(directory).glob("lightning_logs/*/metrics.csv")
    found = {}
    for path in Path(directory).glob("lightning_logs/*/*/*.ckpt"):
        saved = Classifier.load_from_checkpoint(path)
        found[str(path.relative_to(directory))] = digest(saved)
    assert len(list(Path(directory).glob("lightning_logs/*"))) == 1
    return list(csv.DictReader(history.read_text().splitlines())), found


if __name__ == "__main__":
    faults.SETTINGS.update(json.loads(sys.argv[1]))
    outcome, trainer = run(faults.SETTINGS, ".")
    faults.record("result", outcome=outcome, leader=trainer.is_global_zero)
