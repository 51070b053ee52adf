"""The entry point of preemption: when rounds run, and the state kept between them."""

import math
from collections.abc import Hashable, Iterable

from shoal.resources import NOTHING
from shoal.scheduler.allocate.placement import place
from shoal.scheduler.model import Allocation, Victim
from shoal.scheduler.preemption.candidates import CandidateCache, CandidatesByLeaf
from shoal.scheduler.preemption.dry_run import DryRun
from shoal.scheduler.preemption.marks import Marks
from shoal.scheduler.preemption.round import PreemptionRound
from shoal.scheduler.state.records import SchedulerJob, SchedulerWorker
from shoal.scheduler.state.scheduler_state import SchedulerState

# Seconds to wait for a worker past its deadline: even SIGKILL takes a while to be reported.
_MIN_OVERDUE_TIME = 10.0


class Preemptor:
    """Runs preemption rounds when they are due, and tracks the workers told to stop.

    With `observe_only`, `observed` holds the victims that the last round would have stopped.
    """

    def __init__(self, state: SchedulerState) -> None:
        self.observed: list[Victim] = []
        self.effort = 0  # the work of the last round, in candidates examined
        self._state = state
        self._marks = Marks(_MIN_OVERDUE_TIME)
        self._leaving: set[int] = set()  # serials of the marked workers, and of the overdue
        self._victims_by_job: dict[str, list[SchedulerWorker]] = {}  # by the job they leave for
        self._last_round = -math.inf
        self._changes_seen = -1  # the state's change counter at the last round
        self._retry_at = math.inf
        self._done: set[Hashable] = set()  # the leaves already served, if a round was cut short
        self._candidates: CandidatesByLeaf = {}

    def copy_for(self, state: SchedulerState) -> "Preemptor":
        """Return a preemptor that carries on from this one, in a copy of the scheduler's state."""
        copy = Preemptor(state)
        copy._marks, copy._leaving = self._marks.copy(), set(self._leaving)
        copy._last_round, copy._retry_at = self._last_round, self._retry_at
        copy._changes_seen, copy._done = self._changes_seen, set(self._done)
        for job, workers in self._victims_by_job.items():
            serials = [w.allocation.serial for w in workers if w.leaves_by < math.inf]
            copy._victims_by_job[job] = [state.workers[serial] for serial in serials]
        return copy

    def set_leaving(self, worker: SchedulerWorker, for_job: str | None, by: float) -> None:
        """Record that a worker must be gone by the time `by`, to free resources for `for_job`."""
        serial = worker.allocation.serial
        if serial in self._leaving and (serial not in self._marks.due or by == worker.leaves_by):
            return
        if serial not in self._leaving and for_job is not None:
            self._victims_by_job.setdefault(for_job, []).append(worker)
            worker.job.may_go_beyond = not worker.job.went_beyond
        self._leaving.add(serial)
        self._marks.set(serial, by, self._state.policy.preemption)
        worker.expect_gone(by)
        self._state.last_end = max(self._state.last_end, by)
        self._state.changes += 1

    def forget(self, allocations: Iterable[Allocation]) -> None:
        """Drop the marks of workers whose allocations have been released."""
        for allocation in allocations:
            if allocation.serial in self._leaving:
                self._leaving.remove(allocation.serial)
                self._marks.forget(allocation.serial)

    def review_nominations(self) -> None:
        """Nominate freed resources again for jobs that preempted others and have yet to start.

        A controller restart or a change to a node wipes out such nominations.
        """
        for name, leaving_workers in list(self._victims_by_job.items()):
            job = self._state.jobs.get(name)
            if job and job.at_most and not job.nomination and not job.workers:
                self._renew(job, leaving_workers)
            if not any(worker.leaves_by < math.inf for worker in leaving_workers):
                del self._victims_by_job[name]

    def next_round_at(self) -> float:
        """Return when the next round is due, or infinity if a round could achieve nothing."""
        state, settings = self._state, self._state.policy.preemption
        if not (settings.enabled and state.workers and self._has_pending_jobs()):
            return math.inf
        earliest = max(0.0, self._last_round + settings.interval)
        return earliest if self._changes_seen != state.changes else max(earliest, self._retry_at)

    def run(self, now: float) -> list[Victim]:
        """Run a preemption round if one is due, and return the newly marked victims."""
        state, settings = self._state, self._state.policy.preemption
        self._last_round = min(self._last_round, now)  # the clock may have been set back
        if now < (due := self.next_round_at()):
            if due == math.inf and self._changes_seen != state.changes:
                self.observed = []
            return []
        state.refresh()
        self._abandon_overdue(now)
        is_resumed = bool(self._done)
        cache = CandidateCache(state, self._leaving, now, self._candidates)
        with DryRun(state, self._marks.due) as dry_run:
            this_round = PreemptionRound(state, dry_run, cache)
            is_finished = this_round.run(self._done)
            leaving_workers = list(dry_run.gone)
        self.effort = this_round.effort
        victims = {victim.allocation.serial: victim for victim in this_round.victims}
        marked = self._marks.mark_new(((s, v.grace) for s, v in victims.items()), now, settings)
        for serial in marked:
            victim = victims[serial]
            self.set_leaving(state.workers[serial], victim.for_job, now + victim.grace)
        earlier = self.observed if is_resumed else []
        self.observed = earlier + this_round.victims if settings.observe_only else []
        if settings.observe_only:
            for job in this_round.served:
                state.home(job).nominate(job, {})
        elif this_round.served:
            # Earlier nominees wait for the new victims too, since until these have gone the new
            # nominations may cover what the earlier victims free.
            for partition in state.partitions.values():
                for job in partition.nominees:
                    job.awaited = leaving_workers
        # Leaves that an earlier round looked at have seen only the changes before that.
        self._last_round, self._changes_seen = (
            now,
            self._changes_seen if is_resumed else state.changes,
        )
        self._retry_at = min(cache.eligible_at, self._marks.next_expiry() + 1)
        if is_finished:
            self._done.clear()
        else:
            self._retry_at = now
        if this_round.served and not settings.observe_only:
            state.changes += 1
        return [victims[serial] for serial in marked]

    def _has_pending_jobs(self) -> bool:
        return any(partition.sizes.items for partition in self._state.partitions.values())

    def _abandon_overdue(self, now: float) -> None:
        """Stop counting on the resources of victims that are long past their deadline.

        A process that will not die must not keep a job pending, so nominations on its node are
        dropped and other victims can be chosen.
        """
        for serial in self._marks.expire(now):
            worker = self._state.workers[serial]
            worker.expect_gone(math.inf)
            partition = self._state.partitions[worker.node.spec.label]
            for job in [job for job in partition.nominees if worker.node in job.nomination]:
                partition.nominate(job, {})
            self._state.changes += 1

    def _renew(self, job: SchedulerJob, leaving_workers: list[SchedulerWorker]) -> None:
        """Keep for a job the resources that its departing victims will free, if it fits there."""
        partition, size, freed = self._state.home(job), job.request.resources, NOTHING
        for worker in leaving_workers:
            freed = freed.plus(worker.size)
        with DryRun(self._state, self._marks.due) as dry_run:
            count = min(job.at_most, max(job.at_least, size.count_in(freed)))
            places = place(
                partition.by_available, job, min(count, partition.leaf(job).headroom(job))
            )
            if sum(places.values()) >= job.at_least:
                partition.nominate(job, places)
                job.awaited = list(dry_run.gone)
