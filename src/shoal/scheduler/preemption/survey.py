"""The live cluster, put in the terms of a snapshot."""

import math
from collections.abc import Container
from operator import attrgetter
from typing import NamedTuple

from shoal.records.jobs import Mode
from shoal.resources import NOTHING, Resources
from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.pool import Pool
from shoal.scheduler.preemption.snapshot import Candidate, Cost, Leaf, Slot, Usage
from shoal.scheduler.state import Job

_BY_TURN = attrgetter("turn")


class Offer(NamedTuple):
    """The ways in which one job could give up room. It holds for as long as its `terms` do."""

    terms: tuple[int, bool, float]  # the job's count of changes, `lossless`, and its standing
    candidates: list[Candidate]
    spare: list[Candidate]  # those of them that it can do without


Offers = dict[Leaf, dict[Job, Offer]]


def usage_of(books: Books, pool: Pool, account: Account) -> Usage:
    if account is pool.root:
        children = [usage_of(books, pool, child) for child in account.children]
        return Usage(account.queue, pool.total, pool.total, children=children)
    maximum = pool.total if pool.lends and not account.maximum.millicpus else account.maximum
    if account.children:
        children = [usage_of(books, pool, child) for child in account.children]
        return Usage(account.queue, account.guaranteed, maximum, children=children)
    pending = _pending(books, pool, account, maximum)
    return Usage(account.queue, account.guaranteed, maximum, account.used, pending)


def _pending(books: Books, pool: Pool, leaf: Account, maximum: Resources) -> Resources:
    """What the leaf's jobs could use, counted until it passes the CPUs of the maximum."""
    all_count = not (leaf.limits_users or books.limits_jobs or pool.claimants)
    if all_count and leaf.wanted.millicpus < maximum.millicpus:
        return leaf.wanted
    pending = NOTHING
    for job in leaf.line:
        if pending.millicpus >= maximum.millicpus:
            break
        count = min(job.at_most - sum(job.claim.values()), leaf.user_headroom(job))
        if count >= job.at_least and not books.full_queue(job):
            pending = pending.plus(job.request.resources, count)
    return pending


class Stock:
    """The ways in which each job could give up room, worked out when they are first needed.

    Few jobs change from one round to the next, so it reuses and updates the `earlier` offers.
    """

    def __init__(self, books: Books, going: Container[int], now: float, earlier: Offers) -> None:
        self.ripe_at = math.inf  # when a worker that was too young to take is old enough
        self._books, self._going, self._now, self._earlier = books, going, now, earlier
        self._offers: dict[Account, dict[Job, Offer]] = {}
        self._of_leaves: dict[tuple[Account, ...], list[Candidate]] = {}

    def of_leaves(self, pool: Pool, leaves: tuple[Account, ...]) -> list[Candidate]:
        if leaves not in self._of_leaves:
            offers = [offer for leaf in leaves for offer in self.offers(pool, leaf).values()]
            found = [candidate for offer in offers for candidate in offer.candidates]
            self._of_leaves[leaves] = sorted(found, key=_BY_TURN)
        return self._of_leaves[leaves]

    def offers(self, pool: Pool, leaf: Account) -> dict[Job, Offer]:
        if leaf in self._offers:
            return self._offers[leaf]
        key, is_fair = (leaf.queue.path, pool.label), leaf.queue.ordering == "fair"
        # Under a minimum run time, time alone changes an offer.
        earlier = {} if self._books.policy.preemption.min_run_time else self._earlier.get(key, {})
        offers = self._offers[leaf] = self._earlier[key] = {}
        for job in leaf.jobs:
            standing = -leaf.share_of(job) if is_fair else job.request.priority
            terms, offer = (job.changes, job.lossless, standing), earlier.get(job)
            if offer is None or offer.terms != terms:
                found = self._of_job(pool, job, standing)
                offer = Offer(terms, found, [c for c in found if c.cost is Cost.SHRINK])
            offers[job] = offer
        return offers

    def _of_job(self, pool: Pool, job: Job, standing: float) -> list[Candidate]:
        request, staying = job.request, self._staying(job)
        here = [slot for slot in staying if slot.leaf[1] == pool.label]
        if not here:
            return []
        spare, borrowed = len(staying) - request.min_workers, pool.lends and not request.label
        seniority = standing, -request.order

        def each(cost: Cost, groups: list[tuple[Slot, ...]]) -> list[Candidate]:
            return [Candidate(request.job, g, cost, seniority, borrowed, spare) for g in groups]

        ripe: list[tuple[Slot, ...]] = [(slot,) for slot in here if self._is_ripe(job, slot)]
        if request.mode is Mode.INDEPENDENT:
            return each(Cost.WORKER, ripe)
        is_elastic = request.mode is Mode.ELASTIC
        found = each(Cost.SHRINK, ripe) if is_elastic and spare > 0 else []
        if self._is_ripe(job, staying[-1]):
            elsewhere = [slot for slot in staying if slot.leaf[1] != pool.label]
            cost = Cost.SUSPEND if is_elastic and job.lossless else Cost.JOB
            found += each(cost, [(*here, *elsewhere)])
        return found

    def _staying(self, job: Job) -> list[Slot]:
        """Newest first."""
        queue, size = job.request.queue, job.request.resources
        return [
            Slot(serial, (queue, worker.node.spec.label), worker.node.spec.name, size)
            for serial, worker in sorted(job.workers.items(), reverse=True)
            if serial not in self._going
        ]

    def _is_ripe(self, job: Job, slot: Slot) -> bool:
        least = self._books.policy.preemption.min_run_time
        if least and (ripe_at := job.workers[slot.serial].allocation.since + least) > self._now:
            self.ripe_at = min(self.ripe_at, ripe_at)
            return False
        return True
