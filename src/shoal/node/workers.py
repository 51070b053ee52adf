"""The agent's table of its node's workers, and its connections to their supervisors."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shoal.node import processes
from shoal.node.files import NodeFiles
from shoal.node.ports import ReservedPort
from shoal.node.worker_variables import worker_variables
from shoal.protocol import environment
from shoal.protocol.codec import decode
from shoal.protocol.framing import expect
from shoal.protocol.messages import Launch, Stop, WorkerReport
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit, WorkerId


@dataclass
class _Running:
    """A running worker: its latest report, and the connection to the process that supervises it."""

    report: WorkerReport
    supervisor: MessageStream
    task: asyncio.Task[None] | None = None


class Workers:
    """Starts, stops and reports on the workers of one node.

    Starting a worker is idempotent, also across restarts of the agent.
    """

    def __init__(
        self,
        files: NodeFiles,
        send_report: Callable[[WorkerReport], None],
        import_path: Path | None,
    ) -> None:
        self._import_path = import_path
        self._files = files
        self._send_report = send_report
        self._running: dict[WorkerId, _Running] = {}
        self._unwritten: dict[WorkerId, WorkerReport] = {}  # exit reports that are not on disk
        self._start_fork_server()

    @property
    def running(self) -> list[WorkerId]:
        return list(self._running)

    def is_running(self, worker: WorkerId) -> bool:
        return worker in self._running

    async def launch(self, launch: Launch) -> None:
        worker = launch.worker
        if worker in self._running or worker in self._unwritten or self._files.log(worker).exists():
            self.report(worker)
            return
        with ExitStack() as cleanup:
            try:
                self._files.job(worker.job).mkdir(parents=True, exist_ok=True)
                self._files.log(worker).touch()
                port = (
                    cleanup.enter_context(closing(ReservedPort())).port if launch.pick_port else 0
                )
                supervisor = cleanup.enter_context(closing(await self._new_supervisor()))
            except OSError as error:
                ending = Exit(never_started=True, reason=f"could not start on its node: {error}")
                self._end(WorkerReport(worker, exit=ending))
                return
            variables = worker_variables(launch, self._files, self._import_path, port)
            supervisor.send(replace(launch, environment=variables))
            running = self._running[worker] = _Running(WorkerReport(worker), supervisor)
            running.task = asyncio.create_task(self._watch(running, cleanup.pop_all()))

    def report(self, worker: WorkerId) -> None:
        """Send the controller a worker's latest report. An unknown worker is reported as lost."""
        if worker in self._running:
            self._send_report(self._running[worker].report)
            return
        report = self._unwritten.get(worker)
        with suppress(OSError, ValueError):
            report = decode(self._files.report(worker).read_bytes(), WorkerReport)
        lost = Exit(lost=True, reason="was not found when its node came back")
        self._send_report(report or WorkerReport(worker, exit=lost))

    def stop(self, stop: Stop) -> None:
        if running := self._running.get(stop.worker):
            running.supervisor.send(stop)

    async def close(self) -> None:
        """End every worker at once, and wait until they are gone."""
        tasks = [running.task for running in self._running.values() if running.task]
        for running in self._running.values():
            running.supervisor.write_eof()
        await asyncio.gather(*tasks)
        self._fork_server_socket.close()
        self._fork_server.wait()

    async def _watch(self, running: _Running, cleanup: ExitStack) -> None:
        report, supervisor = running.report, running.supervisor
        with cleanup:
            try:
                while (
                    report := expect((await supervisor.receive())[0], WorkerReport)
                ).exit is None:
                    running.report = report
                    self._send_report(report)
            except OSError:
                # The fork server does this too, and more thoroughly, unless it was killed as well.
                if report.pid is not None:
                    with suppress(OSError):
                        os.killpg(report.pid, signal.SIGKILL)
                scratch = self._files.scratch(report.worker)
                processes.kill_descendants_with(environment.SCRATCH, str(scratch))
                shutil.rmtree(scratch, ignore_errors=True)
                reason = "was killed, because the process that watched it died"
                report = replace(report, exit=Exit(signal=int(signal.SIGKILL), reason=reason))
        del self._running[report.worker]
        self._end(report)

    def _end(self, report: WorkerReport) -> None:
        if not self._files.report(report.worker).exists():
            self._unwritten[report.worker] = report
        self._send_report(report)

    async def _new_supervisor(self) -> MessageStream:
        if self._fork_server.poll() is not None:
            self._fork_server_socket.close()
            self._start_fork_server()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._fork_server_socket, [b"w"], [theirs.fileno()])
        return MessageStream(*await asyncio.open_unix_connection(sock=ours))

    def _start_fork_server(self) -> None:
        self._fork_server_socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(self._files.root), str(theirs.fileno())]
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-m", "shoal.node.fork_server", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
