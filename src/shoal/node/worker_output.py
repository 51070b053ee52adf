"""A worker's stdout and stderr, on their way to its log and its `--output` file."""

import os
from contextlib import suppress

from shoal.node.logs import LogWriter
from shoal.node.output_file import OutputFile
from shoal.protocol.messages import Launch

_READ_BYTES = 1 << 16
# Enough to empty any pipe. A process that could not be killed may go on filling it.
_LAST_READS = 1024


class WorkerOutput:
    """The two pipes to which a worker writes. `ends` are the worker's, and `pipes` are read."""

    def __init__(self, launch: Launch, log: LogWriter) -> None:
        self.log = log
        self._file = OutputFile(launch, log) if launch.output else None
        # Pipes, because a script's `> /dev/stderr` would truncate a file.
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        self.pipes, self.ends = (stdout, stderr), (stdout_end, stderr_end)

    def copy(self, pipe: int) -> bool:
        """Store what can be read from a pipe. False once all of its writers have closed it."""
        if data := os.read(pipe, _READ_BYTES):
            self.write(data, is_stderr=pipe == self.pipes[1])
        return bool(data)

    def write(self, data: bytes, *, is_stderr: bool) -> None:
        self.log.write(data, is_stderr)
        if self._file is not None:
            self._file.write(data)

    def finish(self) -> None:
        """Store what is left in the pipes, without waiting for more."""
        for pipe in self.pipes:
            os.set_blocking(pipe, False)
            with suppress(BlockingIOError):
                for _ in range(_LAST_READS):
                    if not self.copy(pipe):
                        break
        if self._file is not None:
            self._file.close()
        self.log.restore()

    def close(self) -> None:
        self.log.close()
        for pipe in self.pipes:
            os.close(pipe)
