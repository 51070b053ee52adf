"""The live cluster, put in the terms of a snapshot."""

import math
from collections.abc import Container

from shoal.records.jobs import Mode
from shoal.resources import NOTHING
from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.pool import Pool
from shoal.scheduler.preemption.snapshot import Candidate, Cost, Slot, Usage
from shoal.scheduler.state import Job, Worker


def usage_of(books: Books, pool: Pool, account: Account) -> Usage:
    if account is pool.root:
        children = [usage_of(books, pool, child) for child in account.children]
        return Usage(account.queue, pool.total, pool.total, children=children)
    maximum = pool.total if pool.lends and not account.maximum.millicpus else account.maximum
    if account.children:
        children = [usage_of(books, pool, child) for child in account.children]
        return Usage(account.queue, account.guaranteed, maximum, children=children)
    pending = NOTHING
    for job in account.line:
        if pending.millicpus >= maximum.millicpus:
            break
        count = min(job.at_most - sum(job.claim.values()), account.user_headroom(job))
        if count >= job.at_least and not books.full_queue(job):
            pending = pending.plus(job.request.resources.times(count))
    return Usage(account.queue, account.guaranteed, maximum, account.used, pending)


class Stock:
    """The ways in which each job could give up room, worked out when they are first needed."""

    def __init__(self, books: Books, going: Container[int], now: float) -> None:
        self.ripe_at = math.inf  # when a worker that was too young to take is old enough
        self._books, self._going, self._now = books, going, now
        self._slots: dict[Job, list[Slot]] = {}
        self._of_leaf: dict[Account, list[Candidate]] = {}
        self._of_leaves: dict[tuple[Account, ...], list[Candidate]] = {}

    def of_leaves(self, pool: Pool, leaves: tuple[Account, ...]) -> list[Candidate]:
        if leaves not in self._of_leaves:
            found = [candidate for leaf in leaves for candidate in self.of_leaf(pool, leaf)]
            self._of_leaves[leaves] = sorted(found, key=lambda candidate: candidate.turn)
        return self._of_leaves[leaves]

    def of_leaf(self, pool: Pool, leaf: Account) -> list[Candidate]:
        if leaf not in self._of_leaf:
            found = [c for job in leaf.jobs for c in self._of_job(pool, leaf, job)]
            self._of_leaf[leaf] = sorted(found, key=lambda candidate: candidate.turn)
        return self._of_leaf[leaf]

    def _of_job(self, pool: Pool, leaf: Account, job: Job) -> list[Candidate]:
        request, staying = job.request, self._staying(job)
        here = [slot for slot in staying if slot.leaf[1] == pool.label]
        if not here:
            return []
        standing = -leaf.share_of(job) if leaf.queue.ordering == "fair" else request.priority
        spare = len(staying) - request.min_workers

        def candidate(cost: Cost, *slots: Slot) -> Candidate:
            return Candidate(
                job=request.job,
                slots=slots,
                cost=cost,
                seniority=(standing, -request.order),
                borrowed=pool.lends and not request.label,
                spare=spare,
            )

        ripe = [slot for slot in here if self._is_ripe(job.workers[slot.serial])]
        if request.mode is Mode.INDEPENDENT:
            return [candidate(Cost.WORKER, slot) for slot in ripe]
        is_elastic = request.mode is Mode.ELASTIC
        found = [candidate(Cost.SHRINK, slot) for slot in ripe] if is_elastic and spare > 0 else []
        if self._is_ripe(job.workers[staying[-1].serial]):
            elsewhere = [slot for slot in staying if slot.leaf[1] != pool.label]
            cost = Cost.SUSPEND if is_elastic and job.lossless else Cost.JOB
            found.append(candidate(cost, *here, *elsewhere))
        return found

    def _staying(self, job: Job) -> list[Slot]:
        """Newest first."""
        if job not in self._slots:
            self._slots[job] = [
                Slot(serial, (job.request.queue, w.node.spec.label), w.node.spec.name, w.size)
                for serial, w in sorted(job.workers.items(), reverse=True)
                if serial not in self._going
            ]
        return self._slots[job]

    def _is_ripe(self, worker: Worker) -> bool:
        least = self._books.policy.preemption.min_run_time
        if least and (ripe_at := worker.allocation.since + least) > self._now:
            self.ripe_at = min(self.ripe_at, ripe_at)
            return False
        return True
