"""The last lines of a job's logs, as plain text for the dashboard's job page."""

import heapq
import re
from typing import NamedTuple

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.protocol.api import MAX_COUNT, JobStatus, Output
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import WorkerId

_MAX_LOGS = 8
_MAX_BYTES = 64 << 10  # of all the logs on a page
_LINES_OF_EACH, _LINES_OF_ONE = 30, 500
# Terminal escape sequences. No match reaches past the next escape, so stripping them takes linear
# time, whereas rich's ANSI decoder takes quadratic time.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])?")


class Tail(NamedTuple):
    """The last lines of the log of one attempt of a worker.

    `is_cut` means that earlier output is left out, and `is_unreadable` that the node is lost.
    """

    worker: WorkerId
    text: str = ""
    is_cut: bool = False
    is_unreadable: bool = False


async def log_tails(
    jobs: JobService, caller: Caller, job: JobStatus, slot: int | None
) -> list[Tail]:
    """Return the ends of a few of a job's logs, or only of worker `slot`'s if that is given."""
    workers = _attempts_to_show(job, slot)
    lines = _LINES_OF_EACH if slot is None and len(job.workers) > 1 else _LINES_OF_ONE
    limit = _MAX_BYTES // max(1, len(workers))
    positions = [LogPosition(worker, tail=lines, tail_bytes=limit) for worker in workers]
    news = await jobs.watch(caller, job.id, MAX_COUNT, positions, 0)
    unreadable = [Tail(worker, is_unreadable=True) for worker in news.unreadable]
    return sorted([*map(_tail, news.output), *unreadable])


def _attempts_to_show(job: JobStatus, slot: int | None) -> list[WorkerId]:
    """Choose the attempts whose logs the page shows.

    Every worker's latest attempt is preferred to any earlier one, and among equally recent
    attempts, that of the worker that failed the job.
    """
    blamed = job.failure.worker if job.failure else None
    ranked = [
        (age, worker.worker != blamed, WorkerId(job.id, worker.worker, worker.starts - 1 - age))
        for worker in job.workers
        if slot in (None, worker.worker)
        for age in range(min(worker.starts, _MAX_LOGS))
    ]
    return sorted(start for *_, start in heapq.nsmallest(_MAX_LOGS, ranked))


def _tail(output: Output) -> Tail:
    """Return log output as a terminal would show it, without colours or overwritten text."""
    lines = _ESCAPE.sub("", output.data.decode(errors="replace")).split("\n")
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return Tail(output.extent.worker, text, is_cut=output.extent.offset > 0)
