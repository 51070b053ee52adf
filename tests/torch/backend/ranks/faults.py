"""Checks that rank 0 gets an error and can carry on when rank 1 dies or hangs, outside any job.

Prints each case's name and rank 0's exit code. Ranks are forked, to import torch only once, and
end as any script does, with the interpreter's shutdown.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal.torch  # noqa: F401
from shoal.errors import PeerLost, PeerTimeout


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def backward(rank):
    net = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))
    model = DistributedDataParallel(net, bucket_cap_mb=0.1)
    for _ in range(2):
        model(torch.ones(300)).sum().backward()
    if rank:
        net[2].weight.register_hook(die)
    loss = model(torch.ones(300)).sum()
    with pytest.raises(RuntimeError, match="lost rank 1"):
        loss.backward()
    dist.destroy_process_group()
    dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
    DistributedDataParallel(nn.Linear(2, 2))(torch.ones(2)).sum().backward()


def collective(rank):
    if rank:
        die()
    with pytest.raises(PeerLost, match="lost rank 1"):
        dist.recv(torch.ones(1))
    with pytest.raises(PeerLost, match="lost rank 1"):
        dist.send(torch.ones(5_000_000), 1)
    for _ in range(2):
        with pytest.raises(PeerLost, match="lost rank 1"):
            dist.all_reduce(torch.ones(1_000_000))


def slow_call(rank):
    if rank:
        signal.pause()
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=0.2)
    with pytest.raises(PeerTimeout, match=r"waited 0\.2 s for rank 1"):
        dist.group.WORLD.barrier(options).wait()


def slow_message(rank):
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank:
        signal.pause()
    with pytest.raises(PeerTimeout, match="waited 3 s to receive tag 0 from rank 1"):
        dist.recv(torch.ones(1), 1, group)


def absent(rank):
    if rank:
        signal.pause()
    with pytest.raises(PeerTimeout, match="rank 1 to join"):
        dist.new_group(timeout=timedelta(seconds=0.2))


def exit_in_flight(rank):
    if rank:
        signal.pause()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda done: done.value())
    dist.irecv(torch.ones(1), 1)
    dist.isend(torch.ones(5_000_000), 1)
    time.sleep(0.05)  # either order must work, but threads that are already waiting are the harder


def start(case, rank):
    if pid := os.fork():
        return pid
    signal.alarm(60)
    dist.init_process_group("shoal", f"file://{os.getcwd()}/{case.__name__}", None, 2, rank)
    dist.barrier()
    case(rank)
    sys.exit()


pids = {}
for case in (backward, collective, slow_call, slow_message, absent, exit_in_flight):
    pids[case.__name__] = start(case, 0), start(case, 1)
for name, (survivor, other) in pids.items():
    print(name, os.waitstatus_to_exitcode(os.waitpid(survivor, 0)[1]))
    os.kill(other, signal.SIGKILL)
    os.waitpid(other, 0)
