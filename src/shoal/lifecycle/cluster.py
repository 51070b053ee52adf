"""The entry point of the job state machine, with one method for each event that it handles."""

import heapq
import math
from collections.abc import Collection
from dataclasses import replace

from shoal.errors import JobRejected
from shoal.lifecycle import eviction, generations, jobs, losses, signals, workers
from shoal.lifecycle.arrays import Arrays
from shoal.lifecycle.control import Control
from shoal.lifecycle.dependencies import Dependencies
from shoal.lifecycle.effects import (
    AdoptWorker,
    Effects,
    Settings,
    StartWorker,
    StopWorker,
    Transition,
)
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.measured import Measurements
from shoal.lifecycle.revival import Revival
from shoal.lifecycle.state import AfterTeardown, ArrayState, Job
from shoal.lifecycle.worker_messages import WorkerMessages
from shoal.records.batch import SignalTarget
from shoal.records.jobs import Exit, Failure, JobSpec, WorkerId, WorkerState
from shoal.records.membership import View
from shoal.records.nodes import NodeSpec
from shoal.resources import NOTHING, Resources
from shoal.scheduler import Allocation, Policy, Scheduler, Victim


class Cluster:
    """The state of all unfinished jobs and their workers, and the scheduler that places them.

    Report what happened, then call `advance` and carry out the effects that it returns. Events
    about an attempt whose exit is known are ignored, so any event may arrive twice or late.
    What workers say of themselves is reported to `from_workers`.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.scheduler = scheduler  # for queries only: changes go through this class
        self.may_preempt = True
        self._transition = Transition(scheduler, settings)
        self._table = JobTable(self._transition)
        self.jobs, self.find = self._table.jobs, self._table.find
        self.arrays = Arrays(self._table, self._transition)
        self.from_workers = WorkerMessages(self._table)
        self.measurements = Measurements(self._table)
        self.meters = self._transition.meters  # restore its readings before the jobs
        self.meters.configure(scheduler.policy)
        self._timers: list[tuple[float, str]] = []
        self._due: dict[str, float] = {}
        self._dependencies = Dependencies(self._table, self._transition, self.arrays)
        self.control = Control(self._table, self.arrays, self._dependencies)
        self.revival = Revival(self._table, self.arrays, self.restore)

    def advance(self, now: float) -> Effects:
        """Fire due timers, schedule and preempt, and return all effects since the last call."""
        transition = self._table.at(now)
        while self._next_timer() <= now:
            _, job_id = heapq.heappop(self._timers)
            del self._due[job_id]
            transition.touch(self.jobs[job_id])
        self.revival.forget_old(now)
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
        return min(self._next_timer(), next_round, self.revival.next_expiry())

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
        self,
        now: float,
        order: int,
        user: str,
        spec: JobSpec,
        groups: Collection[str] = (),
        *,
        is_admin: bool = False,
        clock_offset: float = 0.0,
    ) -> Job:
        """Admit and queue a new job, whose number is `order`. Unix time is `now + clock_offset`.

        Raises JobRejected, with nothing changed, if the job could never run.
        """
        transition = self._table.at(now)
        if spec.hold and not transition.settings.keeps_ended_jobs:
            raise JobRejected("--hold needs a cluster. Start one with `shoal up`, or leave it out.")
        request = transition.scheduler.admit(str(order), order, user, spec, groups, is_admin)
        job = Job(spec=spec, request=request, submitted_at=now, is_held=spec.hold)
        job.array = None if spec.array is None else ArrayState()
        job.not_before = None if spec.begin is None else spec.begin - clock_offset
        job.had_variables = bool(spec.explicit_variables)
        self.restore(job)
        transition.record(job, "job_submitted")
        return job

    def restore(self, job: Job) -> None:
        """Add a job that was read from the database. Call `set_node` for its nodes first."""
        self.scheduler.add_job(job.request, job.turn)
        self.jobs[job.id] = self._transition.unsettled[job.id] = job
        if job.spec.array is not None:
            self.arrays.add(job)
        for worker in job.holding.values():
            assert worker.allocation is not None
            self.scheduler.restore(worker.allocation)
            self.meters.resume(worker.allocation.since, job.request, worker.allocation.size)
        self._dependencies.add(job)

    def cancel(self, now: float, job_id: str, reason: str, grace: float | None = None) -> None:
        self.arrays.make(now, job_id)
        for element in self.arrays.elements(job_id):
            self.cancel(now, element.id, reason, grace)
        if job := self.jobs.get(job_id):
            order = workers.StopOrder(
                WorkerState.STOPPED, reason, grace=grace, gently=True, interrupts_training=True
            )
            workers.tear_down(self._table.at(now), job, AfterTeardown.CANCEL, reason, order)

    def await_jobs(self, now: float, job: Job, others: Collection[Job]) -> None:
        """Make a job that was just submitted wait for the `others` that its spec names."""
        self._dependencies.begin(now, job, others)

    def send_signal(
        self,
        now: float,
        job_id: str,
        number: int,
        reason: str,
        target: SignalTarget = SignalTarget.MAIN,
    ) -> None:
        """Send a signal to the workers that have a process. Later ones do not get it."""
        transition, job = self._table.at(now), self.jobs[job_id]
        transition.record(job, "job_signalled", reason)
        for element in self.arrays.elements(job_id):
            if element.holding:
                self.send_signal(now, element.id, number, reason, target)
        signals.send(transition, job, number, target)

    def record_exec(self, now: float, worker_id: WorkerId) -> None:
        """Note that a command is run in a worker. The command is not kept: it may hold secrets."""
        if found := self.find(worker_id):
            found[0].activity.clear()  # someone is at work in it, so it is not idle
            self._table.at(now).record(found[0], "exec_started", worker=found[1])

    def shell_exited(self, now: float, worker: WorkerId, ending: Exit, grace: float) -> None:
        """End an interactive job as its shell did, unless the job is ending already."""
        if (job := self.jobs.get(worker.job)) is None or job.is_ending:
            return
        then, reason = AfterTeardown.SUCCEED, f"its shell {ending}"
        if ending.code != 0:
            then = AfterTeardown.FAIL
            job.failure = Failure(worker=worker.slot, exit_code=ending.code, signal=ending.signal)
        order = workers.StopOrder(WorkerState.STOPPED, reason, grace=grace)
        workers.tear_down(self._table.at(now), job, then, reason, order)

    # Nodes

    def set_node(self, spec: NodeSpec, usable: bool, taken: Resources = NOTHING) -> None:
        """Add or update a node. `taken` is what programs outside shoal use on it."""
        self.scheduler.set_node(spec, usable, taken)
        if usable:
            self._table.draining.discard(spec.name)

    def remove_node(self, node: str) -> None:
        """Remove a node on which no worker is placed."""
        self.scheduler.remove_node(node)

    def evict(self, now: float, node: str, *, force: bool = False) -> None:
        """Evict from a draining node the workers that lose nothing by it, or with `force` all."""
        self._table.draining.add(node)
        eviction.drain(self._table.at(now), self._table.workers_on(node), node, force=force)

    def node_connected(self, now: float, node: str, running: Collection[WorkerId]) -> None:
        """Reconcile with a node's agent that has just connected and reported what is `running`.

        Repeats every start and stop order that it may have missed, and kills unknown workers.
        """
        transition = self._table.at(now)
        for job in self.jobs.values():
            if node in job.lost_nodes:
                job.lost_nodes.remove(node)
                transition.touch(job)
        actions = transition.effects.actions
        actions += [StopWorker(node, stray, now, now) for stray in running if not self.find(stray)]
        for job, worker in self._table.workers_on(node):
            if worker.has_process:
                is_wanted = worker.state is WorkerState.STARTING and worker.stopping is None
                actions.append((StartWorker if is_wanted else AdoptWorker)(node, job.id_of(worker)))
                if worker.stopping is not None:
                    actions.append(workers.stop_action(job, worker, worker.stopping))

    def node_lost(self, now: float, node: str, why: str) -> None:
        transition = self._table.at(now)
        lost = list(self._table.workers_on(node))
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
        transition = self._table.at(now)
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
            transition = self._table.at(now)
            if pid is not None and found[1].state is WorkerState.STARTING:
                workers.started(transition, *found, pid, port)
            if end is not None:
                workers.ended(transition, *found, end)
        elif end and workers.is_success(end) and (found := self._table.find_given_up(worker_id)):
            losses.accept_late_success(self._table.at(now), *found, end)

    # Queries

    def given_up_on(self, node: str) -> list[WorkerId]:
        """Return the attempts that were given up with `node`, and whose success would count."""
        affected = (job for job in self.jobs.values() if node in job.lost_nodes)
        return [worker for job in affected for worker in losses.given_up_on(job, node)]

    def view(self, job_id: str) -> View:
        """Return the job's membership as it is sent to the job's workers."""
        return generations.view(self.jobs[job_id])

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

    def _settle_one(self, job: Job) -> float:
        due = self._dependencies.pass_time(job)
        if job.array is not None:
            self.arrays.settle(job)
        else:
            due = min(due, jobs.settle(self._transition, job))
            if job.spec.array is not None:
                self.arrays.element_changed(job)
        return math.inf if job.state.is_final else due

    def _settle(self) -> None:
        """Apply the due transitions of every changed job, and set each one's next timer."""
        transition = self._transition
        while transition.unsettled:
            unsettled, transition.unsettled = transition.unsettled, {}
            for job in unsettled.values():
                due = self._settle_one(job)
                if due == math.inf:
                    self._due.pop(job.id, None)
                elif due != self._due.get(job.id):
                    self._due[job.id] = due
                    heapq.heappush(self._timers, (due, job.id))
                if job.state.is_final and job.id in self.jobs:
                    self.revival.keep(self.jobs.pop(job.id))
                self._dependencies.review(job)
            self._dependencies.review_namesakes()
