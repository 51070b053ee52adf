"""The demand for resources that an autoscaler is told of."""

from collections import Counter

from shoal.resources import Resources
from shoal.scheduler.state.records import SchedulerJob, SchedulerNode
from shoal.scheduler.state.scheduler_state import SchedulerState


def total_demand(state: SchedulerState) -> Counter[tuple[Resources, str]]:
    """Return the amounts that must each fit on one node, counted by size and node label.

    It is empty if nothing is pending. Otherwise it includes the running workers, since an
    autoscaler takes it as the total.
    """
    demand: Counter[tuple[Resources, str]] = Counter()
    if not any(partition.sizes.items for partition in state.partitions.values()):
        return demand
    filled: set[SchedulerNode] = set()
    for job in state.jobs.values():
        request = job.request
        if request.node_choice and request.node_choice.only:  # a new node is of no use to it
            demand.update((worker.size, request.label) for worker in job.workers.values())
        elif job.at_most and job.spread:
            parts = [request.resources.times(count) for count in job.spread.counts]
            demand.update((part, request.label) for part in _kept_apart(state, job, parts, filled))
        elif count := job.at_most + len(job.workers):
            demand[request.resources, request.label] += count
    return demand


def _kept_apart(
    state: SchedulerState, job: SchedulerJob, parts: list[Resources], filled: set[SchedulerNode]
) -> list[Resources]:
    """Return a spread gang's parts, enlarged so that they cannot share the present nodes.

    An autoscaler packs what it is asked for, and would find room for two parts on one node. So if
    too few nodes have room, the part on each of those asks for all of its free CPUs. `filled` has
    the nodes that earlier gangs have asked for in this way, and gains this gang's.
    """
    left, enlarged = list(parts), {}
    for name, node in state.home(job).nodes.items():
        if left and node.usable and node not in filled:
            free = state.whole_nodes[name].resources.minus(node.held)
            for end in (0, -1):  # the largest part first
                if left[end].fits_in(free):
                    enlarged[node] = left.pop(end)._replace(millicpus=free.millicpus)
                    break
    if not left:
        return parts
    filled.update(enlarged)
    return [*enlarged.values(), *left]
