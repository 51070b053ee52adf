"""A small network that the recovery benchmark trains under shoal, torchrun or Ray Train.

Each run logs its finished steps and its workers' pids in the given directory. Under torchrun and
Ray Train it checkpoints after every step, which is their best case: they repeat no step.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

PARTITIONS, ROWS = 4, 32
STEPS = 150
STEP_SECONDS = 0.01  # so that the run lasts long enough to be disturbed


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def load(partition):
    rows = torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(partition))
    return rows, rows[:, :1] * rows[:, 1:2]


def loss(model, data, step):
    return torch.nn.functional.mse_loss(model(data[0]), data[1])


def log_step(directory, step):
    with Path(directory, "steps").open("a") as steps:
        steps.write(f"{step} {time.time()}\n")
    time.sleep(STEP_SECONDS)


def write_result(directory, model):
    Path(directory, "result").write_text(str(loss(model, load(0), 0).item()))


def under_run(directory):
    import shoal.torch

    Path(directory, f"pid-{os.environ['SHOAL_WORKER']}").write_text(str(os.getpid()))
    model, optimizer = build()
    rows = map(torch.cat, zip(*map(load, range(PARTITIONS)), strict=True))
    loader = DataLoader(TensorDataset(*rows), batch_size=ROWS)
    with shoal.torch.Run({"model": model, "optimizer": optimizer}, partitions=PARTITIONS) as run:
        for step in run.steps(loader, steps=STEPS):
            for data in step:
                loss(model, data, step.number).backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.is_leader:
                log_step(directory, step.number)
    if run.is_leader:
        write_result(directory, model)


def under_train(directory):
    import shoal.torch

    Path(directory, f"pid-{os.environ['SHOAL_WORKER']}").write_text(str(os.getpid()))
    model, optimizer = build()
    result = shoal.torch.train(
        model,
        optimizer,
        partitions=PARTITIONS,
        steps=STEPS,
        load=load,
        loss=loss,
        on_step=lambda report: log_step(directory, report.step),
    )
    if result.is_leader:
        write_result(directory, model)


def with_ddp(directory):
    rank, size, checkpoint = dist.get_rank(), dist.get_world_size(), Path(directory, "save.pt")
    Path(directory, f"pid-{rank}").write_text(str(os.getpid()))
    (model, optimizer), first = build(), 0
    if checkpoint.exists():
        first, *states = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    replica = torch.nn.parallel.DistributedDataParallel(model)
    shares = zip(*map(load, range(rank, PARTITIONS, size)), strict=True)
    data = [torch.cat(parts) for parts in shares]
    for step in range(first, STEPS):
        optimizer.zero_grad()
        loss(replica, data, step).backward()
        optimizer.step()
        if rank == 0:
            with tempfile.NamedTemporaryFile(dir=directory, delete=False) as temporary:
                torch.save([step + 1, model.state_dict(), optimizer.state_dict()], temporary)
            os.replace(temporary.name, checkpoint)
            log_step(directory, step)
    if rank == 0:
        write_result(directory, model)


def under_torchrun(directory):
    dist.init_process_group("gloo")
    with_ddp(directory)
    dist.destroy_process_group()


def under_ray_train(directory, workers):
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from benchmarks.support import loopback
    from benchmarks.workers import recovery_model

    loopback.require_confinement()
    # Spare CPUs make Ray keep spare processes ready, which helps it.
    ray.init("local", num_cpus=int(workers) + 1, include_dashboard=False, log_to_driver=False)
    TorchTrainer(
        lambda: recovery_model.with_ddp(directory),
        scaling_config=ScalingConfig(num_workers=int(workers)),
        run_config=RunConfig(storage_path=directory, failure_config=FailureConfig(max_failures=1)),
    ).fit()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
