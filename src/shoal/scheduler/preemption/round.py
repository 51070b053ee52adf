"""One round: find, for each waiting job in turn, the cheapest victims that let it start."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from shoal.resources import NOTHING
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Victim
from shoal.scheduler.preemption.candidates import CandidateCache
from shoal.scheduler.preemption.dry_run import DryRun, FitCounter
from shoal.scheduler.preemption.inter_queue import InterQueuePreemption, PreemptionOption
from shoal.scheduler.preemption.intra_queue import IntraQueuePreemption
from shoal.scheduler.preemption.overuse import rounded_up
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.victims import VictimSelection, clear_nodes, pick, put_back
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob, count_in
from shoal.scheduler.state.scheduler_state import SchedulerState

# A round holds up the controller, so in a very large cluster the next one carries on from here.
_MOST_LOOKS = 30_000


class PreemptionRound:
    """Each job that it serves gets a claim on the room that will be free."""

    def __init__(self, state: SchedulerState, paper: DryRun, stock: CandidateCache) -> None:
        self.victims: list[Victim] = []
        self.served: list[SchedulerJob] = []
        self._state, self._stock, self._room = state, stock, FitCounter(state, paper)
        cluster = NOTHING
        for partition in state.partitions.values():
            cluster = cluster.plus(partition.total)
        self._tally = VictimSelection(cluster, state.policy.preemption, self._room.vacate)

    def run(self, done: set[Hashable]) -> bool:
        """Serve the leaves that are not `done`. False if it stopped for the work that it took."""
        for partition in list(self._state.partitions.values()):
            if leaves := list(partition.root.waiting_leaves()):
                grounds = InterQueuePreemption(self._state, partition, self._stock, self._tally)
                for is_within in (False, True):
                    for leaf in leaves:
                        if self._tally.looks > _MOST_LOOKS:
                            return False
                        if (turn := (partition.label, is_within, leaf.queue.path)) not in done:
                            done.add(turn)
                            self._serve_leaf(partition, leaf, grounds, is_within)
        return True

    def _serve_leaf(
        self,
        partition: NodePartition,
        leaf: QueueState,
        grounds: InterQueuePreemption,
        is_within: bool,
    ) -> None:
        if is_within:
            rivals = IntraQueuePreemption(
                self._state, partition, leaf, self._stock, self._tally, grounds
            )
            find, has_grounds = rivals.against_own, rivals.are_any()
        else:
            find, has_grounds = grounds.against_others, grounds.are_any(leaf)
        heads = list(leaf.pending_jobs.heads) if has_grounds else []
        last_look = self._tally.looks + _MOST_LOOKS
        for _, job in heads:
            if self._tally.looks > last_look:
                break
            if not (job.nomination or self._state.full_queue(job)):
                self._serve(partition, grounds, job, find(job))
            if job.nomination and (behind := leaf.pending_jobs.behind(job)):
                insort(heads, behind)  # further on, so the loop will come to it

    def _serve(
        self,
        partition: NodePartition,
        grounds: InterQueuePreemption,
        job: SchedulerJob,
        ways: Iterator[PreemptionOption],
    ) -> None:
        """Settle on the first ground that gives the most."""
        best: tuple[int, PreemptionOption] | None = None
        for ground in ways:
            grounds.take_snapshot()
            leaf, size = partition.leaf(job), job.request.resources
            owed = min(
                job.at_most, max(rounded_up(leaf, size), *[a.owed(size) for a in leaf.chain])
            )
            picked, count, is_all = self._try(partition, job, ground)
            if count >= job.at_least and (best is None or count > best[0]):
                best = count, ground
                if is_all and count >= owed:
                    break
            put_back(self._tally, picked)
        else:
            if best is None:
                return
            picked, count, _ = self._try(partition, job, best[1])
        for candidate in self._spare_the_needless(partition, job, best[1], picked, count):
            reason = grounds.reason(job, candidate)
            for slot in self._tally.picks[candidate]:
                held = self._state.workers[slot.serial].allocation
                self.victims.append(
                    Victim(
                        allocation=held, for_job=job.request.job, reason=reason, grace=best[1].grace
                    )
                )
        partition.nominate(job, place(partition.by_available, job.request.resources, count))
        job.went_beyond |= best[1].is_beyond
        self.served.append(job)

    def _try(
        self, partition: NodePartition, job: SchedulerJob, ground: PreemptionOption
    ) -> tuple[list[Candidate], int, bool]:
        """The picks, how many workers could then start, and whether that is all it may have."""
        size, tally = job.request.resources, self._tally
        self._room.measure(job)

        def is_enough() -> bool:
            count = self._count(partition, job, ground)
            return count >= job.at_least and count >= min(job.at_most, ground.limit())

        picked: list[Candidate] = []
        if not ground.by_node_only:
            picked = pick(tally, ground.candidates, ground.rule, is_enough)
            if (count := self._count(partition, job, ground)) >= job.at_least or not picked:
                return picked, count, is_enough()
            # The quota went on workers that are too scattered to make room.
            put_back(tally, picked)
            picked = []
        by_node: dict[str, list[Candidate]] = defaultdict(list)
        tally.looks += len(ground.candidates)
        for candidate in filter(ground.rule, ground.candidates):
            for name in dict.fromkeys(slot.node for slot in candidate.slots):
                if name in partition.nodes and size.fits_in(partition.nodes[name].spec.resources):
                    by_node[name].append(candidate)

        def one_more(name: str) -> Callable[[], bool]:
            node = partition.nodes[name]
            before = count_in(size, node.available)
            return lambda: count_in(size, node.available) > before

        while not is_enough():
            if not (cleared := clear_nodes(tally, by_node, ground.rule, one_more, is_enough)):
                break
            picked += cleared
        return picked, self._count(partition, job, ground), is_enough()

    def _spare_the_needless(
        self,
        partition: NodePartition,
        job: SchedulerJob,
        ground: PreemptionOption,
        picked: list[Candidate],
        count: int,
    ) -> list[Candidate]:
        """Put back, the dearest and oldest first, all that the job can start without."""
        kept: list[Candidate] = []
        going_whole = {c.job for c in self._tally.picks if c.cost is not Cost.SHRINK}
        for candidate in sorted(picked, key=lambda candidate: candidate.turn, reverse=True):
            if candidate.cost is not Cost.SHRINK or candidate.job not in going_whole:
                self._tally.put_back(candidate)
                if self._count(partition, job, ground) >= count:
                    going_whole.discard(candidate.job)
                    continue
                self._tally.take(candidate)
            kept.append(candidate)
        return kept[::-1]

    def _count(self, partition: NodePartition, job: SchedulerJob, ground: PreemptionOption) -> int:
        available = self._room.count
        return available and min(
            available, job.at_most, ground.limit(), partition.leaf(job).allowance(job)
        )
