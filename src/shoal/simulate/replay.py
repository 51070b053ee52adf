"""The controller's part and the nodes' in one loop, which jumps from each event to the next."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from shoal.errors import ShoalError
from shoal.lifecycle import Cluster, Effects, Job, Settings, StartWorker, StopWorker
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
# Under a config that lets jobs undo each other's work for ever, the replay must still end.
_MOST_PREEMPTIONS = 10_000


def replay(jobs: Sequence[TraceJob], scenario: Scenario, tell: Callable[[int], None]) -> Journal:
    """`tell` hears how many jobs are out of the way."""
    return _Replay(scenario, jobs).run(tell)


class _Replay:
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
        self._serials = itertools.count()

    def run(self, tell: Callable[[int], None]) -> Journal:
        submitted, origin = 0, self._jobs[0].submit
        arrivals = [job.submit - origin for job in self._jobs] + [math.inf]
        while (now := min(arrivals[submitted], self._next_event())) < math.inf:
            self._now = max(now, self._now)
            while self._next_ending() <= now:
                self._finish(heapq.heappop(self._endings)[2])
            while arrivals[submitted] <= now:
                self._submit(submitted)
                submitted += 1
            self._settle()
            tell(submitted - len(self._cluster.jobs))
        for job in self._cluster.jobs.values():
            reason = f"it could not start: {self._cluster.scheduler.explain(job.id, now).message}"
            self._journal.not_completed.add(reason, self._jobs[int(job.id)].line)
        return self._journal

    def _next_event(self) -> float:
        return min(self._next_ending(), self._cluster.next_deadline())

    def _next_ending(self) -> float:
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
            self._work[job.id] = {}
            self._journal.submitted(job, traced.line)

    def _settle(self) -> None:
        """Carry out all that follows at this moment."""
        changed: dict[SimulatedWork, None] = {}
        needs_another_look = True
        while needs_another_look:
            effects = self._cluster.advance(self._now)
            needs_another_look = self._obey(effects, changed)
            self._journal.record(effects, self._now)
            for job in effects.jobs.values():
                if job.state.is_final:
                    del self._work[job.id]
        for work in changed:
            work.go_on(self._now, self._scenario.options.restart_cost)
            if work.workers:
                heapq.heappush(self._endings, (work.ends_at, next(self._serials), work))

    def _obey(self, effects: Effects, changed: dict[SimulatedWork, None]) -> bool:
        """True if the cluster was told anything."""
        has_told = False
        for action in effects.actions:
            if found := self._cluster.find(action.worker):
                work = self._work_of(found[0], action.worker.slot)
                work.catch_up(self._now)
                changed[work] = None
                if isinstance(action, StartWorker):
                    has_told |= self._start(found[0], work, action.worker)
                elif isinstance(action, StopWorker) and (order := found[1].stopping):
                    self._stop(found[0], work, action.worker, order.outcome)
                    has_told = True
        return has_told

    def _work_of(self, job: Job, slot: int) -> SimulatedWork:
        key, size = (slot, 1) if job.spec.mode is Mode.INDEPENDENT else (0, job.spec.max_workers)
        works = self._work[job.id]
        if key not in works:
            works[key] = SimulatedWork(job.id, self._jobs[int(job.id)].duration, size)
        return works[key]

    def _start(self, job: Job, work: SimulatedWork, worker: WorkerId) -> bool:
        """Only those starts are reported on which a decision hangs, since each costs time."""
        work.workers[worker.slot] = worker
        if worker.slot == 0 and work.size > 1 and job.spec.mode is Mode.GANG:
            self._cluster.worker_reported(self._now, worker, pid=1, port=1, end=None)
            return True
        if job.spec.mode is Mode.ELASTIC and not job.group.is_open:
            self._cluster.worker_present(self._now, worker, _IN_A_CALL)
            return True
        return False

    def _stop(self, job: Job, work: SimulatedWork, worker: WorkerId, outcome: WorkerState) -> None:
        if outcome is WorkerState.PREEMPTED:
            is_lossless = job.spec.mode is Mode.ELASTIC
            lost = 0.0 if is_lossless else work.lose(self._scenario.options.checkpoint_every)
            if self._journal.preempted(job, self._now, lost, work.size) > _MOST_PREEMPTIONS:
                self._cluster.cancel(self._now, job.id, "it was preempted again and again")
        work.workers.pop(worker.slot, None)
        self._cluster.worker_reported(self._now, worker, None, None, _TERMINATED)

    def _finish(self, work: SimulatedWork) -> None:
        work.ends_at = math.inf
        if self._cluster.jobs[work.job].spec.mode is Mode.ELASTIC:
            ending = Commit(rounds=1, generation=0, leader=min(work.workers))
            self._cluster.saved(self._now, work.job, 1, ending)
        for worker in work.workers.values():
            self._cluster.worker_reported(self._now, worker, None, None, _SUCCESS)
