"""One preemption round: for each pending job in turn, the cheapest victims that let it start."""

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
from shoal.scheduler.preemption.overuse import owed_rounded_up
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.victims import (
    VictimSelection,
    clear_nodes,
    deselect_all,
    select_victims,
)
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState

# A round blocks the controller, so it stops at this effort and the next round carries on.
_MAX_EFFORT = 30_000


class PreemptionRound:
    """One round of choosing victims, made inside a dry run.

    Each job in `served` gets a nomination: the resources that `victims` free are kept for it.
    """

    def __init__(self, state: SchedulerState, dry_run: DryRun, cache: CandidateCache) -> None:
        self.victims: list[Victim] = []
        self.served: list[SchedulerJob] = []
        self._state, self._cache, self._fit = state, cache, FitCounter(state, dry_run)
        cluster = NOTHING
        for partition in state.partitions.values():
            cluster = cluster.plus(partition.total)
        self._selection = VictimSelection(cluster, state.policy.preemption, self._fit.vacate)

    @property
    def effort(self) -> int:
        """The round's work so far, in candidates examined."""
        return self._selection.effort

    def run(self, done: set[Hashable]) -> bool:
        """Find victims for the pending jobs of all leaf queues, and return whether it finished.

        On each node partition, preemption between queues comes before preemption within them. Steps
        in `done` are skipped and new ones are added, so a round that reaches the effort limit can
        be resumed.
        """
        for partition in list(self._state.partitions.values()):
            if leaves := list(partition.root.pending_leaves()):
                inter_queue = InterQueuePreemption(
                    self._state, partition, self._cache, self._selection
                )
                for is_intra_queue in (False, True):
                    for leaf in leaves:
                        if self._selection.effort > _MAX_EFFORT:
                            return False
                        if (step := (partition.label, is_intra_queue, leaf.queue.path)) not in done:
                            done.add(step)
                            self._serve_leaf(partition, leaf, inter_queue, is_intra_queue)
        return True

    def _serve_leaf(
        self,
        partition: NodePartition,
        leaf: QueueState,
        inter_queue: InterQueuePreemption,
        is_intra_queue: bool,
    ) -> None:
        """Find victims for a leaf queue's pending jobs, in other queues or in the leaf itself.

        Among jobs with identical requests, the next is tried only if the previous one was served.
        """
        if is_intra_queue:
            intra_queue = IntraQueuePreemption(
                self._state, partition, leaf, self._cache, self._selection, inter_queue
            )
            find, has_options = intra_queue.options_for, intra_queue.may_have_options()
        else:
            find, has_options = inter_queue.options_for, inter_queue.may_have_options(leaf)
        heads = list(leaf.pending_jobs.heads) if has_options else []
        effort_limit = self._selection.effort + _MAX_EFFORT
        for _, job in heads:
            if self._selection.effort > effort_limit:
                break
            if not (job.nomination or self._state.full_queue(job)):
                self._serve(partition, inter_queue, job, find(job))
            if job.nomination and (behind := leaf.pending_jobs.next_in_class(job)):
                insort(heads, behind)  # further on, so the loop will come to it

    def _serve(
        self,
        partition: NodePartition,
        inter_queue: InterQueuePreemption,
        job: SchedulerJob,
        options: Iterator[PreemptionOption],
    ) -> None:
        """Choose a job's victims by the first option that starts the most workers, and nominate."""
        best: tuple[int, PreemptionOption] | None = None
        for option in options:
            inter_queue.take_snapshot()
            leaf, size = partition.leaf(job), job.request.resources
            owed = min(
                job.at_most, max(owed_rounded_up(leaf, size), *[a.owed(size) for a in leaf.chain])
            )
            chosen, count, is_satisfied = self._try(partition, job, option)
            if count >= job.at_least and (best is None or count > best[0]):
                best = count, option
                if is_satisfied and count >= owed:
                    break
            deselect_all(self._selection, chosen)
        else:
            if best is None:
                return
            chosen, count, _ = self._try(partition, job, best[1])
        for candidate in self._reprieve(partition, job, best[1], chosen, count):
            reason = inter_queue.reason(job, candidate)
            grace = self._state.grace_of(self._state.jobs[candidate.job].request, best[1].grace)
            for worker in self._selection.selected[candidate]:
                allocation = self._state.workers[worker.serial].allocation
                self.victims.append(
                    Victim(
                        allocation=allocation,
                        for_job=job.request.job,
                        reason=reason,
                        grace=grace,
                    )
                )
        partition.nominate(job, place(partition.by_available, job, count))
        job.went_beyond |= best[1].exceeds_guarantee
        self.served.append(job)

    def _try(
        self, partition: NodePartition, job: SchedulerJob, option: PreemptionOption
    ) -> tuple[list[Candidate], int, bool]:
        """Select victims by one option, and leave them selected.

        Returns the victims, how many of the job's workers could then start, and whether that is all
        that the option entitles the job to.
        """
        selection = self._selection
        self._fit.measure(job)

        def is_enough() -> bool:
            count = self._count(partition, job, option)
            return count >= job.at_least and count >= min(job.at_most, option.limit())

        chosen: list[Candidate] = []
        if not option.by_node_only:
            chosen = select_victims(selection, option.candidates, option.rule, is_enough)
            if (count := self._count(partition, job, option)) >= job.at_least or not chosen:
                return chosen, count, is_enough()
            # The targets were spent on workers too scattered for the job to fit: go node by node.
            deselect_all(selection, chosen)
            chosen = []
        by_node: dict[str, list[Candidate]] = defaultdict(list)
        selection.effort += len(option.candidates)
        for candidate in filter(option.rule, option.candidates):
            for name in dict.fromkeys(worker.node for worker in candidate.workers):
                if (node := partition.nodes.get(name)) and job.count_on(node, node.spec.resources):
                    by_node[name].append(candidate)

        def one_more(name: str) -> Callable[[], bool]:
            return self._fit.goal_on(partition.nodes[name])

        while not is_enough():
            if not (cleared := clear_nodes(selection, by_node, option.rule, one_more, is_enough)):
                break
            chosen += cleared
        return chosen, self._count(partition, job, option), is_enough()

    def _reprieve(
        self,
        partition: NodePartition,
        job: SchedulerJob,
        option: PreemptionOption,
        chosen: list[Candidate],
        count: int,
    ) -> list[Candidate]:
        """Deselect the victims that `count` workers can start without, and return the rest.

        The costliest and oldest victims are reprieved first.
        """
        kept: list[Candidate] = []
        stopped_whole = {c.job for c in self._selection.selected if c.cost is not Cost.SHRINK}
        for candidate in sorted(chosen, key=lambda candidate: candidate.sort_key, reverse=True):
            if candidate.cost is not Cost.SHRINK or candidate.job not in stopped_whole:
                self._selection.deselect(candidate)
                if self._count(partition, job, option) >= count:
                    stopped_whole.discard(candidate.job)
                    continue
                self._selection.select(candidate)
            kept.append(candidate)
        return kept[::-1]

    def _count(self, partition: NodePartition, job: SchedulerJob, option: PreemptionOption) -> int:
        """Return how many of the job's workers fit in the dry run and are within its limits."""
        available = self._fit.count
        return available and min(
            available, job.at_most, option.limit(), partition.leaf(job).allowance(job)
        )
