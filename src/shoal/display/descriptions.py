"""Formatting of jobs, times and amounts as text, shared by the command line and the dashboard."""

import re
import shlex
import signal
import time

from shoal.display.terminal_text import as_on_terminal
from shoal.display.usage import usage_details
from shoal.protocol.api import JobStatus, WorkerStatus
from shoal.records.jobs import Exit, JobState, OnTimeLimit, WorkerState
from shoal.records.stalls import Stall
from shoal.util.units import counted, format_duration

_SIZES_SHOWN = 10
_WORKERS_NAMED = 10
_INDICES_SHOWN = 200  # characters
_JOB_MENTION = re.compile(r"\b((?:[Jj]ob |[Aa]rray |(?=[0-9]+_[0-9]))[0-9]+(?:_[0-9]+)?)\b")


def clock(moment: float) -> str:
    """Format a Unix time as a local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def percent(share: float) -> str:
    return f"{round(share * 100, 1):g}%"


def hours(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 10 else f"{round(amount, 4):.3g}"


def sentence(text: str) -> str:
    """Return `text` with its first letter in upper case."""
    return text[:1].upper() + text[1:]


def job_mentions(text: str) -> list[str]:
    """Split a sentence at the jobs that it names. Every second part is one, as "job 12"."""
    return _JOB_MENTION.split(text)


def until(moment: float) -> str:
    """Format the time that remains until the Unix time `moment`."""
    return format_duration(max(0, round(moment - time.time())))


def job_details(job: JobStatus) -> dict[str, str]:
    """Return a job's details as labelled text, without its name, its state or any empty value."""
    kept = ", ".join(f"{counted(r.workers, 'worker')} on {r.node}" for r in job.reservations)
    renewal = ", then queued again" if job.on_time_limit is OnTimeLimit.REQUEUE else ""
    first_start = job.first_started_at or job.started_at
    facts = {
        "reserved": kept and f"resources for {kept}",
        "array": job.array and _shortened(job.array.indices),
        "elements": element_counts(job),
        "user": job.user,
        "queue": job.queue,
        "priority": job.priority,
        "label": job.node_label,
        "command": job.command and shlex.join(job.command),
        "workers": f"{worker_counts(job, ' of ', ' to ')}, {job.mode}, each with {job.per_worker}",
        **usage_details(job),
        "idle": job.idle_cancel_at
        and f"it is cancelled in {until(job.idle_cancel_at)} unless it uses its CPUs or GPUs",
        "nodes": job.nodes and f"{job.nodes}, with the workers spread evenly",
        "time limit": job.time_limit and format_duration(job.time_limit) + renewal,
        "grace": job.grace is not None and format_duration(job.grace),
        "notice": job.notice_signal and f"also as {_signal_name(job.notice_signal)}",
        "resumes": job.resume and f"job {job.resume}",
        "held": job.held and "until it is released",
        "waits for": ", ".join(map(str, job.waits_for)),
        "submitted": clock(job.submitted_at),
        "started": first_start and clock(first_start),
        "restarted": job.started_at != first_start and job.started_at and clock(job.started_at),
        "ended": job.finished_at and clock(job.finished_at),
        "time": first_start and _running_time(job),
        "iterations": _iterations(job),
        "held up": job.stall and stall_note(job.stall, job.as_of),
        "at work": _workers_over_time(job),
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def element_counts(job: JobStatus) -> str:
    """Format an array's elements by state, as in "90 queued, 10 running". "" for another job."""
    counts = job.array.counts if job.array else {}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def _shortened(text: str) -> str:
    return text if len(text) <= _INDICES_SHOWN else f"{text[:_INDICES_SHOWN]}..."


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def worker_counts(job: JobStatus, of: str = "/", to: str = ":") -> str:
    """Format a job's running and requested workers, as in "3/2:4".

    For an array, and for a job that has ended, only the requested number is given.
    """
    low, high = job.min_workers, job.max_workers
    size = str(high) if low == high else f"{low}{to}{high}"
    running = sum(worker.state is WorkerState.RUNNING for worker in job.workers)
    return size if job.state.is_final or job.array else f"{running}{of}{size}"


def elapsed(job: JobStatus) -> str:
    """Format how long a job has run in all or, if it has never started, how long it has waited."""
    if job.first_started_at is not None:
        return format_duration(round(job.running_seconds))
    start = job.started_at or job.submitted_at
    end = job.finished_at or job.as_of or time.time()
    return format_duration(max(0, round(end - start)))


def _running_time(job: JobStatus) -> str:
    """Format a job's running time, as in "7s in all, over 2 runs"."""
    runs = job.requeues + (job.started_at is not None)
    return f"{elapsed(job)} in all, over {counted(runs, 'run')}" if job.requeues else elapsed(job)


def failure_note(job: JobStatus) -> str:
    """Say which worker or element has failed for good in a job that goes on, or return ""."""
    failure = job.failure
    if failure is None or job.state.is_final:
        return ""
    if job.array:
        who, failed = f"element {job.array.first_failed}", job.array.counts[JobState.FAILED]
    else:
        who = f"worker {failure.worker}"
        failed = sum(worker.state is WorkerState.FAILED for worker in job.workers)
    ending = Exit(code=failure.exit_code, signal=failure.signal)
    how = f"failed: it {ending}" if ending.code or ending.signal else "failed"
    return f"{who} {how}" + (f"; {failed - 1} more failed" if failed > 1 else "")


def last_line(output: str) -> str:
    """Return the last line of some output that is not blank."""
    return as_on_terminal(output).strip().rpartition("\n")[2]


def worker_note(worker: WorkerStatus) -> str:
    """Return the note beside a worker in a table: why it is being stopped, or else its GPUs."""
    if (leaving := worker.leaving) is None:
        return f"GPU {','.join(worker.gpus)}" if worker.gpus else ""
    cause = f"marked as a victim for job {leaving.for_job}" if leaving.for_job else leaving.reason
    if leaving.has_notice:
        cause += "; it has been given notice"
    return f"{cause}; it is killed in {until(leaving.kill_at)} unless it has left"


def stall_note(stall: Stall, now: float | None = None) -> str:
    """Say how long ago a job's last iteration ended, and which workers the others wait for."""
    age = max(0, round((time.time() if now is None else now) - stall.since))
    text = f"the last iteration ended {format_duration(age)} ago"
    if not (slots := stall.workers):
        return text
    named = ", ".join(map(str, slots[:_WORKERS_NAMED]))
    rest = f" and {len(slots) - _WORKERS_NAMED} more" if len(slots) > _WORKERS_NAMED else ""
    return f"{text}, and the others wait for worker{'s' * (len(slots) > 1)} {named}{rest}"


def _iterations(job: JobStatus) -> str:
    """Format a job's training progress, as in "40 of 100 done, 1 repeated"."""
    if (progress := job.progress) is None:
        return ""
    limit = f" of {progress.iterations}" if progress.iterations else ""
    call = f" in call {progress.call}" if progress.call else ""
    return f"{progress.rounds}{limit} done{call}, {job.rounds_repeated} repeated"


def _workers_over_time(job: JobStatus) -> str:
    """Format a job's number of workers over time, as in "4 for 2m, then 2 for 10s"."""
    sizes = job.workers_over_time[-_SIZES_SHOWN:]
    ends = [size.time for size in sizes[1:]] + [job.finished_at or job.as_of or time.time()]
    spans = zip(sizes, ends, strict=False)
    return ", then ".join(f"{s.workers} for {format_duration(end - s.time)}" for s, end in spans)
