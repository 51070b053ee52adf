"""Signals for a running job: those that users send, and the one before its time limit."""

import math

from shoal.lifecycle.effects import SignalWorker, Transition
from shoal.lifecycle.state import Job
from shoal.records.batch import SignalTarget
from shoal.records.jobs import WorkerState

# A signal that is due before the run began waits this long, so that handlers can be installed.
_EARLIEST_LIMIT_SIGNAL = 30.0


def send(transition: Transition, job: Job, number: int, target: SignalTarget) -> None:
    """Send a signal to the workers that have a process. Later ones do not get it."""
    for worker in job.holding.values():
        runs_command = job.runs_command(worker)
        if worker.has_process and (runs_command or target is not SignalTarget.SHELL):
            reached = target if runs_command else SignalTarget.STEPS
            transition.effects.actions.append(
                SignalWorker(worker.node, job.id_of(worker), number, reached)
            )


def send_before_limit(transition: Transition, job: Job) -> float:
    """Send a job its `limit_signal` if that is due, and otherwise return when it will be."""
    wanted, limit = job.spec.limit_signal, job.request.time_limit
    if wanted is None or limit is None or job.started_at is None:
        return math.inf
    if job.had_limit_signal or job.teardown is not None:
        return math.inf
    wait = limit - wanted.before
    due = job.started_at + (wait if wait > 0 else min(_EARLIEST_LIMIT_SIGNAL, limit / 2))
    if transition.now < due:
        return due
    if any(w.state is WorkerState.RUNNING and job.runs_command(w) for w in job.holding.values()):
        job.had_limit_signal = True
        transition.record(job, "job_signalled", f"signal {wanted.number} before its time limit")
        send(transition, job, wanted.number, wanted.target)
    return math.inf
