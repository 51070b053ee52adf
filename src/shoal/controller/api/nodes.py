"""The nodes' statuses, in the form that clients receive."""

from msgspec.structs import replace

from shoal.controller.api.job_usage import gpu_usage
from shoal.controller.sessions.node_tracker import NodeTracker, TrackedNode
from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Cluster
from shoal.protocol.api import Amount, GpuUsage, NodeStatus
from shoal.records.measured import GpuReading

_Holders = dict[str, tuple[str, int]]  # the job and the worker that hold each GPU of a node


def node_statuses(node_tracker: NodeTracker, committer: Committer) -> list[NodeStatus]:
    """Return every node's status, with the resources held by the jobs that clients are shown."""
    cluster, nodes = committer.shown, node_tracker.statuses()
    holders = _holders(cluster) if any(node.capacity.gpus for node in nodes) else {}
    return [
        replace(
            node,
            held=Amount.of(cluster.scheduler.held_on(node.name)),
            drained=node.draining and not cluster.scheduler.held_on(node.name).cpus,
            gpus=_gpus(node_tracker.nodes[node.name], holders.get(node.name, {})),
        )
        for node in nodes
    ]


def _holders(cluster: Cluster) -> dict[str, _Holders]:
    found: dict[str, _Holders] = {}
    for job in cluster.jobs.values():
        for slot, worker in job.holding.items():
            # On Ray, only the node can turn the ids that were granted into names.
            measured = job.readings[slot].gpus if slot in job.readings else ()
            for name in [gpu.name for gpu in measured] or map(str, worker.gpus):
                found.setdefault(worker.node, {})[name] = job.id, slot
    return found


def _gpus(node: TrackedNode, holders: _Holders) -> tuple[GpuUsage, ...]:
    """Return a node's GPUs. An agent measures its whole machine, which local nodes divide."""
    if not node.spec.resources.gpus:
        return ()
    readings = {gpu.name: gpu for gpu in node.measured.gpus}
    names = node.spec.gpu_names or readings or map(str, range(node.spec.resources.gpus))
    current = readings if node.agent else {}
    return tuple(
        gpu_usage(current.get(name) or GpuReading(name), *holders.get(name, (None, None)))
        for name in names
    )
