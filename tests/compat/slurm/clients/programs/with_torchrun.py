"""A script for torchrun, in which each rank prints its place and the sum of all ranks."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
place = f"rank {dist.get_rank()} of {dist.get_world_size()}"
print(f"{place}, sum {total.item()}, on node {os.environ['SLURM_NODEID']}\n", end="")
dist.destroy_process_group()
