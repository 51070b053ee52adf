"""Telling apart the lines of several workers in one stream."""

from shoal.records.jobs import WorkerId


def marked(data: bytes, worker: WorkerId, unfinished: WorkerId | None) -> bytes:
    """`data` with the worker's number before each line. `unfinished` wrote last, and no newline."""
    mark = b"[%d] " % worker.slot
    start = b"" if unfinished == worker else mark if unfinished is None else b"\n" + mark
    return start + data[:-1].replace(b"\n", b"\n" + mark) + data[-1:]
