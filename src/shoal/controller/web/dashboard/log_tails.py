"""The ends of a job's logs, as plain text."""

import heapq
import re
from typing import NamedTuple

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.protocol.api import MAX_COUNT, JobStatus, Output
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import WorkerId

_MOST_LOGS = 8
_MOST_BYTES = 64 << 10  # of all the logs on a page
_LINES_OF_EACH, _LINES_OF_ONE = 30, 500
# None reaches past the next escape, so the time is linear. That of rich's reader is quadratic.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])?")


class Tail(NamedTuple):
    worker: WorkerId
    text: str = ""
    is_cut: bool = False
    is_unreadable: bool = False


async def log_tails(
    desk: JobService, caller: Caller, job: JobStatus, slot: int | None
) -> list[Tail]:
    workers = _most_telling(job, slot)
    lines = _LINES_OF_EACH if slot is None and len(job.workers) > 1 else _LINES_OF_ONE
    limit = _MOST_BYTES // max(1, len(workers))
    positions = [LogPosition(worker, tail=lines, tail_bytes=limit) for worker in workers]
    news = await desk.watch(caller, job.id, MAX_COUNT, positions, 0)
    unreadable = [Tail(worker, is_unreadable=True) for worker in news.unreadable]
    return sorted([*map(_tail, news.output), *unreadable])


def _most_telling(job: JobStatus, slot: int | None) -> list[WorkerId]:
    """Each worker's latest start before any earlier one, beginning with the worker at fault."""
    blamed = job.failure.worker if job.failure else None
    ranked = [
        (age, worker.worker != blamed, WorkerId(job.id, worker.worker, worker.starts - 1 - age))
        for worker in job.workers
        if slot in (None, worker.worker)
        for age in range(min(worker.starts, _MOST_LOGS))
    ]
    return sorted(start for *_, start in heapq.nsmallest(_MOST_LOGS, ranked))


def _tail(output: Output) -> Tail:
    """As a terminal would leave it, without the colours."""
    lines = _ESCAPE.sub("", output.data.decode(errors="replace")).split("\n")
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return Tail(output.extent.worker, text, is_cut=output.extent.offset > 0)
