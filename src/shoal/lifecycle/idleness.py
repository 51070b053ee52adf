"""A queue's `idle_timeout`: a job that uses no CPU or GPU is warned, then cancelled.

Only time that a node has measured counts as idle. So no timer cancels a job whose node is silent,
and the count begins anew when the controller restarts.
"""

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition, WarnWorker
from shoal.lifecycle.state import Activity, AfterTeardown, IdleWarning, Job, Worker
from shoal.records.jobs import WorkerState
from shoal.records.measured import WorkerReading
from shoal.util.units import format_duration

# A worker is active above this share of a core, or a quarter of its CPUs if that is less. Below it
# are heartbeats and polling loops.
_CPU_SHARE = 0.02
# The share is taken over a quarter of the timeout, within these bounds.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 1.0, 60.0
_SHORTEST_WARNING, _LONGEST_WARNING = 2.0, 900.0


def warning_period(timeout: float) -> float:
    """Return the seconds from the warning to the cancel."""
    return min(max(round(timeout / 4), _SHORTEST_WARNING), _LONGEST_WARNING)


def note(transition: Transition, job: Job, worker: Worker, reading: WorkerReading) -> None:
    """Update for how long a worker has been idle."""
    if (timeout := transition.scheduler.idle_timeout_of(job.request)) is None:
        job.activity.pop(worker.slot, None)
        return
    if (activity := job.activity.get(worker.slot)) is None:
        job.activity[worker.slot] = Activity(reading, active_at=reading.age)
        return
    window = min(max(timeout / 4, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    mark, share = activity.mark, min(_CPU_SHARE, job.request.resources.cpus / 4)
    passed = reading.age - mark.age
    is_active = (
        reading.cpu_activity - mark.cpu_activity > share * max(window, passed)
        or reading.use.gpu_busy_seconds > mark.use.gpu_busy_seconds
        or any(gpu.busy != 0 for gpu in reading.gpus)  # one that does not answer may be busy
    )
    if is_active:
        activity.active_at = reading.age
    if is_active or passed >= window:
        activity.mark = reading
    activity.idle_for = reading.age - activity.active_at


def enforce(transition: Transition, job: Job) -> None:
    """Warn or cancel a job that has been idle for too long, or take its warning back."""
    if job.teardown is not None:
        return
    timeout = transition.scheduler.idle_timeout_of(job.request)
    idle = 0.0 if timeout is None else _idle_for(job)
    if timeout is None or idle < timeout:
        if job.idle_warning is not None:
            job.idle_warning = None
            transition.record(job, "job_active")
        return
    fault = (
        f"used neither its CPUs nor its GPUs for {format_duration(timeout)} "
        "(its queue's idle_timeout)"
    )
    period = warning_period(timeout)
    if job.idle_warning is None:
        remedy = f"It is cancelled in {format_duration(period)} unless it uses them"
        text = f"job {job.id} has {fault}. {remedy}"
        job.idle_warning = IdleWarning(idle + period, transition.now + period, text)
        transition.record(job, "job_idle", f"it has {fault}. {remedy}")
        first = job.holding[min(job.activity)]
        transition.effects.actions.append(WarnWorker(first.node, job.id_of(first), text))
    elif idle >= job.idle_warning.limit:
        reason, job.idle_warning = f"cancelled for being idle: it {fault}", None
        order = workers.StopOrder(
            WorkerState.STOPPED, reason, gently=True, interrupts_training=True
        )
        workers.tear_down(transition, job, AfterTeardown.CANCEL, reason, order)


def _idle_for(job: Job) -> float:
    """Return for how long all of a job's live workers have been idle."""
    live = (job.activity.get(slot) for slot, worker in job.holding.items() if worker.is_live)
    return min((each.idle_for if each else 0.0 for each in live), default=0.0)
