"""Following a job until it ends: showing its output and its workers' failures, and its result."""

import math
import textwrap
import time
from typing import BinaryIO

from shoal.cli.screen import Screen
from shoal.protocol.api import MAX_COUNT, Jobs, JobStatus, News, all_elements
from shoal.protocol.codec import encode
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import Event, JobState, WorkerId

_REFRESH_INTERVAL = 0.25
_EXPLAIN_QUEUED_AFTER = 2.0


def follow(
    jobs: Jobs, job: str, screen: Screen, events_file: BinaryIO | None, is_shared: bool
) -> JobStatus:
    """Show a job's output and progress until all of it is shown, and return the final status.

    The job's events are also written to `events_file`, if given, as JSON Lines. Only a wait on a
    shared cluster is explained: a job with its own controller waits only for its node to start.
    """
    after = 0
    offsets: dict[WorkerId, int] = {}
    notices: list[tuple[Event, str]] = []
    failed: dict[int | None, list[int | None]] = {}  # the attempts of each slot that failed
    explain_at = time.monotonic() + _EXPLAIN_QUEUED_AFTER
    try:
        while True:
            positions = [LogPosition(worker, offset) for worker, offset in offsets.items()]
            news = jobs.watch(job, after, positions, _REFRESH_INTERVAL)
            _show_output(news, offsets, screen)
            for event in news.events:
                after = event.seq
                if event.type == "worker_started":
                    offsets[event.worker_id] = 0
                elif event.type == "worker_failed":
                    failed.setdefault(event.worker, []).append(event.attempt)
                if text := _notice(event, failed.get(event.worker, [])):
                    notices.append((event, text))
                if events_file is not None:
                    events_file.write(encode(event) + b"\n")
                    events_file.flush()
            while notices and not _awaits_output(notices[0][0], offsets):
                screen.say(notices.pop(0)[1])
            if news.state.is_final and not offsets:
                return jobs.status(job)
            if news.state is not JobState.QUEUED:
                explain_at = time.monotonic() + _EXPLAIN_QUEUED_AFTER
            elif is_shared and time.monotonic() >= explain_at:
                explain_at = math.inf
                if (why := jobs.why(job)).reason != "running":  # it may just have started
                    screen.say(f"job {job} is queued: {why.message}")
            screen.refresh(news.progress)
    finally:
        screen.clear_status()


def follow_array(
    jobs: Jobs, job: str, screen: Screen, events_file: BinaryIO | None, is_shared: bool
) -> JobStatus:
    """Follow each of an array's elements in turn, so that their outputs do not mix."""
    for element in all_elements(jobs, job):
        if element.workers or not element.state.is_final:
            ended = follow(jobs, element.id, screen, events_file, is_shared)
            if ended.state is JobState.FAILED:
                screen.say(f"job {ended.id} failed: {ended.reason}")
            elif not ended.workers and _is_cancelled(jobs, job):
                break  # the rest never started either
    return follow(jobs, job, screen, events_file, is_shared)


def _is_cancelled(jobs: Jobs, job: str) -> bool:
    """Ask for the state alone, since an array's status lists all its elements."""
    return jobs.watch(job, MAX_COUNT, [], 0).state is JobState.CANCELLED


def failure_message(status: JobStatus) -> str:
    """Explain why a job did not succeed: which worker failed first, how, and its last output."""
    if status.state is JobState.CANCELLED:
        return f"job {status.id} was {status.reason}"
    text = f"job {status.id} failed: {status.reason}"
    if status.failure is not None and status.failure.output.strip():
        output = textwrap.indent("\n".join(status.failure.output.splitlines()), "    ")
        text += f"\n  last lines of worker {status.failure.worker}:\n{output}"
    return text


def exit_code(status: JobStatus) -> int:
    """Return a shell exit code for an ended job: the failed worker's, or 128 plus its signal."""
    if status.state is JobState.SUCCEEDED:
        return 0
    if status.failure is None or status.state is JobState.CANCELLED:
        return 1
    return status.failure.exit_code or (status.failure.signal or -127) + 128


def _show_output(news: News, offsets: dict[WorkerId, int], screen: Screen) -> None:
    """Show the workers' new output, and advance their log `offsets`, dropping finished logs."""
    ended = list(news.unreadable)
    for output in news.output:
        extent = output.extent
        screen.show_output(output)
        offsets[extent.worker] = extent.offset + extent.length
        if extent.is_last:
            ended.append(extent.worker)
    for worker in ended:
        screen.end_of_output(worker)
        del offsets[worker]
    for worker in news.unreadable:
        screen.say(f"worker {worker.slot}'s node is lost, so its last output may be missing")


def _awaits_output(event: Event, offsets: dict[WorkerId, int]) -> bool:
    """Return whether `event` ends a worker that has output left to show, which must go first."""
    is_ending = event.worker is not None and event.type != "worker_started"
    return is_ending and event.worker_id in offsets


def _notice(event: Event, failed: list[int | None]) -> str:
    """Return a message for a restart, failure, preemption, requeue or idleness, or else ""."""
    if event.type == "worker_started" and event.attempt:
        # Only a worker's own failure spends a restart.
        spent = f" (restart {len(failed)})" if event.attempt - 1 in failed else ""
        return f"worker {event.worker} starts again{spent}"
    if event.type in ("worker_failed", "worker_lost", "worker_preempted") and event.pid:
        return f"worker {event.worker} {event.reason}"
    if event.type == "job_active":
        return f"job {event.job} is no longer idle"
    if event.type == "job_requeued":
        return f"job {event.job} is queued again: {event.reason}"
    return ""
