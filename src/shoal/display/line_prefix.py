"""Prefixes such as "[0] ", which tell apart the lines of several workers in one output stream."""

from shoal.records.jobs import WorkerId


def prefix_lines(data: bytes, worker: WorkerId, unfinished: WorkerId | None) -> bytes:
    """Return `data` with the worker's number before each line.

    `unfinished` is the worker whose last write did not end in a newline, if any. Its line is
    continued if it is the same worker, and otherwise ended first.
    """
    prefix = b"[%d] " % worker.slot
    start = b"" if unfinished == worker else prefix if unfinished is None else b"\n" + prefix
    return start + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
