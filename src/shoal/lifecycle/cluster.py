"""The facts that the lifecycle takes, one method for each."""

import heapq
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from shoal.lifecycle import eviction, generations, jobs, recovery_stats, workers
from shoal.lifecycle.effects import (
    AdoptWorker,
    Effects,
    Settings,
    StartWorker,
    StopWorker,
    Transition,
)
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.jobs import Exit, JobSpec, Mode, Progress, WorkerId, WorkerState
from shoal.records.membership import Commit, Presence, View
from shoal.records.nodes import NodeSpec
from shoal.resources import NOTHING, Resources
from shoal.scheduler import Allocation, Policy, Scheduler, Victim

_WENT_ON = "began another call of iterate or train, though the one before it had not ended"
_SCRIPT_DIED = "lost its training script in the middle of a call, while its command went on"


class Cluster:
    """Tell it what happened, then call `advance` and carry out the effects.

    Facts about a worker that is no longer current are ignored, so any may arrive twice or late.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.jobs: dict[str, Job] = {}  # those that have not ended
        self.scheduler = scheduler  # for questions; facts reach it through this class
        self.may_preempt = True
        self._step = Transition(scheduler, settings)
        self.meters = self._step.meters  # readings are restored before the jobs
        self.meters.configure(scheduler.policy)
        self._timers: list[tuple[float, str]] = []
        self._due: dict[str, float] = {}

    def advance(self, now: float) -> Effects:
        """Draw the consequences of all facts so far, and of the time."""
        step = self._at(now)
        while self._next_timer() <= now:
            _, job_id = heapq.heappop(self._timers)
            del self._due[job_id]
            step.touch(self.jobs[job_id])
        self.meters.order_users(now, self.scheduler, len(self.jobs))
        self._place()
        if self.may_preempt and (victims := self.scheduler.preempt(now)):
            by_job: dict[str, list[Victim]] = {}
            for victim in victims:
                by_job.setdefault(victim.allocation.job, []).append(victim)
            for job_id, its_victims in by_job.items():
                eviction.preempt(step, self.jobs[job_id], its_victims)
            self._place()
        effects, step.effects = step.effects, Effects()
        effects.readings, effects.charges = self.meters.take_changes()
        return effects

    def next_deadline(self) -> float:
        """When `advance` is next due, if nothing happens before."""
        next_round = self.scheduler.next_round_at() if self.may_preempt else math.inf
        return min(self._next_timer(), next_round)

    def configure(self, policy: Policy) -> None:
        """Raises ConfigError, with nothing changed, if a job would be left without its queue."""
        self.scheduler.configure(policy)
        self.meters.configure(policy)
        self._step.settings = replace(self._step.settings, grace=policy.preemption.grace)

    # Jobs

    def submit(
        self, now: float, order: int, user: str, spec: JobSpec, groups: Collection[str] = ()
    ) -> Job:
        """Raises JobRejected, with nothing changed, if the job could never run."""
        step = self._at(now)
        request = step.scheduler.admit(str(order), order, user, spec, groups)
        job = Job(spec=spec, request=request, submitted_at=now)
        self.restore(job)
        step.record(job, "job_submitted")
        return job

    def restore(self, job: Job) -> None:
        """Take over a stored job. The nodes that it runs on must have been set."""
        self.scheduler.add_job(job.request)
        self.jobs[job.id] = self._step.unsettled[job.id] = job
        for worker in job.holding.values():
            assert worker.allocation is not None
            self.scheduler.restore(worker.allocation)
            self.meters.resume(worker.allocation.since, job.request)

    def cancel(self, now: float, job_id: str, reason: str, grace: float | None = None) -> None:
        if job := self.jobs.get(job_id):
            order = workers.StopOrder(WorkerState.STOPPED, reason, grace=grace)
            workers.tear_down(self._at(now), job, AfterTeardown.CANCEL, reason, order)

    # Nodes

    def set_node(self, spec: NodeSpec, usable: bool, taken: Resources = NOTHING) -> None:
        self.scheduler.set_node(spec, usable, taken)

    def remove_node(self, node: str) -> None:
        """Forget a node that holds no worker."""
        self.scheduler.remove_node(node)

    def evict(self, now: float, node: str, *, force: bool = False) -> None:
        """Move elastic jobs off a node that is not usable, and with `force` the others too."""
        leavers: dict[str, list[Worker]] = {}
        for job, worker in self._workers_on(node):
            if force or job.spec.mode is Mode.ELASTIC:
                leavers.setdefault(job.id, []).append(worker)
        reason = f"had to leave node {node}, which is being drained"
        for job_id, its_leavers in leavers.items():
            eviction.displace(self._at(now), self.jobs[job_id], its_leavers, reason)

    def node_connected(self, now: float, node: str, running: Collection[WorkerId]) -> None:
        """Repeat every order that the node's agent may have missed, and stop its strays."""
        actions = self._at(now).effects.actions
        actions += [StopWorker(node, stray, now, now) for stray in running if not self.find(stray)]
        for job, worker in self._workers_on(node):
            if worker.has_process:
                is_wanted = worker.state is WorkerState.STARTING and worker.stopping is None
                actions.append((StartWorker if is_wanted else AdoptWorker)(node, job.id_of(worker)))
                if worker.stopping is not None:
                    actions.append(workers.stop_action(job, worker, worker.stopping))

    def node_lost(self, now: float, node: str, why: str) -> None:
        step = self._at(now)
        for job in {job.id: job for job, _ in self._workers_on(node)}.values():
            workers.lose_node(step, job, node, f"was lost with node {node}: {why}")

    def allocation_confirmed(
        self, now: float, slot: int, allocation: Allocation, gpus: tuple[str, ...] | None
    ) -> None:
        """With None for `gpus`, it could not be: another program has the room."""
        job = self.jobs.get(allocation.job)
        worker = job.holding.get(slot) if job else None
        if not (job and worker and worker.allocation == allocation) or worker.has_process:
            return
        step = self._at(now)
        if gpus is None:
            reason = f"found its room on node {allocation.node} taken by another program"
            eviction.displace(step, job, [worker], reason)
        else:
            worker.external_gpus = gpus
            step.touch(job, worker)

    def worker_reported(
        self, now: float, worker_id: WorkerId, pid: int | None, port: int | None, end: Exit | None
    ) -> None:
        if found := self.find(worker_id):
            step = self._at(now)
            if pid is not None and found[1].state is WorkerState.STARTING:
                workers.started(step, *found, pid, port)
            if end is not None:
                workers.ended(step, *found, end)

    # What workers say

    def worker_present(self, now: float, worker_id: WorkerId, presence: Presence) -> None:
        if not (found := self.find(worker_id)):
            return
        step, (job, worker) = self._at(now), found
        if worker.presence.left:
            return  # this is the next command of a wrapper script, about to be stopped
        if presence.call > job.group.call:
            workers.abandon(step, job, worker, _WENT_ON)
            return
        worker.presence = presence
        step.touch(job, worker)
        group = job.group
        group.is_open = group.is_open or presence.call == group.call
        recovery_stats.hear(job, presence)
        if presence.left and worker.stopping is not None:
            workers.hurry(step, job, worker)

    def worker_advanced(self, worker_id: WorkerId, progress: Progress) -> None:
        """Progress is not worth a write of its own; it is stored with the job's next change."""
        if found := self.find(worker_id):
            job = found[0]
            if job.progress is None or job.progress.rounds != progress.rounds:
                job.group.failed_meetings = 0
            job.progress = progress
            recovery_stats.finished(job, progress.call, progress.rounds)

    def worker_hung(self, now: float, worker_id: WorkerId, reason: str) -> None:
        if found := self.find(worker_id):
            workers.abandon(self._at(now), *found, reason)

    def worker_hung_up(self, now: float, worker_id: WorkerId) -> None:
        found = self.find(worker_id)
        if found and found[1].stopping is None and generations.is_inside_call(*found):
            workers.abandon(self._at(now), *found, _SCRIPT_DIED)

    def worker_gave_up(self, now: float, worker_id: WorkerId, reason: str, traceback: str) -> None:
        """Fail the job at once: the worker met an error that a restart would meet again."""
        if (found := self.find(worker_id)) and not found[0].is_ending:
            workers.give_up(self._at(now), *found, reason, traceback)

    def accepts_checkpoint(
        self, worker_id: WorkerId, call: int, rounds: int, is_final: bool
    ) -> bool:
        """Only from a worker that is current, for the call under way, and never a step back."""
        if not (found := self.find(worker_id)):
            return False
        group = found[0].group
        return (
            found[1].admitted and call == group.call and (is_final or rounds >= (group.saved or 0))
        )

    def saved(self, now: float, job_id: str, rounds: int, commit: Commit | None) -> None:
        """A save that `accepts_checkpoint` allowed is on disk. With `commit`, it ends its call."""
        step, job = self._at(now), self.jobs[job_id]
        step.touch(job)
        job.group.saved = rounds
        if commit is not None:
            generations.commit(step, job, commit)

    # Questions

    def find(self, worker_id: WorkerId) -> tuple[Job, Worker] | None:
        """The worker, if this start of it is current and has not ended."""
        job = self.jobs.get(worker_id.job)
        worker = job.holding.get(worker_id.slot) if job else None
        if job and worker and worker.has_process and worker.attempt == worker_id.attempt:
            return job, worker
        return None

    def view(self, job_id: str) -> View:
        return generations.view(self.jobs[job_id])

    def _at(self, now: float) -> Transition:
        self._step.now = now
        return self._step

    def _workers_on(self, node: str) -> Iterator[tuple[Job, Worker]]:
        for job in self.jobs.values():
            yield from ((job, worker) for worker in job.holding.values() if worker.node == node)

    def _next_timer(self) -> float:
        while self._timers and self._due.get(self._timers[0][1]) != self._timers[0][0]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def _place(self) -> None:
        self._settle()
        while allocations := self.scheduler.schedule(self._step.now):
            granted: dict[str, list[Allocation]] = {}
            for allocation in allocations:
                granted.setdefault(allocation.job, []).append(allocation)
            for job_id, room in granted.items():
                jobs.grant(self._step, self.jobs[job_id], room)
            self._settle()

    def _settle(self) -> None:
        step = self._step
        while step.unsettled:
            unsettled, step.unsettled = step.unsettled, {}
            for job in unsettled.values():
                due = jobs.settle(step, job)
                if due == math.inf:
                    self._due.pop(job.id, None)
                elif due != self._due.get(job.id):
                    self._due[job.id] = due
                    heapq.heappush(self._timers, (due, job.id))
                if job.state.is_final:
                    self.jobs.pop(job.id, None)
