"""Sharing the spare workers of a leaf's elastic jobs with its other jobs."""

from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.preemption.picking import Rule
from shoal.scheduler.preemption.snapshot import Candidate
from shoal.scheduler.state import Job


def spreading(books: Books, leaf: Account, job: Job, spare: list[Candidate]) -> tuple[Rule, int]:
    """Who may give, and for how many workers.

    No giver ends with less than the taker, so the two never trade places. Only to let a job start
    may a giver go lower, down to an equal part of the queue.
    """
    jobs, priority = books.jobs, job.request.priority
    is_fair = leaf.queue.ordering == "fair"
    equal = sum(map(leaf.share_of, leaf.jobs)) / (len(leaf.jobs) + (job not in leaf.jobs))
    step = leaf.share_of(job, 1) - leaf.share_of(job)
    wanted = job.at_least
    if job.is_growing and spare and step:
        gap = leaf.share_of(jobs[spare[0].job]) - leaf.share_of(job)
        wanted = max(1, int(min(gap / 2, equal - leaf.share_of(job)) / step + 1e-9))

    def has_more(candidate: Candidate) -> bool:
        giver = jobs[candidate.job]
        if giver.request.priority > priority and not is_fair:
            return False
        if not job.workers and leaf.share_of(giver) > equal + 1e-9:
            return True
        return leaf.share_of(giver, -1) >= leaf.share_of(job, wanted) - 1e-9

    return has_more, wanted
