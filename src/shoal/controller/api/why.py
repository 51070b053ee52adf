"""The explanation of a job's current state, as `shoal why` prints it."""

from shoal.controller.api.visibility import Visibility
from shoal.controller.unix_time import convert_why
from shoal.display.descriptions import stall_note
from shoal.lifecycle import Cluster, Job
from shoal.records.jobs import JobState
from shoal.records.scheduling import Why
from shoal.scheduler import Scheduler
from shoal.util import clock
from shoal.util.units import counted, format_duration

_MAX_NAMED = 10  # of the jobs that one waits for


def why(visible: Visibility, scheduler: Scheduler, now: float) -> Why:
    """Explain a job's state. If the job waits for resources, the scheduler gives the reason."""
    job = visible.job
    if job.state.is_final:
        cause = f": {visible.reason(job.reason)}" if job.reason else ""
        return Why(reason=job.state.value, message=f"it has ended as {job.state}{cause}.")
    if job.teardown is not None:
        cause = visible.reason(job.teardown.reason)
        return Why(reason="stopping", message=f"its workers are stopping: {cause}.")
    if kept_back := why_not_eligible(job):
        return kept_back
    held = counted(len(job.holding), "worker")
    if job.stall is not None:
        reason, rest = "stalled", f"but {stall_note(job.stall, now)}"
    elif not job.vacancies:
        reason, rest = "running", "and waits for no more"
    else:
        return convert_why(scheduler.explain(job.id, now))
    message = f"it is running with {held}, {rest}.{scheduler.would_be_preempted(job.id)}"
    return Why(reason=reason, message=message)


def why_not_eligible(job: Job) -> Why | None:
    """Explain a queued job's hold, dependencies and begin time, or return None if it has none."""
    may_start = job.state is JobState.QUEUED or (job.array is not None and not job.state.is_final)
    if not may_start or not job.is_kept_back:
        return None
    if job.unmet:
        message = (
            f"it waited for {job.unmet[0]}, which can no longer happen. "
            "Change its dependencies, or cancel it."
        )
        return Why(reason="held" if job.is_held else "dependency_unmet", message=message)
    causes = [f"is held until `shoal release {job.id}`"] if job.is_held else []
    if job.awaits:
        named = [str(each) for each in job.awaits[:_MAX_NAMED]]
        if rest := len(job.awaits) - len(named):
            named.append(f"{rest} more")
        joint = " or " if job.spec.needs_one_dependency else " and "
        causes.append(f"waits for {joint.join(named)}")
    if job.not_before is not None:
        causes.append(f"may begin only in {format_duration(max(0, job.not_before - clock.now()))}")
    reason = "held" if job.is_held else "dependency" if job.awaits else "begin_time"
    return Why(reason=reason, message=f"it {', and '.join(causes)}.")


def delay_by_database(stored: Job, live: Cluster) -> str:
    """Say what a job waits for while the database cannot be written, or "" if it just runs on."""
    wait = "waits for the disk, since the controller cannot write its database"
    if stored.state.is_final:
        return ""
    if stored.state is JobState.QUEUED:
        return f"its start {wait}"
    current = live.jobs.get(stored.id)
    ended = sum(w.has_process and not live.find(stored.id_of(w)) for w in stored.holding.values())
    if ended:
        return f"{counted(ended, 'worker')} ended, and what follows {wait}"
    if current is None or (current.teardown and not stored.teardown):
        return f"stopping it {wait}"
    return f"starting more workers {wait}" if stored.vacancies or stored.pending() else ""
