"""The reservations of one pass, and whom they bind.

A job that does not fit reserves: those behind it cannot take the room, or the part of a queue's
maximum, that it waits for. Reservations last for the pass, so they always follow the present order.
Two kinds of job may use reserved room: one whose time limit ends before the reservation is due, and
one that stays within its guarantee when the reservation is another queue's attempt to borrow.
"""

import math
from dataclasses import dataclass

from shoal.scheduler.accounts import Account
from shoal.scheduler.pool import Pool
from shoal.scheduler.reservations import free_at, headroom_at, reserve
from shoal.scheduler.state import Job, Places, count_in, has_room

_MOST = 4
MOST_IN_ONE_LEAF = 2


@dataclass(eq=False, slots=True)
class Hold:
    """A reservation: of `places`, or, if a queue's maximum is in the way, of its headroom."""

    job: Job
    leaf: Account
    borrows: bool
    places: Places
    limit: Account | None = None
    _due: float | None = None

    @property
    def due(self) -> float:
        """When time limits will have freed enough of it."""
        if self._due is None:
            size, count = self.job.shape
            if self.limit:
                self._due = headroom_at(self.limit, self.job.need)
            else:
                places = self.places.items()
                times = sorted([at for node, most in places for at in free_at(node, size, most)])
                self._due = times[count - 1] if len(times) >= count else math.inf
        return self._due


Lifted = tuple[Hold, ...]


class Holds:
    def __init__(self, pool: Pool, now: float, last_end: float) -> None:
        self.on_nodes: list[Hold] = []
        self._pool, self._now, self._last_end = pool, now, last_end
        self._on_limits: dict[Account, Hold] = {}
        self._lifted: Lifted = ()
        self._holders: list[Job] = []
        self._leaves: list[Account] = []

    @property
    def are_full(self) -> bool:
        return len(self.on_nodes) >= _MOST

    def is_open_to(self, leaf: Account) -> bool:
        return len(self.on_nodes) < _MOST and self._leaves.count(leaf) < MOST_IN_ONE_LEAF

    def may_reserve(self, leaf: Account, job: Job) -> bool:
        return job not in self._holders and self._could_start(leaf, job)

    def reserve(self, leaf: Account, job: Job, ready: Places) -> Places:
        places = reserve(self._pool, job, ready)
        self.on_nodes.append(Hold(job, leaf, _borrows(leaf, job), places))
        self._holders.append(job)
        self._leaves.append(leaf)
        self._pool.keep((job.request.resources, places, 1))
        return places

    def limit_in_the_way(self, leaf: Account, job: Job) -> Account | None:
        """The queue whose maximum holds the job back. The first such job reserves its headroom."""
        is_lent = job.request.label != self._pool.label
        for account in leaf.chain:
            if account.maximum == account.total or (is_lent and not account.maximum[0]):
                continue
            left, hold = account.maximum.minus(account.used), self._on_limits.get(account)
            end = job.end_if_started(self._now)
            if hold and self._binds(hold, leaf, self._is_owner(leaf, job), end):
                left = left.minus(hold.job.need)
            if count_in(job.request.resources, left) < job.at_least:
                if not hold and self._could_start(leaf, job):
                    self._on_limits[account] = Hold(job, leaf, _borrows(leaf, job), {}, account)
                return account
        return None

    def lifted_for(self, leaf: Account, job: Job) -> Lifted:
        if not self.on_nodes:
            return ()
        is_owner, end = self._is_owner(leaf, job), job.end_if_started(self._now)
        if not is_owner and end > self._last_end:
            return ()
        return tuple([h for h in self.on_nodes if not self._binds(h, leaf, is_owner, end)])

    def lifted_by_time(self, shortest: float) -> Lifted:
        """Those that may not bind a job that runs for `shortest` or longer."""
        if (end := self._now + shortest) > self._last_end:
            return ()
        return tuple([hold for hold in self.on_nodes if end <= hold.due < math.inf])

    def lifted_for_owner(self, leaf: Account | None, also: Lifted) -> Lifted:
        """Those that do not bind a job within the guarantee of `leaf`, or of some leaf."""
        return tuple([h for h in self.on_nodes if (h.borrows and h.leaf is not leaf) or h in also])

    def lift(self, lifted: Lifted) -> None:
        """Have the nodes keep room for every reservation but these."""
        if lifted != self._lifted:
            changes = [
                (hold.job.request.resources, hold.places, sign)
                for hold in self.on_nodes
                if (sign := (hold in self._lifted) - (hold in lifted))
            ]
            self._pool.keep(*changes)
            self._lifted = lifted

    def _binds(self, hold: Hold, leaf: Account, is_owner: bool, end: float) -> bool:
        if is_owner and hold.borrows and hold.leaf is not leaf:
            return False
        return not (end <= self._last_end and end <= hold.due < math.inf)

    def _is_owner(self, leaf: Account, job: Job) -> bool:
        return job.request.label == self._pool.label and not _borrows(leaf, job)

    def _could_start(self, leaf: Account, job: Job) -> bool:
        """A job that grows, or waits for nodes to come back or a wider limit, holds nobody up."""
        size, count = job.request.resources, job.at_least
        if job.is_growing or self._pool.capacity(size) < count:
            return False
        for account in leaf.chain:
            if account.maximum != account.total and count_in(size, account.maximum) < count:
                return False
        return True


def _borrows(leaf: Account, job: Job) -> bool:
    return not has_room(job.request.resources, job.at_least, leaf.guaranteed, leaf.used)
