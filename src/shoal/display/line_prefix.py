"""Prefixes such as "[0] ", which tell apart the lines of several workers in one output stream."""

import re
from collections.abc import Iterable, Iterator

from shoal.records.jobs import WorkerId

# A carriage return, or an escape sequence that erases the row or moves to its first column.
_RESTART = rb"(?:\r|\x1b\[2K|\x1b\[[01]?G)"
_BEFORE_TEXT = rb"(?=(?:\x1b\[[\d;?]*[A-Za-z])*[^\r\n\x1b])"
_REDRAW = re.compile(_RESTART + _BEFORE_TEXT)
_UP_TO_LAST_REDRAW = re.compile(rb"(?m)^.*" + _REDRAW.pattern)
_PREFIX_OR_REDRAW = re.compile(rb"(?m)^(\[\d+\] )|" + _RESTART + rb"++(?!\n)")


def prefix_lines(data: bytes, worker: WorkerId, unfinished: WorkerId | None) -> bytes:
    """Return `data` with the worker's number before each line.

    `unfinished` is the worker whose last write did not end in a newline, if any. Its line is
    continued if it is the same worker, and otherwise ended first.
    """
    prefix = b"[%d] " % worker.slot
    start = b"" if unfinished == worker else prefix if unfinished is None else b"\n" + prefix
    return start + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]


def labelled_lines(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """Yield non-empty chunks with "[label] " before each line, and end the last line."""
    prefix, is_open = f"[{label}] ".encode(), False
    for data in chunks:
        yield (b"" if is_open else prefix) + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        is_open = not data.endswith(b"\n")
    if is_open:
        yield b"\n"


def without_overwritten(data: bytes) -> bytes:
    """Return `data` with only the last drawing of each line that is redrawn, as by a progress bar.

    On a terminal, a redraw would write over the line's prefix.
    """
    return _UP_TO_LAST_REDRAW.sub(b"", data) if _REDRAW.search(data) else data


def repeat_prefixes(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield prefixed output with a line's prefix repeated wherever the line is redrawn."""
    prefix = b""

    def repeat(found: re.Match[bytes]) -> bytes:
        nonlocal prefix
        prefix = found[1] or prefix
        return found[1] or found[0] + prefix

    for chunk in chunks:
        yield _PREFIX_OR_REDRAW.sub(repeat, chunk)
