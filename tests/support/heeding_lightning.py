"""A stock Lightning fit with `PreemptionCallback`. As a script it fits in the folders it gets."""

import random
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from support import heeding
from torch.utils.data import DataLoader

from shoal.lightning import PreemptionCallback, last_checkpoint


class Noisy(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + (torch.rand(4) + random.random() + np.random.rand()) / 10}


class Module(lightning.LightningModule):
    def __init__(self, folder, act):
        super().__init__()
        self.folder, self.act, self.network = folder, act, heeding.network()

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch["x"]), batch["labels"])

    def training_step(self, batch):
        self.act(self.trainer.fit_loop.total_batch_idx + 1)
        heeding.record(self.folder, "rows", batch["row"].tolist())
        self.log("loss", loss := self.loss(batch), on_epoch=True, batch_size=2, sync_dist=True)
        return loss

    def validation_step(self, batch):
        heeding.record(self.folder, "validations", self.loss(batch).item())

    def on_train_epoch_end(self):
        heeding.record(self.folder, "means", self.trainer.callback_metrics["loss_epoch"].item())

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.AdamW(self.parameters(), 0.05), torch.optim.lr_scheduler
        # No epoch improves enough, so each one that is counted lowers the rate.
        plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.999)
        return [optimizer], [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": kinds.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


def fit(folder, act=lambda batch: None, heeds=True, loader=None, callbacks=(), **options):
    Path(folder).mkdir(exist_ok=True)
    lightning.seed_everything(0, verbose=False)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        **settings | options,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*callbacks, *[PreemptionCallback(folder)] * heeds],
    )
    torch.manual_seed(trainer.global_rank)
    module, loader = Module(folder, act), dict(loader or {})
    validation = DataLoader(heeding.rows(2), 2, **loader | {"generator": None})
    if loader.get("generator"):
        loader["generator"] = torch.Generator().manual_seed(3)
    rows = Noisy(heeding.rows(10 * trainer.world_size))  # 5 batches, so the last step is short
    training = DataLoader(rows, 2, shuffle=True, **loader)
    trainer.fit(module, training, validation, ckpt_path=last_checkpoint(folder))
    heeding.record_weights(folder, module.parameters())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        fit(
            name,
            lambda batch, name=name: heeding.await_notice(name, batch),
            heeds=name == "disturbed",
            loader={"num_workers": 1},
            strategy="ddp",
            devices=2,
        )
    assert "shoal.lightning.strategy" not in sys.modules
