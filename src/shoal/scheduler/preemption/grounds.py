"""On what grounds a waiting job may take room from other queues, the cheapest first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.pool import Pool
from shoal.scheduler.preemption.picking import Rule, Tally
from shoal.scheduler.preemption.quotas import Quota, Selector, grace_of, quota, selectors
from shoal.scheduler.preemption.snapshot import Candidate, Cost, Usage
from shoal.scheduler.preemption.standing import (
    Standing,
    is_below,
    rounded_up,
    standing,
    standing_with,
)
from shoal.scheduler.preemption.survey import Stock, usage_of
from shoal.scheduler.settings import Preemption
from shoal.scheduler.state import Job, count_in

# Past this much work in a round, only a leaf's first job asks for more than the leaf's guarantee.
_FEW_LOOKS = 3000


@dataclass
class Ground:
    """`limit` says how many workers the job is entitled to, given what has been picked."""

    candidates: list[Candidate]
    rule: Rule
    limit: Callable[[], int]
    grace: float
    by_node_only: bool = False
    is_beyond: bool = False  # the job's queue ends above its guarantee


class Grounds:
    """For one round, on the nodes with one label."""

    def __init__(self, books: Books, pool: Pool, stock: Stock, tally: Tally) -> None:
        self._books, self._pool, self._stock, self._tally = books, pool, stock, tally
        self._settings = books.policy.preemption
        self._quotas: dict[Selector, Quota] = {}
        self._lists: dict[tuple[Selector | None, Cost], list[Candidate]] = {}
        self._roots: dict[str, Usage] = {}
        self._visited: set[Account] = set()
        leaves = [account for account in pool.accounts.values() if account.jobs]
        self._borrowers = [a for a in leaves if _is_over(a) and not a.queue.protected]
        self._standings: dict[Account, Standing] = {}
        self.has_excess = bool(self._borrowers)
        self._has_lent = pool.lends and any(not j.request.label for a in leaves for j in a.jobs)

    def are_any(self, leaf: Account) -> bool:
        """If not, no job that waits in the leaf has a ground."""
        if self._has_lent or (self.has_excess and self._settings.balance):
            return True
        return self.has_excess and any(
            is_below(owner, size) for owner in leaf.chain for size, _ in leaf.line.shapes
        )

    def against_others(self, job: Job) -> Iterator[Ground]:
        """Those who borrow the job's label, or its queue's guarantee."""
        leaf, size, settings = self._pool.leaf(job), job.request.resources, self._settings
        if self._has_lent:
            lent = self._eligible(None, Cost.JOB)
            yield Ground(
                lent, lambda c: self._is_lent(c, leaf), lambda: job.at_most, settings.grace
            )
        if not self.has_excess:
            return
        most = job.at_least - 1
        is_thorough = leaf not in self._visited or self._tally.looks <= _FEW_LOOKS
        self._visited.add(leaf)
        for owner in leaf.chain if is_thorough else [leaf]:
            if (owed := min(owner.owed(size), job.at_most)) > most:
                most = owed
                yield from self._cheapest_first(leaf, owner, owed)
        below = min(rounded_up(leaf, size), job.at_most) if is_thorough else 0
        is_leaving = leaf.jobs.get(job, 0) < len(job.workers)
        count = max(below, job.at_least)
        if below and count > most and job.may_go_beyond and not is_leaving:
            yield from self._beyond_guarantee(leaf, job, count)
        if settings.balance:
            ideal = self._quota(Selector.BALANCE).ideals.get((leaf.queue.path, self._pool.label))
            if ideal and (due := count_in(size, ideal.minus(leaf.used))) >= job.at_least:
                yield self._ground(Selector.BALANCE, leaf, Cost.JOB, due)

    def against_all_borrowers(self, taker: Account, count: int) -> Ground:
        return self._ground(self._for_owners()[-1], taker, Cost.JOB, count)

    def _cheapest_first(self, taker: Account, owner: Account, count: int) -> Iterator[Ground]:
        """For `count` workers within the guarantee of `owner`: the taker, or a queue above it."""
        sizes = dict.fromkeys(self._for_owners(), 0)
        for dearest in (Cost.SHRINK, Cost.SUSPEND, Cost.JOB):
            for selector, earlier in sizes.items():
                ground = self._ground(selector, taker, dearest, count, owner)
                sizes[selector] = len(ground.candidates)
                if sizes[selector] > earlier or dearest is Cost.JOB:
                    yield ground

    def _beyond_guarantee(self, leaf: Account, job: Job, count: int) -> Iterator[Ground]:
        """For a queue below its guarantee, which `count` workers would take past it."""
        size, after = job.request.resources, standing_with(leaf, job, count)
        full = [own for own in leaf.chain if not is_below(own, size)]
        givers = {
            giver.queue.path: giver
            for giver, before in self._first_standings().items()
            if before > after and all(own in giver.chain for own in full)
        }
        if not givers:
            return
        ground = self.against_all_borrowers(leaf, count)
        is_extra = job.is_growing or count > job.at_least
        yield Ground(
            [
                candidate
                for candidate in ground.candidates
                if candidate.leaf[0] in givers and not (is_extra and len(candidate.slots) > 1)
            ],
            lambda candidate: (
                ground.rule(candidate) and standing(givers[candidate.leaf[0]]) > after
            ),
            ground.limit,
            ground.grace,
            is_beyond=True,
        )

    def take_snapshot(self) -> None:
        """Call it before the first pick: the tally subtracts the picks from these amounts."""
        if not self._roots and self.has_excess:
            self._first_standings()
            self._roots = {self._pool.label: usage_of(self._books, self._pool, self._pool.root)}

    def reason(self, job: Job, candidate: Candidate) -> str:
        request, other = job.request, self._books.jobs[candidate.job].request
        if candidate.borrowed:
            return f"job {request.job} asks for the nodes labelled {request.label!r}"
        if other.queue != request.queue:
            return f"queue {request.queue!r} takes back its share, for job {request.job}"
        leaf = self._pool.leaf(job)
        if other.priority < request.priority and heeds_priority(leaf, self._settings):
            return f"job {request.job} of its queue has a higher priority"
        return f"it had more than its part of the queue, and job {request.job} needs some"

    def _ground(
        self,
        selector: Selector,
        taker: Account,
        dearest: Cost,
        count: int,
        owner: Account | None = None,
    ) -> Ground:
        is_by_node = selector is Selector.RESERVED
        is_owed = self._tally.within(self._quota(selector), entirely=is_by_node)

        def allows(candidate: Candidate) -> bool:
            giver = self._pool.accounts[candidate.leaf[0]]
            if candidate.borrowed:
                return self._is_lent(candidate, taker)
            if (owner or taker) in giver.chain or not is_owed(candidate):
                return False
            # A subtree that is within its guarantee loses nothing to those outside it.
            return all(_is_over(account) for account in giver.chain if account not in taker.chain)

        grace = grace_of(selector, self._settings)
        return Ground(self._eligible(selector, dearest), allows, lambda: count, grace, is_by_node)

    def _eligible(self, selector: Selector | None, dearest: Cost) -> list[Candidate]:
        """The label's borrowers, and what costs no more than `dearest` in leaves with a target."""
        if (selector, dearest) not in self._lists:
            targets = self._quota(selector).targets if selector else {}
            owing = {leaf for leaf, target in targets.items() if any(target)}
            leaves = [
                leaf
                for path, leaf in self._pool.accounts.items()
                if self._has_lent or (path, self._pool.label) in owing
            ]
            self._lists[selector, dearest] = [
                candidate
                for candidate in self._stock.of_leaves(self._pool, tuple(leaves))
                if candidate.borrowed or (candidate.cost <= dearest and candidate.leaf in owing)
            ]
        return self._lists[selector, dearest]

    def _for_owners(self) -> list[Selector]:
        found: list[Selector] = [s for s in selectors(self._settings) if s is not Selector.BALANCE]
        # A termination factor asks for gentleness, which a second helping would undo.
        is_gentle = self._settings.natural_termination_factor < 1
        return found if is_gentle else [*found, Selector.SURPLUS]

    def _first_standings(self) -> dict[Account, Standing]:
        """The borrowers', before any pick."""
        if not self._standings:
            self._standings = {leaf: standing(leaf) for leaf in self._borrowers}
        return self._standings

    def _quota(self, selector: Selector) -> Quota:
        if selector not in self._quotas:
            self.take_snapshot()
            found = quota(self._roots, self._settings, selector, self._tally.budget)
            self._quotas[selector] = found
        return self._quotas[selector]

    def _is_lent(self, candidate: Candidate, taker: Account) -> bool:
        giver = self._pool.accounts[candidate.leaf[0]]
        return candidate.borrowed and (giver is taker or not giver.queue.protected)


def heeds_priority(leaf: Account, settings: Preemption) -> bool:
    queue = leaf.queue
    return settings.by_priority and queue.ordering == "fifo" and not queue.protected_within


def _is_over(account: Account) -> bool:
    return not account.used.fits_in(account.guaranteed)
