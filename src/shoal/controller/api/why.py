"""The explanation of a job's current state, as `shoal why` prints it."""

from shoal.controller.unix_time import convert_why
from shoal.display.descriptions import stall_note
from shoal.lifecycle import Job
from shoal.records.scheduling import Why
from shoal.scheduler import Scheduler
from shoal.util.units import counted


def why(job: Job, scheduler: Scheduler, now: float) -> Why:
    """Explain a job's state. If the job waits for resources, the scheduler gives the reason."""
    if job.state.is_final:
        cause = f": {job.reason}" if job.reason else ""
        return Why(reason=job.state.value, message=f"it has ended as {job.state}{cause}.")
    if job.teardown is not None:
        return Why(reason="stopping", message=f"its workers are stopping: {job.teardown.reason}.")
    held = counted(len(job.holding), "worker")
    if job.stall is not None:
        message = f"it is running with {held}, but {stall_note(job.stall, now)}."
        return Why(reason="stalled", message=message)
    if not job.vacancies:
        return Why(reason="running", message=f"it is running with {held}, and waits for no more.")
    return convert_why(scheduler.explain(job.id, now))
