"""The queues as people are shown them."""

from collections import Counter, defaultdict

from shoal.records.scheduling import QueueStatus
from shoal.resources import Resources
from shoal.scheduler.pool import Pool
from shoal.scheduler.settings import Queue
from shoal.scheduler.shares import dominant


def queue_statuses(pool: Pool) -> list[QueueStatus]:
    pool.refresh()
    held: dict[str, Resources] = defaultdict(Resources)
    wanted: dict[str, Resources] = defaultdict(Resources)
    running: Counter[str] = Counter()
    waiting: Counter[str] = Counter()
    for leaf in pool.accounts.values():
        paths = [account.queue.path for account in leaf.chain]
        for job, count in leaf.jobs.items():
            if job in pool.claimants:
                count -= sum(job.claim.values())
            for path in paths:
                held[path] = held[path].plus(job.request.resources.times(count))
                running[path] += count > 0
        for job in leaf.line:
            for path in paths:
                wanted[path] = wanted[path].plus(job.request.resources.times(job.at_most))
                waiting[path] += not job.workers

    def status(queue: Queue) -> QueueStatus:
        path, account = queue.path, pool.accounts[queue.path]
        return QueueStatus(
            name=path,
            label=pool.label,
            is_leaf=queue.is_leaf,
            stopped=any(above.queue.stopped for above in (*account.chain, pool.root)),
            guaranteed=account.guaranteed_share,
            maximum=account.maximum_share,
            used=dominant(held[path], pool.total),
            held=held[path],
            wanted=wanted[path],
            running_jobs=running[path],
            waiting_jobs=waiting[path],
        )

    return [status(queue) for queue in pool.policy.root.walk() if queue.path]
