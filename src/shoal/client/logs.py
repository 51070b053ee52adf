"""Reading a job's output in chunks, so that a log of any size takes little memory."""

import logging
from collections.abc import Callable, Iterator

from shoal.display.line_prefix import labelled_lines, prefix_lines
from shoal.errors import NotFound, Unavailable
from shoal.protocol.api import LONGEST_WAIT, Jobs, News, Output, all_elements
from shoal.protocol.messages import MAX_TAIL_BYTES, LogPosition
from shoal.records.jobs import Event, WorkerId
from shoal.util.units import counted, format_size

logger = logging.getLogger(__name__)

_LOGS_PER_REQUEST = 64


def read_logs(
    jobs: Jobs,
    job: str,
    worker: int | None,
    tail: int | None,
    follow: bool,
    on_attempt: Callable[[Event], None] | None = None,
) -> Iterator[bytes]:
    """Yield a job's output: one worker's unchanged, or several workers' with prefixed lines.

    `tail` limits it to each worker's last lines, and `follow` continues until the job ends. If a
    worker has started again, `on_attempt` is given each attempt's start, ahead of its output.
    An array's output is that of each element in turn, with the element's id before each line.
    """
    status = jobs.status(job)
    workers = status.max_workers
    if worker is not None and not 0 <= worker < workers:
        raise NotFound(f"job {job} has no worker {worker}: they go from 0 to {workers - 1}.")
    if status.array is not None:
        for element in all_elements(jobs, job):
            if element.workers or (follow and not element.state.is_final):
                chunks = read_logs(jobs, element.id, worker, tail, follow, on_attempt)
                yield from labelled_lines(chunks, element.id)
        return
    reader = _LogReader(jobs, job, worker)
    unfinished: WorkerId | None = None
    for writer, data in reader.read(tail, follow):
        start = reader.unmarked.pop(writer, None)
        if start and on_attempt and writer.slot in reader.restarted:
            on_attempt(start)
        if not data:
            continue
        yield prefix_lines(data, writer, unfinished) if worker is None and workers > 1 else data
        unfinished = None if data.endswith(b"\n") else writer
    if reader.unreadable:
        slots = ", ".join(map(str, sorted({lost.slot for lost in reader.unreadable})))
        raise Unavailable(
            f"some output of worker {slots} is missing, since it is kept on a node that is lost. "
            "Try again when `shoal nodes` shows the node as up. One that has left the cluster "
            "took its logs along."
        )


class _LogReader:
    """A reader of the logs of a job's workers, or of the worker in `slot`, over all attempts."""

    def __init__(self, jobs: Jobs, job: str, slot: int | None) -> None:
        self.unreadable: list[WorkerId] = []
        self.unmarked: dict[WorkerId, Event] = {}  # the starts of the logs not yet reached
        self.restarted: set[int] = set()
        self._jobs, self._job, self._slot = jobs, job, slot
        self._after = 0
        self._offsets: dict[WorkerId, int] = {}  # how far each unfinished log has been read

    def read(self, tail: int | None, follow: bool) -> Iterator[tuple[WorkerId, bytes]]:
        while (news := self._watch([], 0)).events:
            pass
        if tail is not None:
            self._skip_to_tails(tail)
        workers = sorted(self._offsets)
        for start in range(0, len(workers), _LOGS_PER_REQUEST):
            beginnings = self._watch(workers[start : start + _LOGS_PER_REQUEST], 0).output
            for beginning in sorted(beginnings, key=lambda part: part.extent.worker):
                yield from self._read_to_current_end(beginning)
        while follow and (self._offsets or not news.state.is_final):
            news = self._watch(list(self._offsets), LONGEST_WAIT)
            yield from ((part.extent.worker, part.data) for part in news.output)

    def _read_to_current_end(self, beginning: Output) -> Iterator[tuple[WorkerId, bytes]]:
        """Yield the beginning of a log, and then the rest of what it held when that was read."""
        worker, end = beginning.extent.worker, beginning.extent.size
        output = [beginning]
        while output:
            yield worker, output[0].data
            output = self._watch([worker], 0).output if self._offsets.get(worker, end) < end else []

    def _skip_to_tails(self, lines: int) -> None:
        """Advance the offsets to each worker's last `lines` lines, which may span its attempts."""
        wanted: dict[int, int] = {}
        for worker in sorted(self._offsets, reverse=True):
            if wanted.get(worker.slot) == 0:
                del self._offsets[worker]
                continue
            left = wanted.get(worker.slot, lines)
            position = LogPosition(worker, tail=left or 1)
            for output in self._jobs.watch(self._job, self._after, [position], 0).output:
                self._offsets[worker] = output.extent.offset if left else output.extent.size
                left = _lines_still_wanted(output, left)
            wanted[worker.slot] = left

    def _watch(self, workers: list[WorkerId], wait: float) -> News:
        """Fetch the job's new events and these workers' new output, and advance the offsets."""
        positions = [LogPosition(worker, self._offsets[worker]) for worker in workers]
        news = self._jobs.watch(self._job, self._after, positions, wait)
        for output in news.output:
            extent = output.extent
            self._offsets[extent.worker] = extent.offset + extent.length
            if extent.is_last:
                del self._offsets[extent.worker]
                if extent.has_gaps:
                    logger.warning(
                        "some output of worker %d is missing: its node could not store it, or "
                        "its log was deleted.",
                        extent.worker.slot,
                    )
        for worker in news.unreadable:
            self.unreadable.append(worker)
            del self._offsets[worker]
        for event in news.events:
            self._after = event.seq
            if event.type == "worker_started" and self._slot in (None, event.worker):
                self._offsets[event.worker_id] = 0
                self.unmarked[event.worker_id] = event
                if event.attempt:
                    self.restarted.add(event.worker_id.slot)
        return news


def _lines_still_wanted(tail: Output, wanted: int) -> int:
    """Return how many of the `wanted` lines `tail` lacks, to be read from earlier attempts.

    If the tail was cut at the size limit, this logs a warning and returns 0.
    """
    found = tail.data[:-1].count(b"\n") + bool(tail.data)
    if not tail.extent.offset:
        return max(0, wanted - found)
    if found < wanted or tail.extent.length >= MAX_TAIL_BYTES:
        logger.warning(
            "the last %s of worker %d are cut to their last %s. Read the whole log for the rest.",
            counted(wanted, "line"),
            tail.extent.worker.slot,
            format_size(MAX_TAIL_BYTES),
        )
    return 0
