"""The file of `--output`, which gets a copy of what a worker writes."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.errors import Unavailable
from shoal.node.logs import LogWriter
from shoal.protocol.messages import Launch

# Not blocking, so that a named pipe or a terminal cannot hold up the supervisor.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_LONGEST_HELD_LINE = 1 << 16
_LOCK_TIMEOUT = 1.0


class OutputFile:
    """Appends a worker's output to its `--output` file, and notes in `log` if that fails.

    A file that other workers share gets whole lines, under a lock, since appending is not atomic on
    NFS. Raises Unavailable if the file cannot be opened.
    """

    def __init__(self, launch: Launch, log: LogWriter) -> None:
        # A missing or closed directory is a fault of its own, and must not be made here.
        os.stat(os.path.join(launch.directory, "."))
        self._path = Path(launch.directory, launch.output)
        self._is_shared = self._should_lock = launch.is_output_shared
        self._log = log
        self._unfinished_line = b""
        self._dropped = 0
        self._has_warned = False
        own_umask = None if launch.umask is None else os.umask(launch.umask)
        try:
            with suppress(FileExistsError):  # a file is in the way, which `open` says more clearly
                self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, _FLAGS, 0o666)
        except OSError as error:
            raise Unavailable(
                f"its --output file {str(self._path)!r} cannot be opened: {error.strerror}. "
                f"Name a file that {launch.user or 'its node'} can write"
            ) from None
        finally:
            if own_umask is not None:
                os.umask(own_umask)

    def write(self, data: bytes) -> None:
        if self._is_shared:
            data = self._unfinished_line + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - end > _LONGEST_HELD_LINE:
                end = len(data)
            data, self._unfinished_line = data[:end], data[end:]
        self._append(data)

    def close(self) -> None:
        self._append(self._unfinished_line)
        with suppress(OSError):
            os.close(self._descriptor)

    def _append(self, data: bytes) -> None:
        """Append `data`. On a full disk it is dropped and counted, with no error."""
        if not data:
            return
        try:
            with self._locked():
                if self._dropped:
                    note = f"\n[shoal: {self._dropped} bytes could not be stored]\n"
                    os.write(self._descriptor, note.encode())
                    self._dropped = 0
                while data:
                    data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._dropped += len(data)
            if not self._has_warned:
                self._has_warned = True
                note = f"\n[shoal: {self._path} lacks some output: {error.strerror}]\n"
                self._log.write(os.fsencode(note), True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the file's lock, unless it has proved to be unsupported, or stuck with another."""
        self._should_lock = self._should_lock and self._lock()
        try:
            yield
        finally:
            if self._should_lock:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _lock(self) -> bool:
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    break
            time.sleep(0.001)
        return False
