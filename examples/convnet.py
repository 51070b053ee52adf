"""A small convolutional network on scikit-learn's handwritten digits.

python examples/convnet.py                       one process
shoal run -n 2:4 -- python examples/convnet.py   up to four, with bitwise identical results
"""

import hashlib

import torch
from sklearn.datasets import load_digits
from torch import nn

import shoal.torch

PARTITIONS = 4
STEPS = 100
BATCH = 32  # for each partition

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images = torch.tensor(pixels / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
labels = torch.tensor(digits)
test_rows, train_rows = torch.randperm(len(images)).tensor_split([360])

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(32 * 4 * 4, 10),
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)


def load(partition):
    rows = train_rows[partition::PARTITIONS]
    return images[rows], labels[rows]


def loss(model, data, step):
    x, y = data
    batch = torch.randperm(len(x))[:BATCH]  # shoal seeds torch from the step and the partition
    return nn.functional.cross_entropy(model(x[batch]), y[batch])


@torch.no_grad()
def accuracy():
    guesses = model.eval()(images[test_rows]).argmax(dim=1)
    return (guesses == labels[test_rows]).float().mean().item()


def log(report):
    if report.step % 20 == 0:
        print(f"step {report.step}: loss {report.loss:.3f}, accuracy {accuracy():.2%}")


result = shoal.torch.train(
    model,
    optimizer,
    scheduler=scheduler,
    partitions=PARTITIONS,
    steps=STEPS,
    load=load,
    loss=loss,
    on_step=log,
)
if result.is_leader:
    state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"accuracy {accuracy():.2%}")
    print(f"digest {hashlib.sha256(state).hexdigest()}")
