"""The node that stands for this whole machine, where a config names none."""

from collections.abc import Sequence

from shoal.node.gpus import MachineGpus
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.util.machine_size import usable_cpus, usable_memory


def or_this_machine(nodes: Sequence[NodeSpec]) -> Sequence[NodeSpec]:
    """Return `nodes` or, if there are none, one node with all that this process may use."""
    if nodes:
        return nodes
    resources = Resources.of(usable_cpus(), usable_memory(), count_gpus())
    return [NodeSpec(name="local", resources=resources)]


def count_gpus() -> int:
    """Count the NVIDIA GPUs that this process may use."""
    return len(MachineGpus().names)
