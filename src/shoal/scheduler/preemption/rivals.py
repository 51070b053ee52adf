"""On what grounds a waiting job may have jobs of its own leaf stopped."""

import math
from collections.abc import Iterator

from shoal.records.jobs import Mode
from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.pool import Pool
from shoal.scheduler.preemption.grounds import Ground, Grounds, heeds_priority
from shoal.scheduler.preemption.picking import Tally
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.spreading import Spread
from shoal.scheduler.preemption.survey import Stock
from shoal.scheduler.state import Job


class Rivals:
    """For one leaf's turn in a round."""

    def __init__(
        self, books: Books, pool: Pool, leaf: Account, stock: Stock, tally: Tally, grounds: Grounds
    ) -> None:
        self._books, self._pool, self._leaf = books, pool, leaf
        self._stock, self._tally, self._grounds = stock, tally, grounds
        self._has_spare = any(
            count > job.request.min_workers and job.request.mode is Mode.ELASTIC
            for job, count in leaf.jobs.items()
        )
        self._lowest = math.inf  # a waiting job outranks one that runs if its priority is higher
        if heeds_priority(leaf, books.policy.preemption):
            self._lowest = min([job.request.priority for job in leaf.jobs], default=math.inf)
        self._spread: Spread | None = None
        self._claims = 0  # when the spread was made

    def are_any(self) -> bool:
        """If not, no job that waits in the leaf has a ground."""
        return self._has_spare or self._lowest < self._leaf.line.top_priority

    def against_own(self, job: Job) -> Iterator[Ground]:
        """Elastic jobs that have more than their part, and jobs of lower priority."""
        pool, leaf, grace = self._pool, self._leaf, self._books.policy.preemption.grace
        if self._has_spare:
            spread = self._present_spread()
            if spread.may_favour(job) or pool.rooms.covers(job.request.resources):
                spare, has_more, wanted = spread.towards(job)
                yield Ground(spare, has_more, lambda: wanted, grace)
            else:
                self._tally.looks += spread.spare_besides(job)  # all ruled out at once
        if self._lowest >= job.request.priority:
            return
        dearest = Cost.SHRINK if job.is_growing else Cost.JOB

        def is_lower(candidate: Candidate) -> bool:
            other = self._books.jobs[candidate.job].request
            is_own = other.queue == job.request.queue
            return is_own and other.priority < job.request.priority and candidate.cost <= dearest

        lower = list(filter(is_lower, self._stock.of_leaves(pool, (leaf,))))
        yield Ground(lower, lambda _: True, lambda: job.at_most, grace)
        if self._grounds.has_excess and job.need.fits_in(leaf.guaranteed) and not job.is_growing:
            # Neither may be enough alone: its own queue's lesser jobs, and the borrowers.
            others = self._grounds.against_all_borrowers(leaf, 0)
            yield Ground(
                lower + others.candidates,
                lambda candidate: is_lower(candidate) or others.rule(candidate),
                lambda: leaf.owed(job.request.resources),
                grace,
            )

    def _present_spread(self) -> Spread:
        if self._spread is None or self._claims != len(self._pool.claimants):
            self._spread = Spread(self._leaf, self._stock.offers(self._pool, self._leaf))
            self._claims = len(self._pool.claimants)
        return self._spread
