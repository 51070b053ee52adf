"""One round: find, for each waiting job in turn, the cheapest victims that let it start."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from shoal.resources import NOTHING
from shoal.scheduler.accounts import Account
from shoal.scheduler.books import Books
from shoal.scheduler.model import Victim
from shoal.scheduler.placement import place
from shoal.scheduler.pool import Pool
from shoal.scheduler.preemption.grounds import Ground, Grounds
from shoal.scheduler.preemption.paper import Paper, Room
from shoal.scheduler.preemption.picking import Tally, clear_nodes, pick, put_back
from shoal.scheduler.preemption.rivals import Rivals
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.standing import rounded_up
from shoal.scheduler.preemption.survey import Stock
from shoal.scheduler.state import Job, count_in

# A round holds up the controller, so in a very large cluster the next one carries on from here.
_MOST_LOOKS = 30_000


class Round:
    """Each job that it serves gets a claim on the room that will be free."""

    def __init__(self, books: Books, paper: Paper, stock: Stock) -> None:
        self.victims: list[Victim] = []
        self.served: list[Job] = []
        self._books, self._stock, self._room = books, stock, Room(books, paper)
        cluster = NOTHING
        for pool in books.pools.values():
            cluster = cluster.plus(pool.total)
        self._tally = Tally(cluster, books.policy.preemption, self._room.vacate)

    def run(self, done: set[Hashable]) -> bool:
        """Serve the leaves that are not `done`. False if it stopped for the work that it took."""
        for pool in list(self._books.pools.values()):
            if leaves := list(pool.root.waiting_leaves()):
                grounds = Grounds(self._books, pool, self._stock, self._tally)
                for is_within in (False, True):
                    for leaf in leaves:
                        if self._tally.looks > _MOST_LOOKS:
                            return False
                        if (turn := (pool.label, is_within, leaf.queue.path)) not in done:
                            done.add(turn)
                            self._serve_leaf(pool, leaf, grounds, is_within)
        return True

    def _serve_leaf(self, pool: Pool, leaf: Account, grounds: Grounds, is_within: bool) -> None:
        if is_within:
            rivals = Rivals(self._books, pool, leaf, self._stock, self._tally, grounds)
            find, has_grounds = rivals.against_own, rivals.are_any()
        else:
            find, has_grounds = grounds.against_others, grounds.are_any(leaf)
        heads = list(leaf.line.heads) if has_grounds else []
        last_look = self._tally.looks + _MOST_LOOKS
        for _, job in heads:
            if self._tally.looks > last_look:
                break
            if not (job.claim or self._books.full_queue(job)):
                self._serve(pool, grounds, job, find(job))
            if job.claim and (behind := leaf.line.behind(job)):
                insort(heads, behind)  # further on, so the loop will come to it

    def _serve(self, pool: Pool, grounds: Grounds, job: Job, ways: Iterator[Ground]) -> None:
        """Settle on the first ground that gives the most."""
        best: tuple[int, Ground] | None = None
        for ground in ways:
            grounds.take_snapshot()
            leaf, size = pool.leaf(job), job.request.resources
            owed = min(
                job.at_most, max(rounded_up(leaf, size), *[a.owed(size) for a in leaf.chain])
            )
            picked, count, is_all = self._try(pool, job, ground)
            if count >= job.at_least and (best is None or count > best[0]):
                best = count, ground
                if is_all and count >= owed:
                    break
            put_back(self._tally, picked)
        else:
            if best is None:
                return
            picked, count, _ = self._try(pool, job, best[1])
        for candidate in self._spare_the_needless(pool, job, best[1], picked, count):
            reason = grounds.reason(job, candidate)
            for slot in self._tally.picks[candidate]:
                held = self._books.workers[slot.serial].allocation
                self.victims.append(
                    Victim(
                        allocation=held, for_job=job.request.job, reason=reason, grace=best[1].grace
                    )
                )
        pool.claim(job, place(pool.rooms, job.request.resources, count))
        job.went_beyond |= best[1].is_beyond
        self.served.append(job)

    def _try(self, pool: Pool, job: Job, ground: Ground) -> tuple[list[Candidate], int, bool]:
        """The picks, how many workers could then start, and whether that is all it may have."""
        size, tally = job.request.resources, self._tally
        self._room.measure(job)

        def is_enough() -> bool:
            count = self._count(pool, job, ground)
            return count >= job.at_least and count >= min(job.at_most, ground.limit())

        picked: list[Candidate] = []
        if not ground.by_node_only:
            picked = pick(tally, ground.candidates, ground.rule, is_enough)
            if (count := self._count(pool, job, ground)) >= job.at_least or not picked:
                return picked, count, is_enough()
            # The quota went on workers that are too scattered to make room.
            put_back(tally, picked)
            picked = []
        by_node: dict[str, list[Candidate]] = defaultdict(list)
        tally.looks += len(ground.candidates)
        for candidate in filter(ground.rule, ground.candidates):
            for name in dict.fromkeys(slot.node for slot in candidate.slots):
                if name in pool.nodes and size.fits_in(pool.nodes[name].spec.resources):
                    by_node[name].append(candidate)

        def one_more(name: str) -> Callable[[], bool]:
            node = pool.nodes[name]
            before = count_in(size, node.room)
            return lambda: count_in(size, node.room) > before

        while not is_enough():
            if not (cleared := clear_nodes(tally, by_node, ground.rule, one_more, is_enough)):
                break
            picked += cleared
        return picked, self._count(pool, job, ground), is_enough()

    def _spare_the_needless(
        self, pool: Pool, job: Job, ground: Ground, picked: list[Candidate], count: int
    ) -> list[Candidate]:
        """Put back, the dearest and oldest first, all that the job can start without."""
        kept: list[Candidate] = []
        going_whole = {c.job for c in self._tally.picks if c.cost is not Cost.SHRINK}
        for candidate in sorted(picked, key=lambda candidate: candidate.turn, reverse=True):
            if candidate.cost is not Cost.SHRINK or candidate.job not in going_whole:
                self._tally.put_back(candidate)
                if self._count(pool, job, ground) >= count:
                    going_whole.discard(candidate.job)
                    continue
                self._tally.take(candidate)
            kept.append(candidate)
        return kept[::-1]

    def _count(self, pool: Pool, job: Job, ground: Ground) -> int:
        room = self._room.count
        return room and min(room, job.at_most, ground.limit(), pool.leaf(job).allowance(job))
