"""Parts of a job's logs as plain text: the last lines, or those before or after a byte offset.

A part begins and ends between lines where it can, so that neighbouring parts can be joined.
"""

import asyncio
import codecs
import heapq
from typing import NamedTuple

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.display.terminal_text import as_on_terminal
from shoal.protocol.api import MAX_COUNT, JobStatus, Output
from shoal.protocol.messages import LogExtent, LogPosition
from shoal.records.jobs import WorkerId, WorkerState

PART_BYTES = 64 << 10  # of one part, and of all the tails on a page
_MAX_LOGS = 8
_LINES_OF_EACH, _LINES_OF_ONE = 30, 500
# A node that has stopped answering must not hold up the page until it is declared lost.
_PAGE_PATIENCE = 3.0
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))


class LogPart(NamedTuple):
    """The `text` of the bytes from `start` to `end` in the log of one attempt of a worker.

    `unfinished` is a last line that may yet grow or be overwritten. It lies after `end`, so the
    next part has it again. `is_last` means that the part reaches the log's `size`.
    """

    worker: WorkerId
    text: str = ""
    unfinished: str = ""
    start: int = 0
    end: int = 0
    size: int = 0
    is_last: bool = True
    is_unreadable: bool = False


async def read(
    jobs: JobService, caller: Caller, positions: list[LogPosition], patience: float
) -> list[Output | None]:
    """Return the bytes at each position in one job's logs, or None if its node does not answer."""

    async def read_one(position: LogPosition) -> Output | None:
        worker = position.worker
        try:
            async with asyncio.timeout(patience):
                news = await jobs.watch(caller, worker.job, MAX_COUNT, [position], 0)
        except TimeoutError:
            return None
        if news.unreadable:
            return None
        at = position.offset
        return news.output[0] if news.output else Output(LogExtent(worker, at, 0, [], at, False))

    return list(await asyncio.gather(*map(read_one, positions)))


async def log_tails(
    jobs: JobService, caller: Caller, job: JobStatus, slot: int | None
) -> list[LogPart]:
    """Return the ends of a few of a job's logs, or only of worker `slot`'s if that is given."""
    workers = _attempts_to_show(job, slot)
    lines = _LINES_OF_EACH if slot is None and len(job.workers) > 1 else _LINES_OF_ONE
    return await tails(jobs, caller, workers, lines)


async def tails(
    jobs: JobService, caller: Caller, workers: list[WorkerId], lines: int = _LINES_OF_ONE
) -> list[LogPart]:
    limit = PART_BYTES // max(1, len(workers))
    positions = [LogPosition(worker, tail=lines, tail_bytes=limit) for worker in workers]
    found = await read(jobs, caller, positions, _PAGE_PATIENCE)
    return [
        LogPart(worker, is_unreadable=True)
        if output is None
        else part_of(output, limit, may_begin_in_line=len(output.data) >= limit)
        for worker, output in zip(workers, found, strict=True)
    ]


async def part_after(jobs: JobService, caller: Caller, worker: WorkerId, start: int) -> LogPart:
    (output,) = await read(jobs, caller, [LogPosition(worker, start)], _PAGE_PATIENCE)
    return LogPart(worker, is_unreadable=True) if output is None else part_of(output, PART_BYTES)


async def part_before(jobs: JobService, caller: Caller, worker: WorkerId, end: int) -> LogPart:
    start = max(0, end - PART_BYTES)
    (output,) = await read(jobs, caller, [LogPosition(worker, start)], _PAGE_PATIENCE)
    if output is None:
        return LogPart(worker, is_unreadable=True)
    return part_of(output, end - start, may_begin_in_line=True, ends_there=True)


def part_of(
    output: Output, limit: int, *, may_begin_in_line: bool = False, ends_there: bool = False
) -> LogPart:
    """Make a part of the first `limit` bytes. With `ends_there` it ends exactly where they do."""
    extent, data = output.extent, output.data[:limit]
    stop = extent.offset + len(data)
    if may_begin_in_line and extent.offset:
        data = data.partition(b"\n")[2] or data.lstrip(_UTF8_CONTINUATIONS) or data
    start, is_last = stop - len(data), stop >= extent.size
    if ends_there or (is_last and extent.closed):
        finished, length = data, len(data)
    else:
        finished, length = _finished(data, must_advance=not is_last)
    return LogPart(
        extent.worker,
        text=as_on_terminal(finished.decode(errors="replace")),
        unfinished=as_on_terminal(data[length:].decode(errors="replace")) if is_last else "",
        start=start,
        end=start + length,
        size=extent.size,
        is_last=is_last,
    )


def _finished(data: bytes, *, must_advance: bool) -> tuple[bytes, int]:
    """Return the output in `data` that nothing later can change, and where the rest begins."""
    lines = data.rfind(b"\n") + 1
    # What a progress bar has overwritten need not be read again.
    redraw = data.rstrip(b"\r").rfind(b"\r", lines) + 1
    if lines or redraw or not must_advance:
        return data[:lines], max(lines, redraw)
    # The line is longer than a part, so it is cut between two characters.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(data)
    length = len(data) - len(decoder.getstate()[0])
    return data[:length], length


def _attempts_to_show(job: JobStatus, slot: int | None) -> list[WorkerId]:
    """Choose the attempts whose logs the page shows.

    Every worker's latest attempt is preferred to any earlier one, and among equally recent
    attempts, those of the workers that failed.
    """
    ranked = [
        (
            age,
            worker.state is not WorkerState.FAILED,
            WorkerId(job.id, worker.worker, worker.starts - 1 - age),
        )
        for worker in job.workers
        if slot in (None, worker.worker)
        for age in range(min(worker.starts, _MAX_LOGS))
    ]
    return sorted(start for *_, start in heapq.nsmallest(_MAX_LOGS, ranked))
