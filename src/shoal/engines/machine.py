"""Detection of this machine's CPUs, memory and GPUs."""

import os
from collections.abc import Sequence
from itertools import takewhile

from shoal.records.nodes import NodeSpec
from shoal.resources import Resources


def or_this_machine(nodes: Sequence[NodeSpec]) -> Sequence[NodeSpec]:
    """Return `nodes` or, if there are none, one node with all that this process may use."""
    if nodes:
        return nodes
    import psutil

    cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    return [NodeSpec(name="local", resources=Resources.of(cpus, memory, count_gpus()))]


def count_gpus() -> int:
    """Count the NVIDIA GPUs that this process may use."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return _count_installed()
    numbers = {str(number) for number in range(_count_installed())}

    def exists(name: str) -> bool:
        return name in numbers or name.startswith(("GPU-", "MIG-"))

    # CUDA reads the list up to the first entry that is no GPU, such as -1 or Slurm's NoDevFiles.
    return len(list(takewhile(exists, allowed.replace(",", " ").split())))


def _count_installed() -> int:
    import pynvml  # slow to load, and most jobs never ask

    try:
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
