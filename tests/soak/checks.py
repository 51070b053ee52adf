"""The checks on what a part of the soak has recorded. Each yields a line for each violation."""

import subprocess
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import shoal
from shoal.records.arrays import base_id
from shoal.records.jobs import WorkerId
from soak.journal import COMPUTATIONS

_FOUND_LATER = "had finished on its lost node"


@dataclass
class Record:
    """What was asked of a cluster, what its controller says, and what its workers say."""

    jobs: list  # as the workload asked for them
    execs: list
    statuses: dict  # by id, of the jobs and of the arrays' elements
    events: dict  # likewise
    journal: list
    digests: dict  # of each undisturbed computation, by its number of steps

    @cached_property
    def kinds(self):
        return {job.id: job.kind for job in self.jobs}

    def entries(self, what):
        return [entry for entry in self.journal if entry.what == what]

    def all_events(self, kind):
        return [event for events in self.events.values() for event in events if event.type == kind]

    def parts_of(self, job):
        """Return the statuses of an array's elements, or that of a plain job."""
        found = [status for id, status in self.statuses.items() if base_id(id) == job.id]
        return [status for status in found if status.array is None]


def lost_jobs(record):
    """Every acknowledged job is known, under its own id, and no refused job is."""
    names = Counter(status.name for status in record.statuses.values() if status.index is None)
    for job in record.jobs:
        status = record.statuses.get(job.id)
        if job.id and (status is None or status.name != job.name):
            yield f"job {job.id} ({job.name}) was acknowledged, and is gone"
        elif status and status.array and len(record.parts_of(job)) != status.array.size:
            yield f"array {job.id} lacks elements"
        if names[job.name] > 1:
            yield f"{job.name} was submitted once, and is {names[job.name]} jobs"
        if "Nothing was changed" in job.refusal and names[job.name]:
            yield f"{job.name} was refused, and exists"
        if job.refusal and "disk is full" not in job.refusal:
            yield f"{job.name} was refused: {job.refusal}"


def double_runs(record):
    """Nothing starts twice, and no slot or GPU has two workers unless one was on a lost node."""
    starts = Counter(entry.worker for entry in record.entries("start"))
    starts += Counter((entry.worker.job, *entry.details) for entry in record.entries("task"))
    yield from (f"{each} was started {count} times" for each, count in starts.items() if count > 1)
    lost = {e.worker_id for e in record.all_events("worker_lost") if "node" in e.reason}
    for entry in record.entries("overlap"):
        claim, job, slot, attempt = entry.details
        other = WorkerId(job, int(slot), int(attempt))
        if not lost & {entry.worker, other}:
            yield f"{entry.worker} and {other} had {claim} at once, and neither's node was lost"


def changed_digests(record):
    """Every result has the bits of an undisturbed run, and a job that succeeded has one."""
    for entry in record.entries("result"):
        steps, digest = entry.details
        if digest != record.digests[record.kinds[entry.worker.job]].get(steps):
            yield f"{entry.worker} has other bits after {steps} steps than an undisturbed run"
    with_result = {entry.worker.job for entry in record.entries("result")}
    for id, status in record.statuses.items():
        computes = record.kinds.get(id) in COMPUTATIONS
        if computes and status.state == "succeeded" and id not in with_result:
            yield f"job {id} succeeded without a result"


def wrong_outcomes(record):
    """Each job ends as its command would have it, unless the manual gives it a reason not to."""
    ended = defaultdict(set)
    for entry in record.entries("end"):
        ended[entry.worker.job].add(entry.worker.slot)
    for job in record.jobs:
        for status in record.parts_of(job):
            if status.state not in _allowed_states(record, job, status):
                yield f"job {status.id} ({job.name}) is {status.state}: {status.reason}"
            is_whole = status.mode != "elastic" and not status.is_batch
            needed = status.max_workers if is_whole else 1
            if status.state == "succeeded" and len(ended[status.id]) < needed:
                yield f"job {status.id} ({job.name}) succeeded with work undone"
        if job.client is not None and job.client.returncode == 0 and not ended[job.id]:
            yield f"{job.name} exited with code 0 before its command had ended"


def _allowed_states(record, job, status):
    if job.kind == "shell":  # it ends with its command, its worker or its connection
        return {"succeeded", "failed", "cancelled"}
    first = record.statuses.get(job.after.id) if job.after else None
    if first and first.state != "succeeded":
        return {"cancelled"}
    allowed = {"failed" if job.kind == "failing" else "succeeded"}
    if job.is_cancelled:
        allowed.add("cancelled")
    if "No space left" in status.reason:  # a worker that cannot start on a full disk fails
        allowed.add("failed")
    return allowed


def wrong_order(record):
    """A job starts after the one that it awaits, and a gang's ranks stop at one step."""
    awaited = {job.id: job.after.id for job in record.jobs if job.after}
    ended, told = set(), defaultdict(set)
    for entry in record.journal:
        job = entry.worker.job
        if entry.what == "end":
            ended.add(job)
        elif entry.what == "start" and job in awaited and awaited[job] not in ended:
            yield f"job {job} started before job {awaited[job]} had ended"
        elif entry.what == "told":
            run, step = entry.details
            told[job, run].add(step)
    for (job, _), steps in told.items():
        if len(steps) > 1:
            yield f"the ranks of job {job} were told to stop at steps {sorted(steps)}"


def broken_histories(record):
    """A job's events have no gap, end with its state, and end each worker once."""
    for job, events in record.events.items():
        if [event.seq for event in events] != list(range(1, len(events) + 1)):
            yield f"job {job} has a gap in its events"
        state = record.statuses[job].state
        if not state.is_final:
            continue
        if events and events[-1].type != f"job_{state}":
            yield f"job {job} is {state}, and its last event is {events[-1].type}"
        starts = Counter(e.worker_id for e in events if e.type == "worker_started")
        endings = {f"worker_{x}" for x in ("succeeded", "failed", "lost", "preempted", "stopped")}
        ends = Counter(
            e.worker_id for e in events if e.type in endings and e.reason != _FOUND_LATER
        )
        yield from (f"{worker} started, and has no end" for worker in starts - ends)
        yield from (f"{worker} ended twice" for worker, count in ends.items() if count > 1)


def wrong_execs(record):
    """An exec returns all of its output, or says that it did not."""
    for each in record.execs:
        if isinstance(each.outcome, subprocess.CompletedProcess):
            if each.outcome.returncode == 0 and each.outcome.stdout != each.sent:
                yield f"an exec in job {each.job} exited with code 0, and its output is not whole"
        elif each.outcome is not None and not isinstance(each.outcome, shoal.ShoalError):
            yield f"an exec in job {each.job} raised {each.outcome!r}"


CHECKS = (
    lost_jobs,
    double_runs,
    changed_digests,
    wrong_outcomes,
    wrong_order,
    broken_histories,
    wrong_execs,
)


def violations(record):
    return [f"{check.__name__}: {line}" for check in CHECKS for line in check(record)]
