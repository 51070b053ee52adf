"""The loop that runs a scheduling cycle on each node partition."""

from shoal.scheduler.allocate.cycle import SchedulingCycle
from shoal.scheduler.model import Allocation
from shoal.scheduler.state.scheduler_state import SchedulerState


def dispatch(state: SchedulerState, now: float) -> list[Allocation]:
    """Allocate to every job that may start. Return the allocations, grouped by job and node."""
    by_job: dict[str, dict[str, list[Allocation]]] = {}
    should_repeat = True
    while should_repeat:
        should_repeat = False
        for partition in state.partitions.values():
            if partition.sizes.items or partition.lends:
                for granted in SchedulingCycle(state, partition, now).run().granted:
                    by_job.setdefault(granted.job, {}).setdefault(granted.node, []).append(granted)
                    # A job that starts on lent nodes drops its reservation of unlabelled ones,
                    # so another job may be able to start there.
                    should_repeat = should_repeat or partition.lends
    return [one for by_node in by_job.values() for group in by_node.values() for one in group]
