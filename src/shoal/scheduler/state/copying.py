"""Copies of the scheduler's state, on which decisions can be tried out."""

from collections.abc import Iterable
from dataclasses import replace

from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.records import Placement, SchedulerJob, SchedulerNode
from shoal.scheduler.state.scheduler_state import SchedulerState


def copy_state(state: SchedulerState, jobs: Iterable[SchedulerJob]) -> SchedulerState:
    """Return a state with the same nodes and only these jobs, which include all that have workers.

    It also breaks ties between nodes and between queues as the original would.
    """
    copy = SchedulerState(state.policy)
    copy.whole_nodes.update(state.whole_nodes)
    copy.past_use.update(state.past_use)
    copy.changes, copy.last_end, copy.last_turn = state.changes, state.last_end, state.last_turn
    for label, partition in state.partitions.items():
        copied = copy.partition(label)
        for name, node in partition.nodes.items():
            copy.nodes[name] = SchedulerNode(node.spec, node.usable, node.spec.resources)
            copied.add_node(copy.nodes[name])
    originals = list(jobs)
    for job in originals:
        twin = replace(job, at_least=0, at_most=0, workers={}, nomination={}, awaited=[])
        copy.jobs[job.request.job] = twin
        copy.count(copy.admitted, twin, twin.counts_as)
    for serial, worker in state.workers.items():
        twin, node = copy.jobs[worker.job.request.job], copy.nodes[worker.node.spec.name]
        copy.add_workers(twin, node, [worker.allocation])
        copy.workers[serial].leaves_by = worker.leaves_by
    copy.refresh()
    for job in originals:
        if job.at_most:
            twin = copy.jobs[job.request.job]
            copy.ask(twin, job.at_least, job.at_most)
            twin.last_reservation = _places_in(copy, job.last_reservation)
    for label, partition in state.partitions.items():
        for job in partition.nominees:
            twin = copy.jobs[job.request.job]
            copy.partitions[label].nominate(twin, _places_in(copy, job.nomination))
            serials = (w.allocation.serial for w in job.awaited if w.job.workers)
            twin.awaited = [copy.workers[serial] for serial in serials if serial in copy.workers]
        _copy_tie_breaks(partition, copy.partitions[label])
    return copy


def _places_in(state: SchedulerState, places: Placement) -> Placement:
    named = ((node.spec.name, count) for node, count in places.items())
    return {state.nodes[name]: count for name, count in named if name in state.nodes}


def _copy_tie_breaks(partition: NodePartition, copy: NodePartition) -> None:
    for amount, nodes in partition.by_available.items.items():
        copy.by_available.items[amount] = {copy.nodes[node.spec.name]: None for node in nodes}
    copy.recently_released = {copy.nodes[n.spec.name]: None for n in partition.recently_released}
    for path, queue_state in partition.queue_states.items():
        children = [copy.queue_states[child.queue.path] for child in queue_state.children]
        copy.queue_states[path].children = children
