"""Serving every label in turn."""

from shoal.scheduler.allocate.cycle import SchedulingCycle
from shoal.scheduler.model import Allocation
from shoal.scheduler.state.scheduler_state import SchedulerState


def dispatch(state: SchedulerState, now: float) -> list[Allocation]:
    """Grant all that may start. Each job's allocations come together, grouped by node."""
    by_job: dict[str, dict[str, list[Allocation]]] = {}
    is_open = True
    while is_open:
        is_open = False
        for partition in state.partitions.values():
            if partition.sizes.items or partition.lends:
                for granted in SchedulingCycle(state, partition, now).run().granted:
                    by_job.setdefault(granted.job, {}).setdefault(granted.node, []).append(granted)
                    # A job that has borrowed a label's nodes no longer reserves unlabelled ones.
                    is_open = is_open or partition.lends
    return [one for by_node in by_job.values() for group in by_node.values() for one in group]
