"""Staying with a job to its end: its output, what befalls its workers, and how it ended."""

import math
import textwrap
import time
from typing import BinaryIO

from shoal.cli.terminal import Screen
from shoal.protocol.api import Jobs, JobStatus, News
from shoal.protocol.codec import encode
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import Event, JobState, WorkerId

_REFRESH_INTERVAL = 0.25
_SILENT_WAIT = 2.0


def follow(jobs: Jobs, job: str, screen: Screen, events_file: BinaryIO | None) -> JobStatus:
    """Return once the job has ended and all of its output has been shown."""
    after = 0
    offsets: dict[WorkerId, int] = {}
    remarks: list[Event] = []
    explain_at = time.monotonic() + _SILENT_WAIT
    try:
        while True:
            positions = [LogPosition(worker, offset) for worker, offset in offsets.items()]
            news = jobs.watch(job, after, positions, _REFRESH_INTERVAL)
            _show_output(news, offsets, screen)
            for event in news.events:
                after = event.seq
                if event.type == "worker_started":
                    offsets[event.worker_id] = 0
                if events_file is not None:
                    events_file.write(encode(event) + b"\n")
                    events_file.flush()
            remarks += [event for event in news.events if _remark(event)]
            while remarks and not _awaits_output(remarks[0], offsets):
                screen.say(_remark(remarks.pop(0)))
            if news.state.is_final and not offsets:
                return jobs.status(job)
            if news.state is not JobState.QUEUED:
                explain_at = time.monotonic() + _SILENT_WAIT
            elif time.monotonic() >= explain_at:
                explain_at = math.inf
                screen.say(f"job {job} is queued: {jobs.why(job).message}")
            screen.refresh(news.progress)
    finally:
        screen.clear_bar()


def verdict(status: JobStatus) -> str:
    """Why a job did not succeed: who failed first, how, and its last lines of output."""
    if status.state is JobState.CANCELLED:
        return f"job {status.id} was {status.reason}"
    text = f"job {status.id} failed: {status.reason}"
    if status.failure is not None and status.failure.output.strip():
        output = textwrap.indent("\n".join(status.failure.output.splitlines()), "    ")
        text += f"\n  last lines of worker {status.failure.worker}:\n{output}"
    return text


def exit_code(status: JobStatus) -> int:
    """As a shell reports it: the failed worker's own code, or 128 plus its signal."""
    if status.state is JobState.SUCCEEDED:
        return 0
    if status.failure is None or status.state is JobState.CANCELLED:
        return 1
    return status.failure.exit_code or (status.failure.signal or -127) + 128


def _show_output(news: News, offsets: dict[WorkerId, int], screen: Screen) -> None:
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


def _awaits_output(event: Event, offsets: dict[WorkerId, int]) -> bool:
    """How a worker ended is told after its last output."""
    is_ending = event.worker is not None and event.type != "worker_started"
    return is_ending and event.worker_id in offsets


def _remark(event: Event) -> str:
    """A line about a setback that the job may survive."""
    if event.type == "worker_started" and event.attempt:
        return f"worker {event.worker} starts again (restart {event.attempt})"
    if event.type in ("worker_failed", "worker_lost", "worker_preempted") and event.pid:
        return f"worker {event.worker} {event.reason}"
    if event.type == "job_requeued":
        return f"job {event.job} is queued again: {event.reason}"
    return ""
