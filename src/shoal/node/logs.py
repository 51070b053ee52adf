"""A worker's log: stdout and stderr in one file, exactly as written and in order of arrival.

A second file lists the offsets at which the log changes from one stream to the other, so that the
two can be told apart again.
"""

import bisect
import os
import struct
from pathlib import Path

from shoal.node.files import NodeFiles
from shoal.protocol.messages import LogExtent, LogPosition
from shoal.records.jobs import WorkerId

_OFFSET = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 16


class LogWriter:
    """Appends a worker's stdout and stderr to its log, and notes where the stream changes."""

    def __init__(self, files: NodeFiles, worker: WorkerId) -> None:
        self._log = files.log(worker).open("ab", buffering=0)
        self._switches = files.switches(worker)
        self._in_stderr = False
        self.dropped = 0

    def write(self, data: bytes, is_stderr: bool) -> None:
        """Append `data` to the log. On a full disk it is dropped and counted, with no error."""
        try:
            if is_stderr != self._in_stderr:
                with self._switches.open("ab") as switches:
                    switches.write(_OFFSET.pack(self._log.tell()))
                self._in_stderr = is_stderr
            if self.dropped:
                self._log.write(f"\n[shoal: {self.dropped} bytes could not be stored]\n".encode())
                self.dropped = 0
            self.dropped += len(data) - self._log.write(data)
        except OSError:
            self.dropped += len(data)


def read_extent(
    files: NodeFiles, position: LogPosition, limit: int, closed: bool
) -> tuple[LogExtent, bytes]:
    """Read up to `limit` bytes of a worker's log, and return where they lie in it, and the bytes.

    `closed` says that the worker has ended, so that its log will not grow.
    """
    worker = position.worker
    try:
        with files.log(worker).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            offset = min(position.offset, size)
            if position.tail is not None:
                offset = _start_of_tail(log.fileno(), size, position.tail, position.tail_bytes)
            data = os.pread(log.fileno(), min(limit, size - offset), offset)
    except FileNotFoundError:
        return LogExtent(worker, position.offset, 0, [], position.offset, closed), b""
    switches = _switches_within(files.switches(worker), offset, len(data)) if data else []
    return LogExtent(worker, offset, len(data), switches, size, closed), data


def last_lines(path: Path, lines: int = 20, limit: int = 4096) -> str:
    with path.open("rb") as log:
        size = os.fstat(log.fileno()).st_size
        offset = _start_of_tail(log.fileno(), size, lines, limit)
        return os.pread(log.fileno(), size - offset, offset).decode(errors="replace")


def _start_of_tail(descriptor: int, size: int, lines: int, limit: int) -> int:
    if lines == 0:
        return size
    floor = max(0, size - limit)
    end = size - 1  # a newline in the last byte ends the last line and begins none
    while end > floor:
        start = max(floor, end - _BLOCK_BYTES)
        block = os.pread(descriptor, end - start, start)
        at = len(block)
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            lines -= 1
            if lines == 0:
                return start + at + 1
        end = start
    return floor


def _switches_within(path: Path, offset: int, length: int) -> list[int]:
    """Return where a range of the log changes between stdout and stderr, relative to `offset`.

    The list begins with 0 if the range starts inside stderr.
    """
    if not path.exists():
        return []
    with path.open("rb") as file:

        def read(first: int, count: int) -> list[int]:
            data = os.pread(file.fileno(), count * _OFFSET.size, first * _OFFSET.size)
            return [value for (value,) in _OFFSET.iter_unpack(data)]

        entries = range(os.fstat(file.fileno()).st_size // _OFFSET.size)
        first, last = (
            bisect.bisect_left(entries, bound, key=lambda entry: read(entry, 1)[0])
            for bound in (offset, offset + length)
        )
        return [0] * (first % 2) + [at - offset for at in read(first, last - first)]
