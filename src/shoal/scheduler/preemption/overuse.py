"""Which of two queues should be above its guarantee, where jobs do not divide to fit.

Room moves only to a queue that ends with a better standing than the giver had. So the giver
cannot take it back on the same ground.
"""

import math
from collections.abc import Mapping

from shoal.records.jobs import Mode
from shoal.resources import Resources
from shoal.scheduler.state.queue_shares import dominant
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob

OveruseRank = tuple[int, float]  # lower is better

_ONE_WORKER, _ONE_JOB, _MORE = range(3)


def is_below(queue_state: QueueState, size: Resources) -> bool:
    """Whether it has less than its guarantee of all that a worker of this size asks for."""
    used, owed = queue_state.used, queue_state.unrounded
    return (
        (not size[2] or used[2] < owed[2])
        and (not size[1] or used[1] < owed[1])
        and used[0] < owed[0]
    )


def rounded_up(queue_state: QueueState, size: Resources) -> int:
    """How many more workers of this size can each start while it is below its guarantee."""
    if not is_below(queue_state, size):
        return 0
    amounts = zip(size, queue_state.used, queue_state.unrounded, strict=True)
    return min([math.ceil((owed - held) / asked) for asked, held, owed in amounts if asked])


def standing(leaf: QueueState) -> OveruseRank:
    return _standing(leaf, leaf.jobs, leaf.used)


def standing_with(leaf: QueueState, job: SchedulerJob, more: int) -> OveruseRank:
    jobs = leaf.jobs | {job: leaf.jobs.get(job, 0) + more}
    return _standing(leaf, jobs, leaf.used.plus(job.request.resources, more))


def _standing(leaf: QueueState, jobs: Mapping[SchedulerJob, int], used: Resources) -> OveruseRank:
    """A queue that holds the least that is of any use comes first, and then the least excess."""
    amounts = zip(leaf.total, used, leaf.unrounded, strict=True)
    excess = round(max((held - owed) / total for total, held, owed in amounts if total), 9)
    if len(jobs) == 1:
        ((job, count),) = jobs.items()
        request, size = job.request, job.request.resources
        least = 1 if request.mode is Mode.INDEPENDENT else request.min_workers
        before_last = zip(size, used.minus(size), leaf.unrounded, strict=True)
        if count <= least and all(held < owed for asked, held, owed in before_last if asked):
            is_modest = count == 1 and dominant(size, leaf.total) <= 0.5
            return _ONE_WORKER if is_modest else _ONE_JOB, excess
    return _MORE, excess
