"""Ranks queues by how far they exceed their guarantees, for jobs that do not divide to fit.

A queue may preempt beyond its guarantee only if it ends with a better rank than the queue that
loses the resources had. So that queue cannot take them back by the same rule.
"""

import math
from collections.abc import Mapping

from shoal.records.jobs import Mode
from shoal.resources import Resources
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob

OveruseRank = tuple[int, float]  # a class, then the excess; lower is better

_ONE_WORKER, _ONE_JOB, _MORE = 0, 1, 2  # the classes of an OveruseRank


def is_below_guarantee(queue_state: QueueState, size: Resources) -> bool:
    """Return whether a queue is below its guarantee in every resource that `size` asks for."""
    return size.all_below(queue_state.used, queue_state.unrounded)


def owed_rounded_up(queue_state: QueueState, size: Resources) -> int:
    """Return how many workers of `size` use up a queue's guarantee. The last may exceed it."""
    if not is_below_guarantee(queue_state, size):
        return 0
    amounts = zip(size, queue_state.used, queue_state.unrounded, strict=True)
    return min([math.ceil((owed - held) / asked) for asked, held, owed in amounts if asked])


def overuse_rank(leaf: QueueState) -> OveruseRank:
    """Return how badly a leaf queue exceeds its guarantee. Lower is better."""
    return _rank(leaf, leaf.jobs, leaf.used)


def overuse_rank_with(leaf: QueueState, job: SchedulerJob, more: int) -> OveruseRank:
    """Return the overuse rank that a leaf queue would have with `more` workers of `job`."""
    jobs = leaf.jobs | {job: leaf.jobs.get(job, 0) + more}
    return _rank(leaf, jobs, leaf.used.plus(job.request.resources, more))


def _rank(leaf: QueueState, jobs: Mapping[SchedulerJob, int], used: Resources) -> OveruseRank:
    """Return a leaf queue's overuse rank for this usage: a class, and then the excess.

    The best classes are for a queue that runs one job at its minimum size and goes past its
    guarantee only with the last worker: it could not use less. The excess is the largest fraction
    of the node partition that the queue uses above its guarantee.
    """
    amounts = zip(leaf.total, used, leaf.unrounded, strict=True)
    excess = round(max((held - owed) / total for total, held, owed in amounts if total), 9)
    if len(jobs) == 1:
        ((job, count),) = jobs.items()
        request, size = job.request, job.request.resources
        least = 1 if request.mode is Mode.INDEPENDENT else request.min_workers
        before_last = zip(size, used.minus(size), leaf.unrounded, strict=True)
        if count <= least and all(held < owed for asked, held, owed in before_last if asked):
            is_small = count == 1 and size.dominant_share(leaf.total) <= 0.5
            return _ONE_WORKER if is_small else _ONE_JOB, excess
    return _MORE, excess
