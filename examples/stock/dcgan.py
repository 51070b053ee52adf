"""A DCGAN that draws handwritten digits like scikit-learn's."""

import argparse
import hashlib

import torch
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--latent", type=int, default=16, help="the size of the generator's input")
parser.add_argument("--lr", type=float, default=0.002)
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--log-interval", type=int, default=50)
parser.add_argument("--out", default="generator.pt")
args = parser.parse_args()
torch.manual_seed(args.seed)
device = args.device

images = torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32).unsqueeze(1)
loader = DataLoader(TensorDataset(images), args.batch_size, shuffle=True, drop_last=True)

net_g = nn.Sequential(
    nn.ConvTranspose2d(args.latent, 32, 2, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
    nn.Tanh(),
).to(device)
net_d = nn.Sequential(
    nn.Conv2d(1, 16, 4, stride=2, padding=1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(16, 32, 4, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(32),
    nn.LeakyReLU(0.2),
    nn.Conv2d(32, 1, 2),
    nn.Flatten(0),
).to(device)
optimizer_g = optim.Adam(net_g.parameters(), lr=args.lr, betas=(0.5, 0.999))
optimizer_d = optim.Adam(net_d.parameters(), lr=args.lr, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()
is_real = torch.ones(args.batch_size, device=device)
is_fake = torch.zeros(args.batch_size, device=device)

for epoch in range(args.epochs):
    for index, (real,) in enumerate(loader):
        # The discriminator learns to tell real images from generated ones.
        net_d.zero_grad()
        fake = net_g(torch.randn(args.batch_size, args.latent, 1, 1, device=device))
        loss_real = criterion(net_d(real.to(device)), is_real)
        loss_real.backward()
        loss_fake = criterion(net_d(fake.detach()), is_fake)
        loss_fake.backward()
        optimizer_d.step()

        # The generator learns to have its images taken for real.
        net_g.zero_grad()
        loss_g = criterion(net_d(fake), is_real)
        loss_g.backward()
        optimizer_g.step()

        if index % args.log_interval == 0:
            print(f"epoch {epoch}: D {loss_real + loss_fake:.3f}, G {loss_g:.3f}")

weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in net_g.state_dict().values())
print(f"digest {hashlib.sha256(weights).hexdigest()}")
torch.save(net_g.state_dict(), args.out)
