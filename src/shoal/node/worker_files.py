"""A supervisor's hold on the files that it writes for a worker: the log and the exit report."""

import os
from io import FileIO

from shoal.node.files import NodeFiles
from shoal.node.logs import LogWriter
from shoal.protocol.codec import encode
from shoal.protocol.handshake import write_private
from shoal.protocol.messages import Launch, WorkerReport


class WorkerFiles:
    """A worker's log and report, which stay in the node's own directory whoever runs the worker.

    A supervisor that changes account opens them first, since it cannot reach them afterwards.
    """

    def __init__(self, files: NodeFiles, launch: Launch) -> None:
        self._files, self._launch = files, launch
        self._report: FileIO | None = None

    def open_log(self) -> LogWriter:
        log = LogWriter(self._files, self._launch.worker, opens_all=bool(self._launch.user))
        if self._launch.user:
            self._report = self._files.report(self._launch.worker).open("wb", buffering=0)
            os.fchmod(self._report.fileno(), 0o600)  # a job could name it as /proc/self/fd/N
        return log

    def store(self, report: WorkerReport) -> None:
        if self._report is None:
            write_private(self._files.report(report.worker), encode(report))
        else:
            with self._report:
                self._report.write(encode(report))
