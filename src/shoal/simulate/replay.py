"""The discrete-event loop that replays a trace, standing in for the controller and the nodes."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from shoal.errors import ShoalError
from shoal.lifecycle import Cluster, Effects, Job, Settings, StartWorker, StopWorker
from shoal.records.arrays import base_id
from shoal.records.jobs import Exit, Mode, WorkerId, WorkerState
from shoal.records.membership import Commit, Presence
from shoal.scheduler import Scheduler
from shoal.simulate.journal import Journal
from shoal.simulate.scenario import Scenario
from shoal.simulate.traces import TraceJob
from shoal.simulate.work import SimulatedWork

_SUCCESS = Exit(code=0)
_TERMINATED = Exit(signal=15, signalled=True)
_IN_A_CALL = Presence(call=0)
# A job is cancelled beyond this, so that the replay ends even if jobs keep preempting each other.
_MAX_PREEMPTIONS = 10_000


def replay(
    jobs: Sequence[TraceJob], scenario: Scenario, on_progress: Callable[[int], None]
) -> Journal:
    """Run a trace's jobs through the scheduler on a virtual clock, and return what happened.

    `on_progress` is called with the number of jobs that have ended or been refused.
    """
    return _Replay(scenario, jobs).run(on_progress)


class _Replay:
    """The state of one replay: the simulated cluster, its clock, and the running jobs' work."""

    def __init__(self, scenario: Scenario, jobs: Sequence[TraceJob]) -> None:
        self._scenario, self._jobs = scenario, jobs
        self._cluster = Cluster(Scheduler(), Settings())
        self._cluster.configure(scenario.policy)
        for node in scenario.nodes:
            self._cluster.set_node(node, usable=True)
        self._journal = Journal(self._cluster.scheduler.total())
        self._now = 0.0
        self._work: dict[str, dict[int, SimulatedWork]] = {}  # by job, and by slot if independent
        self._endings: list[tuple[float, int, SimulatedWork]] = []
        self._releases: list[tuple[float, str]] = []  # of the jobs that are held
        self._serials = itertools.count()

    def run(self, on_progress: Callable[[int], None]) -> Journal:
        submitted, origin = 0, self._jobs[0].submit
        arrivals = [job.submit - origin for job in self._jobs] + [math.inf]
        while (now := min(arrivals[submitted], self._next_event())) < math.inf:
            self._now = max(now, self._now)
            while self._next_ending() <= now:
                self._finish(heapq.heappop(self._endings)[2])
            while arrivals[submitted] <= now:
                self._submit(submitted)
                submitted += 1
            while self._releases and self._releases[0][0] <= now:
                held = self._cluster.jobs[heapq.heappop(self._releases)[1]]
                self._cluster.control.set_held(self._now, held.id, False, held.request.user)
            self._advance_until_stable()
            on_progress(max(0, submitted - len(self._cluster.jobs)))
        for job in self._cluster.jobs.values():
            reason = f"it could not start: {self._cluster.scheduler.explain(job.id, now).message}"
            self._journal.not_completed.add(reason, self._traced(job).line)
        return self._journal

    def _next_event(self) -> float:
        release = self._releases[0][0] if self._releases else math.inf
        return min(self._next_ending(), self._cluster.next_deadline(), release)

    def _traced(self, job: Job) -> TraceJob:
        return self._jobs[int(base_id(job.id))]

    def _next_ending(self) -> float:
        """Return when the next running work ends, dropping heap entries that are stale."""
        while self._endings and self._endings[0][0] != self._endings[0][2].ends_at:
            heapq.heappop(self._endings)
        return self._endings[0][0] if self._endings else math.inf

    def _submit(self, number: int) -> None:
        traced, scenario = self._jobs[number], self._scenario
        try:
            spec, groups = scenario.spec_of(traced, number), scenario.groups.get(traced.user, ())
            job = self._cluster.submit(self._now, number, traced.user, spec, groups)
        except ShoalError as refusal:
            self._journal.not_completed.add(f"it was refused: {refusal}", traced.line)
        else:
            self._journal.submitted(job, traced.line)
            if spec.hold:
                heapq.heappush(self._releases, (self._now + traced.hold, job.id))

    def _advance_until_stable(self) -> None:
        """Schedule, start and stop workers until nothing more happens at the current time."""
        changed: dict[SimulatedWork, None] = {}
        needs_advance = True
        while needs_advance:
            effects = self._cluster.advance(self._now)
            needs_advance = self._apply_actions(effects, changed)
            self._journal.record(effects, self._now)
            for job in effects.jobs.values():
                if job.state.is_final:
                    self._work.pop(job.id, None)
        for work in changed:
            work.reschedule(self._now, self._scenario.options.restart_cost)
            if work.workers:
                heapq.heappush(self._endings, (work.ends_at, next(self._serials), work))

    def _apply_actions(self, effects: Effects, changed: dict[SimulatedWork, None]) -> bool:
        """Start and stop workers as the cluster orders, adding the affected work to `changed`.

        Returns whether anything was reported back to the cluster, which must then be advanced
        again.
        """
        has_reported = False
        for action in effects.actions:
            if found := self._cluster.find(action.worker):
                work = self._work_of(found[0], action.worker.slot)
                work.advance_to(self._now)
                changed[work] = None
                if isinstance(action, StartWorker):
                    has_reported |= self._start(found[0], work, action.worker)
                elif isinstance(action, StopWorker) and (order := found[1].stopping):
                    self._stop(found[0], work, action.worker, order.outcome)
                    has_reported = True
        return has_reported

    def _work_of(self, job: Job, slot: int) -> SimulatedWork:
        key, size = (slot, 1) if job.spec.mode is Mode.INDEPENDENT else (0, job.spec.max_workers)
        works = self._work.setdefault(job.id, {})
        if key not in works:
            works[key] = SimulatedWork(job.id, self._traced(job).duration, size)
        return works[key]

    def _start(self, job: Job, work: SimulatedWork, worker: WorkerId) -> bool:
        """Start a simulated worker, and return whether its start was reported to the cluster.

        Reports slow the replay, so only two kinds are made: the port of a gang's rank 0, and the
        arrival of a worker whose elastic job has not begun training.
        """
        work.workers[worker.slot] = worker
        if worker.slot == 0 and work.size > 1 and job.spec.mode is Mode.GANG:
            self._cluster.worker_reported(self._now, worker, pid=1, port=1, end=None)
            return True
        if job.spec.mode is Mode.ELASTIC and not job.group.is_open:
            self._cluster.from_workers.worker_present(self._now, worker, _IN_A_CALL)
            return True
        return False

    def _stop(self, job: Job, work: SimulatedWork, worker: WorkerId, outcome: WorkerState) -> None:
        if outcome is WorkerState.PREEMPTED:
            is_lossless = job.spec.mode is Mode.ELASTIC
            lost = 0.0 if is_lossless else work.roll_back(self._scenario.options.checkpoint_every)
            if self._journal.preempted(job, self._now, lost, work.size) > _MAX_PREEMPTIONS:
                self._cluster.cancel(self._now, job.id, "it was preempted again and again")
        work.workers.pop(worker.slot, None)
        self._cluster.worker_reported(self._now, worker, None, None, _TERMINATED)

    def _finish(self, work: SimulatedWork) -> None:
        work.ends_at = math.inf
        if self._cluster.jobs[work.job].spec.mode is Mode.ELASTIC:
            ending = Commit(rounds=1, generation=0, leader=min(work.workers))
            self._cluster.from_workers.saved(self._now, work.job, 1, ending)
        for worker in work.workers.values():
            self._cluster.worker_reported(self._now, worker, None, None, _SUCCESS)
