"""A worker's log: stdout and stderr in one file, exactly as written and in order of arrival.

A second file lists the offsets at which the log changes from one stream to the other, so that the
two can be told apart again.
"""

import bisect
import os
import struct
from contextlib import suppress
from io import FileIO
from pathlib import Path

from shoal.node.files import NodeFiles
from shoal.protocol.messages import LogExtent, LogPosition
from shoal.records.jobs import WorkerId

_OFFSET = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 16
_LAST_LINES, _LAST_BYTES = 20, 4096


class LogWriter:
    """Appends a worker's stdout and stderr to its log, and notes where the stream changes.

    It holds both files open, so that it can put them back if a cleaner of temporary files deletes
    them. With `opens_all`, it opens at once all that it may need, for a process that is about to
    lose the right to.
    """

    def __init__(self, files: NodeFiles, worker: WorkerId, *, opens_all: bool = False) -> None:
        self._log_path, self._switches_path = files.log(worker), files.switches(worker)
        self._gaps_path = files.gaps(worker)
        self._log = _open_for_appending(self._log_path)
        self._switches: FileIO | None = None
        self._gaps: FileIO | None = None
        self._in_stderr = self._has_gaps = False
        self.dropped = 0
        if opens_all:
            self._switches = _open_for_appending(self._switches_path)
            self._gaps = _open_for_appending(self._gaps_path)
            self._gaps.truncate(1)

    def write(self, data: bytes, is_stderr: bool) -> None:
        """Append `data` to the log. On a full disk it is dropped and counted, with no error."""
        stored = 0
        with suppress(OSError):
            if is_stderr != self._in_stderr:
                self._switches = self._switches or _open_for_appending(self._switches_path)
                self._switches.write(_OFFSET.pack(self._log.tell()))
                self._in_stderr = is_stderr
            if self.dropped:
                self._log.write(f"\n[shoal: {self.dropped} bytes could not be stored]\n".encode())
                self.dropped = 0
            stored = self._log.write(data)
        if stored < len(data):
            self.dropped += len(data) - stored
            self._has_gaps = True
        self.restore()

    def last_lines(self) -> str:
        return _last_lines(self._log.fileno(), _LAST_LINES, _LAST_BYTES)

    def close(self) -> None:
        for file in filter(None, (self._log, self._switches, self._gaps)):
            with suppress(OSError):
                file.close()

    def restore(self) -> None:
        """Create those of the log's files that are missing."""
        with suppress(OSError):
            if self._gaps is not None:  # the paths are out of reach
                if self._has_gaps:
                    self._gaps.truncate(0)
                return
            if self._switches is not None and not self._switches_path.exists():
                self._switches = _copy_back(self._switches, self._switches_path)
            if not self._log_path.exists():
                self._log = _copy_back(self._log, self._log_path)
            if self._has_gaps:
                self._gaps_path.touch()  # an empty file fits on a full disk


def _open_for_appending(path: Path) -> FileIO:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.open("a+b", buffering=0)


def _copy_back(deleted: FileIO, path: Path) -> FileIO:
    """Copy an open file that was deleted to `path` atomically, and return the copy, open."""
    draft = path.with_name(f"{path.name}.draft")
    copy = _open_for_appending(draft)
    try:
        while block := os.pread(deleted.fileno(), _BLOCK_BYTES, copy.tell()):
            copy.write(block)
        draft.replace(path)
    except OSError:
        copy.close()
        draft.unlink(missing_ok=True)
        raise
    deleted.close()
    return copy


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
        at = position.offset
        return LogExtent(worker, at, 0, [], at, closed, has_gaps=closed), b""
    switches = _switches_within(files.switches(worker), offset, len(data)) if data else []
    has_gaps = closed and _is_empty_file(files.gaps(worker))
    return LogExtent(worker, offset, len(data), switches, size, closed, has_gaps), data


def last_lines(path: Path, lines: int = _LAST_LINES, limit: int = _LAST_BYTES) -> str:
    with path.open("rb") as log:
        return _last_lines(log.fileno(), lines, limit)


def _last_lines(descriptor: int, lines: int, limit: int) -> str:
    size = os.fstat(descriptor).st_size
    offset = _start_of_tail(descriptor, size, lines, limit)
    return os.pread(descriptor, size - offset, offset).decode(errors="replace")


def _is_empty_file(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_size == 0
    return False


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
