"""Forecasts of when pending jobs start, made by running a copy of the scheduler forward in time.

In a forecast nothing is submitted, nodes stay as they are, and each job runs until its time limit.
It goes on past what time limits decide, to find the order of jobs, but then gives no more times.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shoal.records.jobs import Mode, OnTimeLimit
from shoal.scheduler.model import Turn
from shoal.scheduler.state.records import SchedulerJob, SchedulerWorker
from shoal.scheduler.state.scheduler_state import SchedulerState

if TYPE_CHECKING:
    from shoal.scheduler.core import Scheduler

# The seconds that a job is allowed for exiting once it has reached its time limit.
EXIT_TIME = 0.5
# A forecast blocks the controller, so these bound its work whatever the size of the cluster.
_MAX_RECORDS = 5_000  # nodes, workers and jobs that are copied
_MAX_STARTS = 150
_MAX_EFFORT = 10_000  # of one run, in jobs and workers examined
_EFFORT_PER_CYCLE = 15
# For each run, the least and the most seconds that a worker takes to exit at its time limit.
_EXIT_TIMES = (
    (0.0, 0.0),
    (EXIT_TIME, EXIT_TIME),
    *[(0.0, EXIT_TIME / 50), (0.0, EXIT_TIME / 5), (0.0, EXIT_TIME)] * 2,
)

CopyScheduler = Callable[[list[SchedulerJob]], tuple["Scheduler", SchedulerState]]


class Outlook(NamedTuple):
    """The jobs that get resources before a pending job, and the time by which it gets its own.

    Unless `is_complete`, the forecast ended before the job's turn, so more jobs may be ahead.
    """

    ahead: list[str]
    is_complete: bool
    start: float = math.inf


class Forecast:
    """The outlook of every pending job, computed only as far as it is asked for.

    Workers that exit a moment sooner or later can change who starts next. So the future is played
    several times, with different delays, and has a time only if all runs make the same grants.
    """

    def __init__(self, state: SchedulerState, copy: CopyScheduler, now: float) -> None:
        self._state, self._copy, self._changes, self._made_at = state, copy, state.changes, now
        self._jobs = _jobs_within_reach(state)
        self._runs: list[_Run] = []

    def is_current(self, now: float) -> bool:
        return self._changes == self._state.changes and 0 <= now - self._made_at < EXIT_TIME / 2

    def outlook(self, job: SchedulerJob) -> Outlook:
        state, label = self._state, job.request.label
        if self._jobs is None:
            start = _nominee_start(state, job) if job.nomination else math.inf
            return Outlook([], False, start + EXIT_TIME)
        labels = {label, *(partition.label for partition in state.lenders(label))}
        if state.full_queue(job):
            labels.update(state.partitions)
        first: Outlook | None = None
        for number in range(len(_EXIT_TIMES)):
            if number == len(self._runs):
                self._runs.append(_Run(*self._copy(self._jobs), self._made_at, number))
            outlook = self._runs[number].outlook(job.request.job, labels)
            first = first or outlook
            histories = [
                run.granted_before(job.request.job) for run in (self._runs[0], self._runs[number])
            ]
            is_agreed = set(outlook.ahead) == set(first.ahead) and histories[0] == histories[1]
            if not (is_agreed or job.nomination):
                return Outlook(list(dict.fromkeys(first.ahead + outlook.ahead)), first.is_complete)
            first = first._replace(start=max(first.start, outlook.start))
            if first.start == math.inf:
                break
        assert first is not None
        return first


def _nominee_start(state: SchedulerState, job: SchedulerJob) -> float:
    """Return the time by which the victims that a nominated job awaits have gone, or infinity."""
    chain = state.home(job).leaf(job).chain
    if not job.workers and any(above.queue.max_running_jobs is not None for above in chain):
        return math.inf  # nothing keeps its place among the running jobs
    ends = [worker.leaves_by for worker in job.awaited if worker.leaves_by < math.inf]
    return max(ends, default=math.inf)


def _jobs_within_reach(state: SchedulerState) -> list[SchedulerJob] | None:
    """Return the jobs that run or could start in a forecast, or None if there are too many."""
    room = _MAX_RECORDS - len(state.nodes) - len(state.workers)
    if room < 0:
        return None
    jobs = dict.fromkeys(worker.job for worker in state.workers.values())
    for partition in state.partitions.values():
        jobs.update(partition.nominees)
        for leaf in partition.queue_states.values():
            for job in leaf.pending_jobs.first_of_each_class(_MAX_STARTS + 1):
                jobs[job] = None
                if len(jobs) > room:
                    return None
    return list(jobs)


@dataclass(slots=True)
class _Start:
    """A job's first grant in a run: the labels of its nodes, and its time if that is assured."""

    labels: set[str]
    at: float
    earlier_grants: int  # how many workers got resources before the exits that let it start


class _Run:
    """One possible future. Its `number` decides how long each worker takes to exit."""

    def __init__(
        self, scheduler: "Scheduler", state: SchedulerState, now: float, number: int
    ) -> None:
        self._scheduler, self._state, self._now = scheduler, state, now
        self._exit_times, self._random = _EXIT_TIMES[number], random.Random(number)
        self._slack = 0.0  # how much later the preemption rounds so far might have come
        self._starts: dict[str, _Start] = {}
        # Jobs for which preemption is freeing resources start whatever else happens.
        self._nominees = {job for job in state.jobs.values() if job.nomination}
        self._limits: list[tuple[float, Turn, SchedulerJob]] = []  # by the time of their notice
        # The jobs that are being stopped whole, and how many workers each then asks for again.
        self._stopped: dict[SchedulerJob, int] = {}
        self._exits: list[tuple[float, int, SchedulerWorker]] = []
        self._grants: list[str] = []  # the job of each worker that got resources
        self._settled_grants = 0  # how many came before the exits under way
        self._effort = 0
        self._is_assured = True  # time limits alone have decided everything so far
        self._grace_end = -math.inf  # of the latest stop that may use all of its grace
        self._steps = self._play()

    def outlook(self, job: str, labels: set[str]) -> Outlook:
        """Play until the job starts. Only jobs that get nodes with these labels count as ahead."""
        while job not in self._starts and next(self._steps, False):
            pass
        ahead: list[str] = []
        for other, start in self._starts.items():
            if other == job:
                return Outlook(ahead, True, start.at)
            if start.labels & labels:
                ahead.append(other)
        return Outlook(ahead, is_complete=False)

    def granted_before(self, job: str) -> Counter[str]:
        """Return how many workers each job got, up to the exits that let this job start."""
        return Counter(
            self._grants[: self._starts[job].earlier_grants] if job in self._starts else ()
        )

    def _play(self) -> Iterator[bool]:
        """Advance from one event to the next, until none is left or the work is used up."""
        scheduler, state = self._scheduler, self._state
        self._note_running_jobs()
        while len(self._starts) < _MAX_STARTS and self._effort < _MAX_EFFORT:
            if not self._exits and self._limits and self._limits[0][0] <= self._now:
                self._settled_grants = len(self._grants)
            self._stop_at_limits()
            self._schedule()
            self._preempt()
            yield True
            times = [events[0][0] for events in (self._limits, self._exits) if events]
            if (due := min([scheduler.next_round_at(), *times])) < math.inf:
                self._now = max(self._now, due)
            elif state.workers:
                # Only jobs without a limit are left, of which the oldest is taken to end first.
                self._is_assured = False
                self._stop(next(iter(state.workers.values())).job)
            else:
                return
            self._release_exited()

    def _note_running_jobs(self) -> None:
        """Queue the known ends of the running jobs, and check what else could change the order."""
        for job in self._state.jobs.values():
            if job.workers and job.deadline < math.inf:
                heapq.heappush(self._limits, (self._notice_at(job), job.turn, job))
            if job.request.mode is Mode.ELASTIC and job.workers and not job.is_growing:
                self._is_assured = False  # it is requeued unless it regains its minimum soon
        for worker in self._state.workers.values():
            if worker.leaves_by < math.inf and self._notice_at(worker.job) > self._now:
                self._expect_exit_in_grace(worker)
                self._is_assured = False  # it may exit at any moment, and may be queued again
        for partition in self._state.partitions.values():
            for leaf in partition.queue_states.values():
                if leaf.queue.usage_half_life and len(leaf.pending_by_user) > 1:
                    self._is_assured = False  # its users change places as their usage does

    def _grace_of(self, job: SchedulerJob) -> float:
        return self._state.grace_of(job.request, self._state.policy.preemption.grace)

    def _notice_at(self, job: SchedulerJob) -> float:
        """Return when a running job is told to stop for its time limit, or infinity."""
        request = job.request
        if (longest_run := request.longest_run) is None:
            return job.deadline
        return job.deadline - (longest_run - request.time_to_notice(self._grace_of(job)))

    def _stop_at_limits(self) -> None:
        while self._limits and self._limits[0][0] <= self._now:
            notice_at, _, job = heapq.heappop(self._limits)
            if self._notice_at(job) == notice_at and job.workers:
                self._stop(job)

    def _stop(self, job: SchedulerJob) -> None:
        """Tell the scheduler that a job's run is ending, as the job state machine would.

        A job that has its own grace, or is to be queued again, may use all of its grace.
        """
        scheduler, request = self._scheduler, job.request
        is_requeued = request.on_time_limit is OnTimeLimit.REQUEUE
        uses_grace = job.deadline < math.inf and (is_requeued or bool(request.grace))
        is_independent = request.mode is Mode.INDEPENDENT
        wanted = job.at_most + len(job.workers) if is_independent else request.max_workers
        self._stopped[job] = wanted if is_requeued else 0
        scheduler.ask(request.job, 0, 0)
        kill_at = self._now + self._grace_of(job)
        if uses_grace:
            gone_by = max(min(worker.leaves_by, kill_at) for worker in job.workers.values())
            self._grace_end = max(self._grace_end, gone_by + EXIT_TIME)
        else:
            scheduler.set_deadline(request.job, min(job.deadline, self._now))
        for worker in job.workers.values():
            scheduler.set_leaving(worker.allocation, None, min(worker.leaves_by, kill_at))
            if uses_grace:
                self._expect_exit_in_grace(worker)
            else:
                self._expect_exit(worker, self._now + self._random.uniform(*self._exit_times))

    def _expect_exit_in_grace(self, worker: SchedulerWorker) -> None:
        longest = max(0.0, worker.leaves_by - self._now) + EXIT_TIME
        part = self._random.uniform(*self._exit_times) / EXIT_TIME
        self._expect_exit(worker, self._now + longest * part)

    def _expect_exit(self, worker: SchedulerWorker, at: float) -> None:
        self._effort += 1
        heapq.heappush(self._exits, (at, -self._effort, worker))

    def _release_exited(self) -> None:
        """Release the next worker to exit, or all that are due if this run has no delays.

        A gang's workers are released together.
        """
        while self._exits and self._exits[0][0] <= self._now:
            worker = heapq.heappop(self._exits)[2]
            job = worker.job
            if worker.allocation.serial in job.workers:
                is_gang = job.request.mode is Mode.GANG
                gone = [one.allocation for one in (job.workers.values() if is_gang else [worker])]
                self._scheduler.release(*gone)
                if job not in self._stopped:
                    self._ask_for_replacements(job, len(gone))
                elif not job.workers and (wanted := self._stopped.pop(job)):
                    self._scheduler.send_to_back(job.request.job)
                    self._ask_for_replacements(job, wanted)
                if any(self._exit_times):
                    return

    def _ask_for_replacements(self, job: SchedulerJob, count: int) -> None:
        request = job.request
        least = 1 if request.mode is Mode.INDEPENDENT else request.min_workers - len(job.workers)
        self._scheduler.ask(request.job, least, job.at_most + count)
        if not job.workers:
            self._scheduler.set_deadline(request.job, None)

    def _schedule(self) -> None:
        state = self._state
        while allocations := self._scheduler.schedule(self._now):
            self._effort += self._cycle_effort() + 2 * len(allocations)
            for allocation in allocations:
                name, job = allocation.job, state.jobs[allocation.job]
                is_assured = self._is_assured or job in self._nominees
                at = max(self._now, self._grace_end) + self._slack if is_assured else math.inf
                start = self._starts.setdefault(name, _Start(set(), at, self._settled_grants))
                self._grants.append(name)
                start.labels.add(state.nodes[allocation.node].spec.label)
                if job.deadline == math.inf and (limit := job.request.longest_run) is not None:
                    self._scheduler.set_deadline(name, self._now + limit)
                    heapq.heappush(self._limits, (self._notice_at(job), job.turn, job))
            # An exit at any moment of a grace shifts all later limits, so only this start is timed.
            self._is_assured &= self._grace_end == -math.inf
        self._effort += self._cycle_effort()
        self._nominees = {job for job in self._nominees if job.nomination}

    def _preempt(self) -> None:
        """Run a preemption round if one is due."""
        scheduler, state, now = self._scheduler, self._state, self._now
        if scheduler.next_round_at() > now:
            return
        changes = state.changes
        victims = scheduler.preempt(now)
        if state.changes != changes:
            self._slack += scheduler.policy.preemption.interval
        self._effort += self._cycle_effort() + len(state.workers) // 4 + scheduler.round_effort // 4
        for victim in victims:
            self._expect_exit_in_grace(state.workers[victim.allocation.serial])
        self._is_assured = self._is_assured and not victims
        self._schedule()

    def _cycle_effort(self) -> int:
        leaves = [q for p in self._state.partitions.values() for q in p.queue_states.values()]
        return _EFFORT_PER_CYCLE + len(leaves) + sum(len(q.pending_jobs.heads) for q in leaves) // 2
