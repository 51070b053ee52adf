"""A Lightning classifier of scikit-learn's handwritten digits. Only its strategy is shoal's."""

import hashlib

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

import shoal


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self.net(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.accuracy(self.net(x), y)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main():
    lightning.seed_everything(0)
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))
    training, validation = random_split(digits, [0.8, 0.2])
    model, best = Classifier(), ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = lightning.Trainer(
        strategy=shoal.lightning.ElasticStrategy(),
        accumulate_grad_batches=4,
        max_epochs=10,
        callbacks=[best, EarlyStopping("accuracy", mode="max")],
    )
    trainer.fit(model, DataLoader(training, 32, shuffle=True), DataLoader(validation, 128))
    if trainer.is_global_zero:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        digest = hashlib.sha256(weights).hexdigest()[:16]
        print(f"accuracy {best.best_model_score:.1%}, digest {digest}")


if __name__ == "__main__":
    main()
