"""The status of each queue, as `shoal queues` and the API report it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from shoal.records.scheduling import QueueStatus
from shoal.resources import Resources
from shoal.scheduler.policy import Queue
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.records import SchedulerJob


def queue_statuses(partition: NodePartition, jobs: Iterable[SchedulerJob]) -> list[QueueStatus]:
    """Return the status of every queue but the root in one node partition, parents first.

    `jobs` are all that have been admitted, since a partition knows only those that ask or hold.
    """
    partition.refresh()
    held: dict[str, Resources] = defaultdict(Resources)
    wanted: dict[str, Resources] = defaultdict(Resources)
    running: Counter[str] = Counter()
    pending: Counter[str] = Counter()
    ineligible: Counter[str] = Counter()
    ineligible_in_leaf: Counter[str] = Counter()
    for job in jobs:
        if not (job.at_most or job.workers) and job.request.label == partition.label:
            ineligible_in_leaf[job.request.queue] += job.counts_as
    for leaf in partition.queue_states.values():
        paths = [queue_state.queue.path for queue_state in leaf.chain]
        ineligible.update(dict.fromkeys(paths, ineligible_in_leaf[leaf.queue.path]))
        for job, count in leaf.jobs.items():
            if job in partition.nominees:
                count -= sum(job.nomination.values())
            amount = job.request.resources.times(count)
            if job.request.node_choice:  # whole nodes differ in size
                here = (w for w in job.workers.values() if w.node.spec.label == partition.label)
                amount = Resources.total_of(worker.size for worker in here)
            for path in paths:
                held[path] = held[path].plus(amount)
                running[path] += count > 0
        for job in leaf.pending_jobs:
            for path in paths:
                wanted[path] = wanted[path].plus(job.request.resources.times(job.at_most))
                pending[path] += not job.workers

    def status(queue: Queue) -> QueueStatus:
        path, queue_state = queue.path, partition.queue_states[queue.path]
        return QueueStatus(
            name=path,
            label=partition.label,
            is_leaf=queue.is_leaf,
            stopped=any(above.queue.stopped for above in (*queue_state.chain, partition.root)),
            guaranteed=queue_state.guaranteed_share,
            maximum=queue_state.maximum_share,
            used=held[path].dominant_share(partition.total),
            held=held[path],
            wanted=wanted[path],
            running_jobs=running[path],
            waiting_jobs=pending[path] + ineligible[path],
            ineligible_jobs=ineligible[path],
        )

    return [status(queue) for queue in partition.policy.root.walk() if queue.path]
