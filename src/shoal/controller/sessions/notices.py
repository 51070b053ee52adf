"""The controller's side of its connections to processes that call `should_stop()`."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects, Job, Worker, notice
from shoal.protocol import messages
from shoal.protocol.framing import expect
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId
from shoal.records.notice import Caller, Notice
from shoal.util import clock


@dataclass
class _Process:
    """A caller's latest report, and its connection unless that has closed."""

    worker: WorkerId
    caller: Caller
    stream: MessageStream | None
    last_sent: messages.NoticeUpdate | None = None


@dataclass
class _JobCallers:
    """A job's callers by slot and pid. One that has ended stays, since its count still matters."""

    by_slot: dict[int, dict[int, _Process]] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None


class NoticeSessions:
    """Passes callers' reports to the lifecycle, and its notices and decisions back to them.

    The reports are not stored: after a restart, the callers send them again.
    """

    def __init__(
        self, committer: Committer, refuse: Callable[[WorkerId, MessageStream], None]
    ) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._refuse = refuse
        self._jobs: dict[str, _JobCallers] = {}
        self._changed: set[str] = set()
        self._listening_since = clock.now()
        committer.listeners.append(self._after_commit)

    async def serve(
        self, worker: WorkerId, first: messages.CallerReport, stream: MessageStream
    ) -> None:
        """Handle one caller's reports until it disconnects."""
        by_slot = self._jobs.setdefault(worker.job, _JobCallers()).by_slot
        if (job := self._cluster.jobs.get(worker.job)) and job.spec.is_batch:
            _drop_ended_callers(by_slot)  # an earlier step may have run on other nodes
        siblings = by_slot.get(worker.slot, {})
        # A worker's earlier commands counted their own calls.
        siblings = {pid: each for pid, each in siblings.items() if not _has_ended(each, worker)}
        process = siblings[first.caller.pid] = _Process(worker, first.caller, stream)
        by_slot[worker.slot] = siblings
        try:
            while True:
                self._cluster.from_workers.worker_called(clock.now(), worker, process.caller)
                self._examine(worker.job)
                process.caller = expect((await stream.receive())[0], messages.CallerReport).caller
        finally:
            process.stream = None
            self._examine(worker.job)

    def _examine(self, job_id: str) -> None:
        self._changed.add(job_id)
        self._committer.changed()

    def _after_commit(self, effects: Effects) -> None:
        """Tell callers what is stored, and then decide what the next commit is to store."""
        changed, self._changed = self._changed | effects.jobs.keys(), set()
        for job_id in changed & self._jobs.keys():
            callers = self._jobs[job_id]
            if callers.timer is not None:
                callers.timer.cancel()
            self._drop_ended_attempts(job_id, callers)
            if not callers.by_slot:
                del self._jobs[job_id]
                continue
            job = self._cluster.jobs[job_id]
            self._send_updates(job, callers)
            self._decide(job, callers)

    def _drop_ended_attempts(self, job_id: str, callers: _JobCallers) -> None:
        job = self._cluster.jobs.get(job_id)
        for slot, processes in list(callers.by_slot.items()):
            for process in processes.values():
                if process.stream is not None and not self._cluster.find(process.worker):
                    self._refuse(process.worker, process.stream)
                    process.stream.close()
                    process.stream = None
            worker = job.holding.get(slot) if job else None
            if worker is None or worker.attempt != next(iter(processes.values())).worker.attempt:
                del callers.by_slot[slot]

    def _send_updates(self, job: Job, callers: _JobCallers) -> None:
        free_to_leave = {
            worker.slot
            for group in notice.groups(job)
            if all(_has_saved(job, worker, callers) for worker in group)
            for worker in group
        }
        for slot, processes in callers.by_slot.items():
            worker = job.workers[slot]
            is_given = notice.is_given(worker)
            for process in processes.values():
                # A launcher ends all of its processes when one exits, also on other nodes.
                is_alone = max(process.caller.processes, len(processes)) == 1
                is_alone = is_alone and not job.spec.is_batch
                state = Notice(
                    is_given=is_given,
                    stop_at_call=worker.stop_at_call,
                    may_leave=is_alone or not is_given or slot in free_to_leave,
                )
                update = messages.NoticeUpdate(state, process.caller)
                if process.stream is not None and update != process.last_sent:
                    process.last_sent = update
                    process.stream.send(update)

    def _decide(self, job: Job, callers: _JobCallers) -> None:
        now = clock.now()
        reports: dict[int, dict[int, Caller]] = {}
        for group in notice.groups(job):
            found = {worker.slot: callers.by_slot.get(worker.slot, {}) for worker in group}
            # With no caller left, the decision is for the workers' next command to take part in.
            if any(each.stream for processes in found.values() for each in processes.values()):
                for slot, processes in found.items():
                    reports[slot] = {pid: each.caller for pid, each in processes.items()}
        before = [(worker.stop_at_call, worker.stopping) for worker in job.holding.values()]
        due = self._cluster.from_workers.agree_to_stop(now, job.id, reports, self._listening_since)
        for slot in callers.by_slot:
            if _has_left(job, job.workers[slot], callers):
                self._cluster.from_workers.worker_left(now, job.id_of(job.workers[slot]))
        if before != [(worker.stop_at_call, worker.stopping) for worker in job.holding.values()]:
            self._committer.changed()
        if due < math.inf:
            callers.timer = asyncio.get_running_loop().call_later(due - now, self._examine, job.id)


def _has_ended(process: _Process, current: WorkerId) -> bool:
    return process.worker != current or process.stream is None


def _drop_ended_callers(by_slot: dict[int, dict[int, _Process]]) -> None:
    for slot, processes in list(by_slot.items()):
        by_slot[slot] = {pid: each for pid, each in processes.items() if each.stream is not None}
        if not by_slot[slot]:
            del by_slot[slot]


def _in_step_with(job: Job, worker: Worker, callers: _JobCallers) -> list[_Process]:
    """Return a worker's callers, or all of a batch job's, whose steps end with its first worker."""
    slots = callers.by_slot if job.spec.is_batch else [worker.slot]
    return [each for slot in slots for each in callers.by_slot.get(slot, {}).values()]


def _has_saved(job: Job, worker: Worker, callers: _JobCallers) -> bool:
    """Return whether each of a worker's processes has called `requeue()` or ended."""
    processes = _in_step_with(job, worker, callers)
    reports = [each.caller for each in processes]
    expected = (each.world_size if job.spec.is_batch else each.processes for each in reports)
    return not worker.has_process or (
        len(processes) >= max(expected, default=1)
        and all(each.caller.requeues or each.stream is None for each in processes)
    )


def _has_left(job: Job, worker: Worker, callers: _JobCallers) -> bool:
    """Return whether a worker's callers have ended by `requeue()`, so only a wrapper is left."""
    processes = _in_step_with(job, worker, callers)
    return (
        _has_saved(job, worker, callers)
        and all(each.stream is None for each in processes)
        and any(each.caller.requeues for each in processes)
    )
