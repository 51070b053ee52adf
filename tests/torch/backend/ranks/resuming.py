"""A plain torchrun script that resumes from its checkpoint. Rank 1 dies in the first attempt."""

import os
import shutil
import signal

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def train(checkpoint=None):
    torch.manual_seed(0)
    net, first = torch.nn.Linear(4, 1), 0
    if checkpoint and os.path.exists(checkpoint):
        state, first = torch.load(checkpoint, weights_only=True)
        net.load_state_dict(state)
        print(f"attempt {ATTEMPT} resumes at step {first}")
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first, 6):
        if checkpoint and (dist.get_rank(), ATTEMPT, step) == (1, 0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.manual_seed(2 * step + dist.get_rank())
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if checkpoint and dist.get_rank() == 0:
            torch.save((net.state_dict(), step + 1), "partial")
            os.replace("partial", checkpoint)
        dist.barrier()
    return net.weight


@record
def main():
    assert dist.is_torchelastic_launched()
    dist.init_process_group("gloo")
    assert torch.equal(train("checkpoint"), train())
    print("the same as an undisturbed run")
    dist.destroy_process_group()


@record
def fail():
    raise ValueError("for the record")


main()
try:
    fail()
except ValueError:
    shutil.copy(os.environ["TORCHELASTIC_ERROR_FILE"], f"error-{os.environ['RANK']}.json")
