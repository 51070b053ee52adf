"""When a round runs, and what is remembered between rounds."""

import math
from collections.abc import Hashable, Iterable

from shoal.resources import NOTHING
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Allocation, Victim
from shoal.scheduler.preemption.candidates import CandidateCache, CandidatesByLeaf
from shoal.scheduler.preemption.dry_run import DryRun
from shoal.scheduler.preemption.marks import Marks
from shoal.scheduler.preemption.round import PreemptionRound
from shoal.scheduler.state.records import SchedulerJob, SchedulerWorker, count_in
from shoal.scheduler.state.scheduler_state import SchedulerState

# Even SIGKILL takes a while to be reported.
_LEAST_PATIENCE = 10.0


class Preemptor:
    def __init__(self, state: SchedulerState) -> None:
        self.observed: list[Victim] = []
        self._state = state
        self._marks = Marks(_LEAST_PATIENCE)
        self._going: set[int] = set()  # the marked, and those whose room nobody counts on any more
        self._promised: dict[str, list[SchedulerWorker]] = {}  # who leaves for each job
        self._last_round = -math.inf
        self._seen = -1  # the count of changes at the last round
        self._retry_at = math.inf
        self._done: set[Hashable] = set()  # by rounds that did not get to every leaf
        self._offers: CandidatesByLeaf = {}

    def set_leaving(self, worker: SchedulerWorker, for_job: str | None, by: float) -> None:
        serial = worker.allocation.serial
        if serial in self._going and (serial not in self._marks.due or by == worker.leaves_by):
            return
        if serial not in self._going and for_job is not None:
            self._promised.setdefault(for_job, []).append(worker)
            worker.job.may_go_beyond = not worker.job.went_beyond
        self._going.add(serial)
        self._marks.set(serial, by, self._state.policy.preemption)
        worker.expect_gone(by)
        self._state.last_end = max(self._state.last_end, by)
        self._state.changes += 1

    def forget(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if allocation.serial in self._going:
                self._going.remove(allocation.serial)
                self._marks.forget(allocation.serial)

    def review_nominations(self) -> None:
        """Renew the claims that a restart or a change to a node has wiped out."""
        for name, leavers in list(self._promised.items()):
            job = self._state.jobs.get(name)
            if job and job.at_most and not job.nomination and not job.workers:
                self._renew(job, leavers)
            if not any(worker.leaves_by < math.inf for worker in leavers):
                del self._promised[name]

    def next_round_at(self) -> float:
        state, settings = self._state, self._state.policy.preemption
        if not (settings.enabled and state.workers and self._is_anyone_waiting()):
            return math.inf
        earliest = max(0.0, self._last_round + settings.interval)
        return earliest if self._seen != state.changes else max(earliest, self._retry_at)

    def run(self, now: float) -> list[Victim]:
        state, settings = self._state, self._state.policy.preemption
        self._last_round = min(self._last_round, now)  # the clock may have been set back
        if now < (due := self.next_round_at()):
            if due == math.inf and self._seen != state.changes:
                self.observed = []
            return []
        state.refresh()
        self._give_up_on_the_overdue(now)
        is_resumed = bool(self._done)
        stock = CandidateCache(state, self._going, now, self._offers)
        with DryRun(state, self._marks.due) as paper:
            decision = PreemptionRound(state, paper, stock)
            is_finished = decision.run(self._done)
            leavers = list(paper.gone)
        victims = {victim.allocation.serial: victim for victim in decision.victims}
        warned = self._marks.warn(((s, v.grace) for s, v in victims.items()), now, settings)
        for serial in warned:
            victim = victims[serial]
            self.set_leaving(state.workers[serial], victim.for_job, now + victim.grace)
        self.observed = decision.victims if settings.observe_only else []
        for job in decision.served:
            job.awaited = leavers
            if settings.observe_only:
                state.home(job).nominate(job, {})
        # Leaves that an earlier round looked at have seen only the changes before that.
        self._last_round, self._seen = now, self._seen if is_resumed else state.changes
        self._retry_at = min(stock.ripe_at, self._marks.next_expiry() + 1)
        if is_finished:
            self._done.clear()
        else:
            self._retry_at = now
        if decision.served and not settings.observe_only:
            state.changes += 1
        return [victims[serial] for serial in warned]

    def _is_anyone_waiting(self) -> bool:
        return any(partition.sizes.items for partition in self._state.partitions.values())

    def _give_up_on_the_overdue(self, now: float) -> None:
        """A process that will not die must not keep a job waiting for its room."""
        for serial in self._marks.expire(now):
            worker = self._state.workers[serial]
            worker.expect_gone(math.inf)
            partition = self._state.partitions[worker.node.spec.label]
            for job in [job for job in partition.nominees if worker.node in job.nomination]:
                partition.nominate(job, {})
            self._state.changes += 1

    def _renew(self, job: SchedulerJob, leavers: list[SchedulerWorker]) -> None:
        partition, size, freed = self._state.home(job), job.request.resources, NOTHING
        for worker in leavers:
            freed = freed.plus(worker.size)
        with DryRun(self._state, self._marks.due) as paper:
            count = min(job.at_most, max(job.at_least, count_in(size, freed)))
            places = place(
                partition.by_available, size, min(count, partition.leaf(job).headroom(job))
            )
            if sum(places.values()) >= job.at_least:
                partition.nominate(job, places)
                job.awaited = list(paper.gone)
