"""One pass over the waiting jobs, which starts all that may start on the nodes with one label.

Queues are served by lowest use of their guarantee, and their jobs in order. A job that does not fit
reserves: those behind it cannot take the room, or the part of a queue's maximum, that it waits for.
Reservations last for the pass, so they always follow the present order. Two kinds of job may use
reserved room: one whose time limit ends before the reservation is due, and one that stays within
its guarantee when the reservation is another queue's attempt to borrow.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.model import Allocation
from shoal.scheduler.placement import place
from shoal.scheduler.pool import Pool
from shoal.scheduler.reservations import free_at, headroom_at, reserve
from shoal.scheduler.state import Job, Places, count_in

MOST_RESERVATIONS = 4
_MOST_IN_ONE_LEAF = 2
_LOOKAHEAD = 1000  # kinds of job that may find no room, before a pass looks no further


@dataclass(eq=False, slots=True)
class Hold:
    """A reservation: of `places`, or, if a queue's maximum is in the way, of its headroom."""

    job: Job
    leaf: Account
    borrows: bool
    places: Places
    limit: Account | None = None
    due: float | None = None


class Pass:
    def __init__(self, books: Books, pool: Pool, now: float, dry: bool = False) -> None:
        self.granted: list[Allocation] = []
        self.holds: list[Hold] = []
        self._books, self._pool, self._now, self._dry = books, pool, now, dry
        self._limits: dict[Account, Hold] = {}
        self._lifted: tuple[Hold, ...] = ()
        self._misses: set[Hashable] = set()
        self._looked_at = 0

    def run(self) -> "Pass":
        pool = self._pool
        for job in [] if self._dry else list(pool.claimants):
            self._honour_claim(job)
        self._serve(pool)
        if pool.lends:
            self._serve(self._books.pool(""))
        self._lift(tuple(self.holds))
        if self.granted:
            for hold in self.holds:
                hold.job.passed_over += 1
        return self

    def _honour_claim(self, job: Job) -> None:
        pool, claim = self._pool, job.claim
        pool.claim(job, {})
        size, count = job.request.resources, min(sum(claim.values()), pool.leaf(job).allowance(job))
        if count >= job.at_least and not self._books.full_queue(job):
            places = place(pool.rooms, size, count)
            if sum(places.values()) >= job.at_least:
                self.granted += self._books.grant(job, places, self._now)
                claim = _remainder(claim, places)
        if claim and any(worker.leaves_by < math.inf for worker in job.awaited):
            pool.claim(job, claim)
        else:
            job.awaited = []

    def _serve(self, asking: Pool) -> None:
        done: set[Account] = set()
        skips: dict[Account, int] = {}
        while self._has_room_for(asking):
            reserved = len(self.holds)
            for leaf in asking.root.waiting_leaves(done):
                if self._serve_leaf(leaf, skips):
                    break
                done.add(leaf)
                if self._looked_at > _LOOKAHEAD:
                    return
                if len(self.holds) > reserved:
                    break
            else:
                return

    def _has_room_for(self, asking: Pool) -> bool:
        """Whether any waiting worker fits anywhere. In a busy cluster this ends most passes."""
        if self._dry:
            return len(self.holds) < MOST_RESERVATIONS
        sizes = asking.least_sizes()
        for size in sizes:
            for _ in self._pool.rooms.covering(size):
                return True
        return any(
            size.fits_in(node.free)
            for hold in self.holds
            if hold.borrows or self._due(hold) < math.inf
            for node in hold.places
            for size in sizes
        )

    def _serve_leaf(self, asker: Account, skips: dict[Account, int]) -> bool:
        """Make one grant, to the first job that can have one."""
        leaf = self._pool.accounts[asker.queue.path]
        if leaf is asker and leaf.is_stalled:
            return False
        heads, first = asker.line.heads, skips.get(asker, 0)
        is_stalled = not first and leaf is asker
        for at in range(first, len(heads)):
            job = heads[at][1]
            if job.claim or self._books.full_queue(job):
                is_stalled = False
            elif leaf is asker and leaf.limits_users and leaf.user_headroom(job) < job.at_least:
                continue
            elif limit := self._limit_in_the_way(leaf, job, leaf is not asker):
                is_stalled = is_stalled and limit is leaf
            elif self._start(leaf, job):
                # A grant can raise the limit of a user who was skipped.
                skips[asker] = 0 if leaf.limits_users else at
                return True
            elif self._looked_at > _LOOKAHEAD:
                return False
            else:
                is_stalled = False
        if is_stalled:
            leaf.is_stalled = True
        return False

    def _limit_in_the_way(self, leaf: Account, job: Job, is_lent: bool) -> Account | None:
        size = job.request.resources
        for account in leaf.chain:
            if account.maximum == account.total or (is_lent and not account.maximum[0]):
                continue
            left, hold = account.maximum.minus(account.used), self._limits.get(account)
            if hold and self._binds(hold, leaf, job):
                left = left.minus(hold.job.need)
            if count_in(size, left) < job.at_least:
                if not hold and not job.is_growing and self._could_start(leaf, job):
                    self._limits[account] = Hold(job, leaf, _borrows(leaf, job), {}, account)
                return account
        return None

    def _start(self, leaf: Account, job: Job) -> bool:
        size = job.request.resources
        lifted = tuple([hold for hold in self.holds if not self._binds(hold, leaf, job)])
        kind = size, job.at_least, lifted
        may_reserve = len(self.holds) < MOST_RESERVATIONS and self._may_reserve(leaf, job)
        if kind not in self._misses or may_reserve:
            self._lift(lifted)
            places = place(self._pool.rooms, size, job.at_least)
            if sum(places.values()) == job.at_least:
                if not self._dry:
                    self.granted += self._books.grant(job, places, self._now)
                return not self._dry
            self._misses.add(kind)
            if may_reserve:
                self._reserve(leaf, job, places)
        self._looked_at += 1
        return False

    def _may_reserve(self, leaf: Account, job: Job) -> bool:
        own = [hold.job for hold in self.holds if hold.leaf is leaf]
        has_turn = len(own) < _MOST_IN_ONE_LEAF and job not in own
        return has_turn and not job.is_growing and self._could_start(leaf, job)

    def _could_start(self, leaf: Account, job: Job) -> bool:
        """A job that waits for nodes to come back, or for a wider limit, holds nobody up."""
        size, count = job.request.resources, job.at_least
        if self._pool.capacity(size) < count:
            return False
        return all(count_in(size, account.maximum) >= count for account in leaf.chain)

    def _reserve(self, leaf: Account, job: Job, ready: Places) -> None:
        places = reserve(self._pool, job, ready)
        if not self._dry:
            job.reserved = places
        self.holds.append(Hold(job, leaf, _borrows(leaf, job), places))
        self._pool.keep(job.request.resources, places, 1)

    def _binds(self, hold: Hold, leaf: Account, job: Job) -> bool:
        if hold.borrows and hold.leaf is not leaf and not _borrows(leaf, job):
            return job.request.label != self._pool.label
        end = job.end_if_started(self._now)
        return end == math.inf or not end <= self._due(hold) < math.inf

    def _due(self, hold: Hold) -> float:
        if hold.due is None:
            job = hold.job
            if hold.limit:
                hold.due = headroom_at(hold.limit, job.need)
            else:
                times = sorted(
                    free_at(node, job.request.resources.times(count + 1), node.free)
                    for node, most in hold.places.items()
                    for count in range(most)
                )
                hold.due = times[job.at_least - 1] if len(times) >= job.at_least else math.inf
        return hold.due

    def _lift(self, lifted: tuple[Hold, ...]) -> None:
        """Have the nodes keep room for every reservation but these."""
        if lifted != self._lifted:
            for hold in self.holds:
                if change := (hold in self._lifted) - (hold in lifted):
                    self._pool.keep(hold.job.request.resources, hold.places, change)
            self._lifted = lifted


def _borrows(leaf: Account, job: Job) -> bool:
    return leaf.owed(job.request.resources) < job.at_least


def _remainder(claim: Places, taken: Places) -> Places:
    """What is left of a claim once as many workers have started, on its nodes or elsewhere."""
    elsewhere = sum(max(0, count - claim.get(node, 0)) for node, count in taken.items())
    left: Places = {}
    for node, count in claim.items():
        count = max(0, count - taken.get(node, 0))
        if count > elsewhere:
            left[node] = count - elsewhere
        elsewhere = max(0, elsewhere - count)
    return left
