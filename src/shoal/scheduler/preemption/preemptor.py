"""When a round runs, and what is remembered between rounds."""

import math
from collections.abc import Hashable, Iterable

from shoal.resources import NOTHING
from shoal.scheduler.books import Books
from shoal.scheduler.model import Allocation, Victim
from shoal.scheduler.placement import place
from shoal.scheduler.preemption.marks import Marks
from shoal.scheduler.preemption.paper import Paper
from shoal.scheduler.preemption.round import Round
from shoal.scheduler.preemption.survey import Offers, Stock
from shoal.scheduler.state import Job, Worker, count_in

# Even SIGKILL takes a while to be reported.
_LEAST_PATIENCE = 10.0


class Preemptor:
    def __init__(self, books: Books) -> None:
        self.observed: list[Victim] = []
        self._books = books
        self._marks = Marks(_LEAST_PATIENCE)
        self._going: set[int] = set()  # the marked, and those whose room nobody counts on any more
        self._promised: dict[str, list[Worker]] = {}  # who leaves for each job
        self._last_round = -math.inf
        self._seen = -1  # the count of changes at the last round
        self._retry_at = math.inf
        self._done: set[Hashable] = set()  # by rounds that did not get to every leaf
        self._offers: Offers = {}

    def set_leaving(self, worker: Worker, for_job: str | None, by: float) -> None:
        serial = worker.allocation.serial
        if serial in self._going and (serial not in self._marks.due or by == worker.leaves_by):
            return
        if serial not in self._going and for_job is not None:
            self._promised.setdefault(for_job, []).append(worker)
            worker.job.may_go_beyond = not worker.job.went_beyond
        self._going.add(serial)
        self._marks.set(serial, by, self._books.policy.preemption)
        worker.expect_gone(by)
        self._books.last_end = max(self._books.last_end, by)
        self._books.changes += 1

    def forget(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if allocation.serial in self._going:
                self._going.remove(allocation.serial)
                self._marks.forget(allocation.serial)

    def review_claims(self) -> None:
        """Renew the claims that a restart or a change to a node has wiped out."""
        for name, leavers in list(self._promised.items()):
            job = self._books.jobs.get(name)
            if job and job.at_most and not job.claim and not job.workers:
                self._renew(job, leavers)
            if not any(worker.leaves_by < math.inf for worker in leavers):
                del self._promised[name]

    def next_round_at(self) -> float:
        books, settings = self._books, self._books.policy.preemption
        if not (settings.enabled and books.workers and self._is_anyone_waiting()):
            return math.inf
        earliest = max(0.0, self._last_round + settings.interval)
        return earliest if self._seen != books.changes else max(earliest, self._retry_at)

    def run(self, now: float) -> list[Victim]:
        books, settings = self._books, self._books.policy.preemption
        self._last_round = min(self._last_round, now)  # the clock may have been set back
        if now < (due := self.next_round_at()):
            if due == math.inf and self._seen != books.changes:
                self.observed = []
            return []
        books.refresh()
        self._give_up_on_the_overdue(now)
        is_resumed = bool(self._done)
        stock = Stock(books, self._going, now, self._offers)
        with Paper(books, self._marks.due) as paper:
            decision = Round(books, paper, stock)
            is_finished = decision.run(self._done)
            leavers = list(paper.gone)
        victims = {victim.allocation.serial: victim for victim in decision.victims}
        warned = self._marks.warn(((s, v.grace) for s, v in victims.items()), now, settings)
        for serial in warned:
            victim = victims[serial]
            self.set_leaving(books.workers[serial], victim.for_job, now + victim.grace)
        self.observed = decision.victims if settings.observe_only else []
        for job in decision.served:
            job.awaited = leavers
            if settings.observe_only:
                books.home(job).claim(job, {})
        # Leaves that an earlier round looked at have seen only the changes before that.
        self._last_round, self._seen = now, self._seen if is_resumed else books.changes
        self._retry_at = min(stock.ripe_at, self._marks.next_expiry() + 1)
        if is_finished:
            self._done.clear()
        else:
            self._retry_at = now
        if decision.served and not settings.observe_only:
            books.changes += 1
        return [victims[serial] for serial in warned]

    def _is_anyone_waiting(self) -> bool:
        return any(pool.sizes.items for pool in self._books.pools.values())

    def _give_up_on_the_overdue(self, now: float) -> None:
        """A process that will not die must not keep a job waiting for its room."""
        for serial in self._marks.expire(now):
            worker = self._books.workers[serial]
            worker.expect_gone(math.inf)
            pool = self._books.pools[worker.node.spec.label]
            for job in [job for job in pool.claimants if worker.node in job.claim]:
                pool.claim(job, {})
            self._books.changes += 1

    def _renew(self, job: Job, leavers: list[Worker]) -> None:
        pool, size, freed = self._books.home(job), job.request.resources, NOTHING
        for worker in leavers:
            freed = freed.plus(worker.size)
        with Paper(self._books, self._marks.due) as paper:
            count = min(job.at_most, max(job.at_least, count_in(size, freed)))
            places = place(pool.rooms, size, min(count, pool.leaf(job).headroom(job)))
            if sum(places.values()) >= job.at_least:
                pool.claim(job, places)
                job.awaited = list(paper.gone)
