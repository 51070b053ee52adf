"""The node agent's main loop: connect to the controller, send heartbeats and carry out orders."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from shoal.backoff import ExponentialBackoff
from shoal.node.files import AgentSettings, NodeFiles
from shoal.node.logs import read_extent
from shoal.node.measuring.node_meter import NodeMeter
from shoal.node.shipped_files import read_shipped
from shoal.node.workers import Workers
from shoal.protocol import messages
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.protocol.handshake import Contact, Rejected, unless_refused
from shoal.protocol.streams import MessageStream
from shoal.records.arrays import base_id
from shoal.records.job_files import FileInfo

logger = logging.getLogger(__name__)

# With no worker and no controller for this long, nobody needs the agent. A controller that
# returns later starts a new one, which finds the logs and the exit reports on disk.
_IDLE_TIMEOUT = 60.0


class NodeAgent:
    """The daemon of one node, like YARN's NodeManager: it runs workers as the controller asks.

    Workers keep running while the controller is down. With `import_path`, they import shoal from
    that directory. `memory_threshold` is the fraction of the node's memory at which the engine
    would kill the agent. The agent kills its largest worker before that.
    """

    def __init__(
        self,
        files: NodeFiles,
        settings: AgentSettings,
        import_path: Path | None = None,
        memory_threshold: float | None = None,
    ) -> None:
        self._files = files
        self._settings = settings
        self._controller: MessageStream | None = None
        self._meter = NodeMeter()
        self._workers = Workers(files, self._send_report, import_path)
        self._memory_threshold = memory_threshold
        self._idle_timeout = _IDLE_TIMEOUT

    async def run(self) -> None:
        """Serve the controller, reconnecting as needed, until the agent is refused or long idle.

        Cancelling this kills every worker.
        """
        backoff = ExponentialBackoff(initial=0.02, maximum=0.5)
        needed_at = time.monotonic()
        monitors = [
            asyncio.create_task(self._workers.monitor()),
            asyncio.create_task(self._workers.clean_up_after_earlier_agents()),
        ]
        if self._memory_threshold is not None:
            monitors.append(asyncio.create_task(self._workers.guard_memory(self._memory_threshold)))
        self._meter.start(partial(self._publish, asyncio.get_running_loop()))
        try:
            while self._files.root.exists():
                try:
                    contact = Contact.read(self._files.contact)
                    stream = await MessageStream.dial(
                        contact, self._settings.secret, self._settings.name
                    )
                except (OSError, ValueError):
                    await asyncio.sleep(backoff.next_delay())
                else:
                    await self._serve_connection(stream)
                    backoff.reset()
                    needed_at = time.monotonic()
                if self._workers.running:
                    needed_at = time.monotonic()
                elif time.monotonic() - needed_at >= self._idle_timeout:
                    break
        except Rejected as rejection:
            logger.error("the controller refused this node: %s", rejection)
        finally:
            self._meter.stop()
            await self._workers.close()
            for monitor in monitors:
                monitor.cancel()

    async def _serve_connection(self, controller: MessageStream) -> None:
        self._controller, self._idle_timeout = controller, _IDLE_TIMEOUT
        with suppress(OSError):  # a full disk must not cost the node
            self._files.share_contact()
        running, last_job = self._workers.running, self._files.last_job()
        self._send(
            messages.Inventory(
                os.getpid(),
                running,
                last_job,
                takes_signals=True,
                takes_execs=True,
                takes_tasks=True,
                handles_files=True,
                changes_user=True,
                limits=self._workers.limits,
            )
        )
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            while True:
                self._handle(unless_refused((await controller.receive())[0]))
        except OSError as error:
            logger.info("lost the controller: %s", error)
        finally:
            heartbeats.cancel()
            self._controller = None
            controller.abort()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(messages.HEARTBEAT_INTERVAL)
            self._send(messages.Heartbeat())

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Launch():
                self._meter.expect(message)
                self._workers.launch(message)
            case messages.Adopt(worker):
                self._workers.report(worker)
            case messages.Stop():
                self._workers.stop(message)
            case messages.Signal() | messages.StartExec() | messages.Note():
                self._workers.pass_on(message)
            case messages.ReadLogs():
                self._read_logs(message)
            case messages.ReadFile():
                self._read_file(message)
            case messages.DeleteJobFiles(last, kept):
                spared = {*kept, *(int(base_id(w.job)) for w in self._workers.running)}
                loop = asyncio.get_running_loop()
                loop.run_in_executor(None, self._files.delete_jobs, last, spared)
            case messages.ExitWhenIdle():
                self._idle_timeout = 0

    def _read_logs(self, request: messages.ReadLogs) -> None:
        limit = FILE_CHUNK_BYTES // max(1, len(request.positions))
        found = [
            read_extent(self._files, at, limit, closed=not self._workers.is_running(at.worker))
            for at in request.positions
        ]
        extents = [extent for extent, _ in found]
        self._send(messages.LogData(request.request, extents), b"".join(data for _, data in found))

    def _read_file(self, request: messages.ReadFile) -> None:
        controller = self._controller

        def reply(read: asyncio.Future[tuple[FileInfo, bytes]]) -> None:
            if self._controller is controller:  # the next one numbers its requests anew
                info, data = read.result()
                self._send(messages.FileData(request.request, info), data)

        # In a thread, since listing a huge folder would hold up the heartbeats.
        loop, folder = asyncio.get_running_loop(), self._files.shipped(request.job)
        loop.run_in_executor(None, read_shipped, folder, request.asked).add_done_callback(reply)

    def _publish(self, loop: asyncio.AbstractEventLoop, measured: messages.Heartbeat) -> None:
        """Send measurements, from the meter's thread."""
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._send, measured)

    def _send_report(self, report: messages.WorkerReport) -> None:
        self._send(self._meter.follow(report, self._workers.supervisor_of(report.worker)))

    def _send(self, message: messages.Message, payload: bytes = b"") -> None:
        # Nothing is queued for an absent controller: it asks again for all that it missed.
        if self._controller is not None:
            self._controller.send(message, payload)
