"""This machine as one node, for a config that names none or a job without a cluster."""

from collections.abc import Callable, Sequence

from shoal.errors import InvalidArgument
from shoal.node.gpus import MachineGpus
from shoal.records.arrays import parse_array
from shoal.records.jobs import JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.util.machine_size import usable_cpus, usable_memory
from shoal.util.units import counted


def or_this_machine(nodes: Sequence[NodeSpec]) -> Sequence[NodeSpec]:
    """Return `nodes` or, if there are none, one node with all that this process may use."""
    if nodes:
        return nodes
    resources = Resources.of(usable_cpus(), usable_memory(), count_gpus())
    return [NodeSpec(name="local", resources=resources)]


def check_gpus(spec: JobSpec, warn: Callable[[str], None]) -> None:
    """Raise InvalidArgument if this machine has too few GPUs for a job to start.

    `warn` is called if they are too few for all its workers at once, or if MIG is in use.
    """
    if not (each := spec.resources.gpus):
        return
    machine, wanted = MachineGpus(), each * spec.max_workers
    needed = each * (1 if spec.mode is Mode.INDEPENDENT else spec.min_workers)
    shortage = f"the job asks for {counted(wanted, 'GPU')} in all and {machine.describe()}"
    if not machine.is_known:
        warn(f"{shortage}, so some workers are given GPUs that do not exist")
    elif needed > len(machine.names):
        raise InvalidArgument(f"{shortage}. Lower --gpus or -n.")
    elif wanted > len(machine.names):
        warn(f"{shortage}, so it runs at most {counted(len(machine.names) // each, 'worker')}")
    if warning := machine.mig_warning():
        warn(warning)


def elements_at_once(spec: JobSpec) -> int:
    """Return how many of an array's elements run at once on this machine; for another job, 1.

    That is its limit, or else as many as the machine holds. They never share a GPU.
    """
    if spec.array is None:
        return 1
    indices, limit = parse_array(spec.array)
    each = spec.resources.times(spec.max_workers)
    most = limit or each._replace(gpus=0).count_in(Resources.of(usable_cpus(), usable_memory()))
    if each.gpus and (machine := MachineGpus()).is_known:
        most = min(most, len(machine.names) // each.gpus)
    return max(1, min(most, len(indices)))


def count_gpus() -> int:
    """Count the NVIDIA GPUs that this process may use."""
    return len(MachineGpus().names)
