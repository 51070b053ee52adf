"""The entry point of the job state machine, with one method for each event that it handles."""

import heapq
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from shoal.lifecycle import eviction, generations, jobs, losses, notice, recovery_stats, workers
from shoal.lifecycle.effects import (
    AdoptWorker,
    Effects,
    Settings,
    SignalWorker,
    StartWorker,
    StopWorker,
    Transition,
)
from shoal.lifecycle.state import AfterTeardown, Job, LastStart, Worker
from shoal.records.jobs import Exit, JobSpec, Mode, Progress, WorkerId, WorkerState
from shoal.records.membership import Commit, Presence, View
from shoal.records.nodes import NodeSpec
from shoal.records.notice import Caller
from shoal.resources import NOTHING, Resources
from shoal.scheduler import Allocation, Policy, Scheduler, Victim

_BEGAN_NEXT_CALL = "began another call of iterate or train, though the one before it had not ended"
_SCRIPT_DIED = "lost its training script in the middle of a call, while its command went on"


class Cluster:
    """The state of all unfinished jobs and their workers, and the scheduler that places them.

    Report what happened, then call `advance` and carry out the effects that it returns. Events
    about an attempt whose exit is known are ignored, so any event may arrive twice or late.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.jobs: dict[str, Job] = {}  # those that have not ended
        self.scheduler = scheduler  # for queries only: changes go through this class
        self.may_preempt = True
        self._transition = Transition(scheduler, settings)
        self.meters = self._transition.meters  # restore its readings before the jobs
        self.meters.configure(scheduler.policy)
        self._timers: list[tuple[float, str]] = []
        self._due: dict[str, float] = {}
        self._draining: set[str] = set()

    def advance(self, now: float) -> Effects:
        """Fire due timers, schedule and preempt, and return all effects since the last call."""
        transition = self._at(now)
        while self._next_timer() <= now:
            _, job_id = heapq.heappop(self._timers)
            del self._due[job_id]
            transition.touch(self.jobs[job_id])
        self.meters.order_users(now, self.scheduler, len(self.jobs))
        self._schedule()
        if self.may_preempt:
            by_job: dict[str, list[Victim]] = {}
            for victim in self.scheduler.preempt(now):
                by_job.setdefault(victim.allocation.job, []).append(victim)
            for job_id, its_victims in by_job.items():
                eviction.preempt(transition, self.jobs[job_id], its_victims)
            self._schedule()  # even with no victims: a round can nominate resources that are free
        effects, transition.effects = transition.effects, Effects()
        effects.readings, effects.charges = self.meters.take_changes()
        return effects

    def next_deadline(self) -> float:
        """Return the time at which `advance` must next be called, if no event comes first."""
        next_round = self.scheduler.next_round_at() if self.may_preempt else math.inf
        return min(self._next_timer(), next_round)

    def configure(self, policy: Policy) -> None:
        """Apply a new queue policy.

        Raises ConfigError, with nothing changed, if a job would be left without its queue.
        """
        self.scheduler.configure(policy)
        self.meters.configure(policy)
        self._transition.settings = replace(
            self._transition.settings, grace=policy.preemption.grace
        )
        # A new grace moves the notice that comes before a time limit.
        self._transition.unsettled |= {
            job.id: job for job in self.jobs.values() if job.deadline is not None
        }

    # Jobs

    def submit(
        self, now: float, order: int, user: str, spec: JobSpec, groups: Collection[str] = ()
    ) -> Job:
        """Admit and queue a new job, whose number is `order`.

        Raises JobRejected, with nothing changed, if the job could never run.
        """
        transition = self._at(now)
        request = transition.scheduler.admit(str(order), order, user, spec, groups)
        job = Job(spec=spec, request=request, submitted_at=now)
        self.restore(job)
        transition.record(job, "job_submitted")
        return job

    def restore(self, job: Job) -> None:
        """Add a job that was read from the database. Call `set_node` for its nodes first."""
        self.scheduler.add_job(job.request)
        self.jobs[job.id] = self._transition.unsettled[job.id] = job
        for worker in job.holding.values():
            assert worker.allocation is not None
            self.scheduler.restore(worker.allocation)
            self.meters.resume(worker.allocation.since, job.request)

    def cancel(self, now: float, job_id: str, reason: str, grace: float | None = None) -> None:
        if job := self.jobs.get(job_id):
            order = workers.StopOrder(
                WorkerState.STOPPED, reason, grace=grace, gently=True, interrupts_training=True
            )
            workers.tear_down(self._at(now), job, AfterTeardown.CANCEL, reason, order)

    def send_signal(self, now: float, job_id: str, number: int, reason: str) -> None:
        """Send a signal to the workers that have a process. Later ones do not get it."""
        transition, job = self._at(now), self.jobs[job_id]
        transition.record(job, "job_signalled", reason)
        transition.effects.actions += [
            SignalWorker(worker.node, job.id_of(worker), number)
            for worker in job.holding.values()
            if worker.has_process
        ]

    # Nodes

    def set_node(self, spec: NodeSpec, usable: bool, taken: Resources = NOTHING) -> None:
        """Add or update a node. `taken` is what programs outside shoal use on it."""
        self.scheduler.set_node(spec, usable, taken)
        if usable:
            self._draining.discard(spec.name)

    def remove_node(self, node: str) -> None:
        """Remove a node on which no worker is placed."""
        self.scheduler.remove_node(node)

    def evict(self, now: float, node: str, *, force: bool = False) -> None:
        """Evict from a draining node the workers that lose nothing by it, or with `force` all."""
        self._draining.add(node)
        evicted: dict[str, list[Worker]] = {}
        for job, worker in self._workers_on(node):
            heeds = worker.heeds_notice or job.spec.notice_signal is not None
            if force or job.spec.mode is Mode.ELASTIC or heeds:
                evicted.setdefault(job.id, []).append(worker)
        reason = f"had to leave node {node}, which is being drained"
        for job_id, its_workers in evicted.items():
            eviction.evict(self._at(now), self.jobs[job_id], its_workers, reason)

    def node_connected(self, now: float, node: str, running: Collection[WorkerId]) -> None:
        """Reconcile with a node's agent that has just connected and reported what is `running`.

        Repeats every start and stop order that it may have missed, and kills unknown workers.
        """
        transition = self._at(now)
        for job in self.jobs.values():
            if node in job.lost_nodes:
                job.lost_nodes.remove(node)
                transition.touch(job)
        actions = transition.effects.actions
        actions += [StopWorker(node, stray, now, now) for stray in running if not self.find(stray)]
        for job, worker in self._workers_on(node):
            if worker.has_process:
                is_wanted = worker.state is WorkerState.STARTING and worker.stopping is None
                actions.append((StartWorker if is_wanted else AdoptWorker)(node, job.id_of(worker)))
                if worker.stopping is not None:
                    actions.append(workers.stop_action(job, worker, worker.stopping))

    def node_lost(self, now: float, node: str, why: str) -> None:
        transition = self._at(now)
        lost = list(self._workers_on(node))
        culprit = losses.blame(transition, [each for each in lost if each[1].has_process])
        for job in {job.id: job for job, _ in lost}.values():
            losses.lose_node(transition, job, node, f"was lost with node {node}: {why}")
        if culprit is not None:
            losses.fail_for_losses(transition, culprit)

    def allocation_confirmed(
        self, now: float, slot: int, allocation: Allocation, gpus: tuple[str, ...] | None
    ) -> None:
        """Record the answer of the external allocator (such as Ray) for one worker's resources.

        `gpus` are the devices granted. None means a refusal, and the worker is evicted.
        """
        job = self.jobs.get(allocation.job)
        worker = job.holding.get(slot) if job else None
        if not (job and worker and worker.allocation == allocation) or worker.has_process:
            return
        transition = self._at(now)
        if gpus is None:
            reason = f"found its resources on node {allocation.node} taken by another program"
            eviction.evict(transition, job, [worker], reason)
        else:
            worker.external_gpus = gpus
            transition.touch(job, worker)

    def worker_reported(
        self, now: float, worker_id: WorkerId, pid: int | None, port: int | None, end: Exit | None
    ) -> None:
        """Record an agent's report that a worker's process has started (`pid`) or ended (`end`)."""
        if found := self.find(worker_id):
            transition = self._at(now)
            if pid is not None and found[1].state is WorkerState.STARTING:
                workers.started(transition, *found, pid, port)
            if end is not None:
                workers.ended(transition, *found, end)
        elif end and workers.is_success(end) and (found := self._find_given_up(worker_id)):
            losses.accept_late_success(self._at(now), *found, end)

    # Messages from workers

    def worker_present(self, now: float, worker_id: WorkerId, presence: Presence) -> None:
        """Record a worker's report of its own training state, such as that it is ready to join."""
        if not (found := self.find(worker_id)):
            return
        transition, (job, worker) = self._at(now), found
        if worker.presence.left:
            return  # this is the next command of a wrapper script, about to be stopped
        if presence.call > job.group.call:
            workers.abandon(transition, job, worker, _BEGAN_NEXT_CALL)
            return
        worker.presence = presence
        transition.touch(job, worker)
        group = job.group
        group.is_open = group.is_open or presence.call == group.call
        recovery_stats.count_repeats(job, presence)
        if presence.left and worker.stopping is not None:
            workers.skip_grace(transition, job, worker)

    def worker_advanced(self, worker_id: WorkerId, progress: Progress) -> None:
        """Record a job's training progress.

        It is not worth a database write of its own, and is stored with the job's next change.
        """
        if found := self.find(worker_id):
            job = found[0]
            if job.progress is None or job.progress.rounds != progress.rounds:
                job.group.failed_syncs = 0
            job.progress = progress
            recovery_stats.record_progress(job, progress.call, progress.rounds)

    def worker_hung(self, now: float, worker_id: WorkerId, reason: str) -> None:
        """Kill a worker that has stopped making progress, and count that as its failure."""
        if found := self.find(worker_id):
            workers.abandon(self._at(now), *found, reason)

    def worker_hung_up(self, now: float, worker_id: WorkerId) -> None:
        """Handle a worker's closed connection: in the middle of training, that is a failure."""
        found = self.find(worker_id)
        if found and found[1].stopping is None and generations.is_inside_call(*found):
            workers.abandon(self._at(now), *found, _SCRIPT_DIED)

    def worker_gave_up(self, now: float, worker_id: WorkerId, reason: str, traceback: str) -> None:
        """Fail the job at once: the worker met an error that a restart would meet again."""
        if (found := self.find(worker_id)) and not found[0].is_ending:
            # One that is being killed as failed is replaced, whatever it says before it dies.
            if (order := found[1].stopping) and order.outcome is WorkerState.FAILED:
                return
            workers.give_up(self._at(now), *found, reason, traceback)

    def worker_called(self, now: float, worker_id: WorkerId, caller: Caller) -> None:
        """Record the report of a worker's process that calls `should_stop()` or `requeue()`."""
        if found := self.find(worker_id):
            is_first = not found[1].heeds_notice
            notice.record_caller(self._at(now), *found, caller)
            if is_first and found[1].node in self._draining:
                self.evict(now, found[1].node)

    def agree_to_stop(
        self, now: float, job_id: str, callers: notice.Callers, listening_since: float
    ) -> float:
        """Settle the call at which a job's workers stop, as far as `callers` allow.

        Returns when to try again, unless they report something first.
        """
        return notice.agree(self._at(now), self.jobs[job_id], callers, listening_since)

    def worker_left(self, now: float, worker_id: WorkerId) -> None:
        """Stop what remains of a worker whose processes have ended by `requeue()`."""
        if (found := self.find(worker_id)) and found[1].stopping:
            workers.skip_grace(self._at(now), *found)

    def worker_refused(self, now: float, worker_id: WorkerId) -> None:
        """Record that a given-up worker was told so. Whatever its exit code, it did not finish."""
        if found := self._find_given_up(worker_id):
            found[1].last_start = None
            self._at(now).touch(*found)

    def accepts_checkpoint(
        self, worker_id: WorkerId, call: int, rounds: int, is_final: bool
    ) -> bool:
        """Return whether to store a checkpoint that a worker offers after `rounds` iterations.

        The worker must be a live member of the `iterate` or `train` call under way. Unless it is
        the final one, the checkpoint must be no older than the one already stored.
        """
        if not (found := self.find(worker_id)):
            return False
        group = found[0].group
        return (
            found[1].admitted and call == group.call and (is_final or rounds >= (group.saved or 0))
        )

    def saved(self, now: float, job_id: str, rounds: int, commit: Commit | None) -> None:
        """Record that an accepted checkpoint is on disk.

        With `commit` it is the final one, and ends the job's current `iterate` or `train` call.
        """
        transition, job = self._at(now), self.jobs[job_id]
        transition.touch(job)
        job.group.saved = rounds
        if commit is not None:
            generations.commit(transition, job, commit)

    # Queries

    def find(self, worker_id: WorkerId) -> tuple[Job, Worker] | None:
        """Return the job and the worker, or None if this attempt of the worker is not running."""
        job = self.jobs.get(worker_id.job)
        worker = job.holding.get(worker_id.slot) if job else None
        if job and worker and worker.has_process and worker.attempt == worker_id.attempt:
            return job, worker
        return None

    def given_up_on(self, node: str) -> list[WorkerId]:
        """Return the attempts that were given up with `node`, and whose success would count."""
        affected = (job for job in self.jobs.values() if node in job.lost_nodes)
        return [worker for job in affected for worker in losses.given_up_on(job, node)]

    def view(self, job_id: str) -> View:
        """Return the job's membership as it is sent to the job's workers."""
        return generations.view(self.jobs[job_id])

    def _find_given_up(self, worker_id: WorkerId) -> tuple[Job, Worker] | None:
        job = self.jobs.get(worker_id.job)
        worker = job.workers.get(worker_id.slot) if job and not job.is_ending else None
        if not (job and worker and worker.last_start is LastStart.GIVEN_UP):
            return None
        return (job, worker) if worker_id.attempt == worker.starts - 1 else None

    def _at(self, now: float) -> Transition:
        self._transition.now = now
        return self._transition

    def _workers_on(self, node: str) -> Iterator[tuple[Job, Worker]]:
        for job in self.jobs.values():
            yield from ((job, worker) for worker in job.holding.values() if worker.node == node)

    def _next_timer(self) -> float:
        while self._timers and self._due.get(self._timers[0][1]) != self._timers[0][0]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def _schedule(self) -> None:
        """Run scheduling cycles and hand out their allocations, until no more are made."""
        self._settle()
        while allocations := self.scheduler.schedule(self._transition.now):
            granted: dict[str, list[Allocation]] = {}
            for allocation in allocations:
                granted.setdefault(allocation.job, []).append(allocation)
            for job_id, its_allocations in granted.items():
                jobs.grant(self._transition, self.jobs[job_id], its_allocations)
            self._settle()

    def _settle(self) -> None:
        """Apply the due transitions of every changed job, and set each one's next timer."""
        transition = self._transition
        while transition.unsettled:
            unsettled, transition.unsettled = transition.unsettled, {}
            for job in unsettled.values():
                due = jobs.settle(transition, job)
                if due == math.inf:
                    self._due.pop(job.id, None)
                elif due != self._due.get(job.id):
                    self._due[job.id] = due
                    heapq.heappush(self._timers, (due, job.id))
                if job.state.is_final:
                    self.jobs.pop(job.id, None)
