"""Trains each kind of DDP model on Gloo and on shoal, and checks for bitwise identical results."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal.torch  # noqa: F401

DEVICE = os.environ.get("DEVICE", "cpu")


class Net(nn.Module):
    """A small model, with optional sparse gradients and a head that depends on the rank."""

    def __init__(self, sparse, branching):
        super().__init__()
        self.branching = branching
        self.table = nn.Embedding(50, 200, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(200, 4) for _ in range(3))

    def forward(self, words):
        heads = [self.heads[dist.get_rank()]] if self.branching else self.heads
        hidden = self.body(self.table(words))
        return sum(head(hidden) for head in heads)


def power_sgd(group):
    return powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)


def train(group, hook=None, state=lambda group: group, sparse=False, uneven=False, **options):
    torch.manual_seed(dist.get_rank())
    net = Net(sparse, branching="find_unused_parameters" in options).to(DEVICE)
    model = DistributedDataParallel(net, process_group=group, **{"bucket_cap_mb": 0.01, **options})
    if hook:
        model.register_comm_hook(state(group), hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    start = net.body[0].weight.clone()
    with model.join(enable=uneven):
        for _ in range(5 + uneven * dist.get_rank()):
            optimizer.zero_grad()
            model(torch.randint(50, [16], device=DEVICE)).square().mean().backward()
            optimizer.step()
    assert not torch.equal(start, net.body[0].weight)
    return net.state_dict()


if DEVICE == "cuda":
    torch.use_deterministic_algorithms(True)
dist.init_process_group("shoal")
gloo = dist.new_group(backend="gloo")
for name, options in {
    "plain": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True, "static_graph": True},
    "sparse": {"sparse": True},
    "uneven": {"uneven": True},
    "allreduce": {"hook": default_hooks.allreduce_hook},
    "fp16": {"hook": default_hooks.fp16_compress_hook},
    # One bucket, so that the order of its calls does not depend on the threads of Gloo.
    "power": {"hook": powerSGD_hook.powerSGD_hook, "state": power_sgd, "bucket_cap_mb": 25},
}.items():
    ours = train(dist.group.WORLD, **options)
    torch.testing.assert_close(ours, train(gloo, **options), rtol=0, atol=0, msg=name)
    print(name, "matches")

state = train(dist.group.WORLD, powerSGD_hook.powerSGD_hook, power_sgd)
weights = [torch.empty(200, 200, device=DEVICE) for _ in range(2)]
dist.all_gather(weights, state["body.0.weight"])
assert torch.equal(*weights)

if DEVICE == "cuda" or hasattr(torch.cpu.Stream, "record_event"):  # else FSDP needs a GPU
    sharded = fully_shard(nn.Linear(2, 4), mesh=init_device_mesh(DEVICE, (2,)))
    (sharded(torch.ones(2, device=DEVICE)).sum() * (1 + dist.get_rank())).backward()
    assert sharded.bias.grad.full_tensor().tolist() == [1.5] * 4
dist.destroy_process_group()
