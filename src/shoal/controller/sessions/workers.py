"""The controller's side of its connections to workers that use shoal's training or collectives."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from shoal.controller.sessions.liveness_monitor import LivenessMonitor
from shoal.controller.sessions.metrics import MetricSessions
from shoal.controller.sessions.notices import NoticeSessions
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore, send_file
from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects
from shoal.protocol import messages
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId
from shoal.util import clock

_SUPERSEDED = messages.Refused("the controller has given this worker up")
# A worker that has only lost its connection reconnects well within this many seconds.
_RECONNECT_TIMEOUT = 3.0
# A worker that is frozen for longer than this before its request connects again when it wakes.
_REQUEST_TIMEOUT = 30.0


@dataclass
class _Subscriber:
    """A worker's open connection, over which it is sent changes to its job's membership."""

    stream: MessageStream
    last_serial: int = 0  # the serial number of the worker's latest presence report
    last_sent: messages.ViewUpdate | None = None


class WorkerSessions:
    """Serves workers' requests: membership, notice, metrics, checkpoints, code and fatal errors."""

    def __init__(
        self,
        committer: Committer,
        checkpoints: CheckpointStore,
        bundles: BundleStore,
        liveness_monitor: LivenessMonitor,
        attach_exec: Callable[[WorkerId, messages.AttachExec, MessageStream], Awaitable[None]],
    ) -> None:
        self._attach_exec = attach_exec
        self._committer = committer
        self._cluster = committer.cluster
        self._checkpoints = checkpoints
        self._bundles = bundles
        self._liveness_monitor = liveness_monitor
        self._subscribers: dict[str, dict[WorkerId, _Subscriber]] = {}
        self._newly_subscribed: set[str] = set()
        self._notices = NoticeSessions(committer, self._refuse)
        self._metrics = MetricSessions(committer)
        committer.listeners.append(self._send_views)

    async def serve(self, worker: WorkerId, stream: MessageStream) -> None:
        """Serve one connection from a worker. Its first message says what the worker wants."""
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            message, _ = await stream.receive()
        if isinstance(message, messages.MetricsReport):  # it may come after its worker's end
            await self._metrics.serve(worker, message, stream)
            return
        if not self._cluster.find(worker):
            self._refuse(worker, stream)
            return
        match message:
            case messages.Subscribe():
                await self._subscribe(worker, stream)
            case messages.CallerReport():
                await self._notices.serve(worker, message, stream)
            case messages.PutCheckpoint():
                await self._checkpoints.receive(worker, message, stream)
            case messages.GetCheckpoint(call):
                await self._checkpoints.send(worker, call, stream)
            case messages.AttachExec():
                await self._attach_exec(worker, message, stream)
            case messages.GetBundle():
                await send_file(self._bundles.path_of(worker.job), stream)
            case messages.Fatal(reason, traceback):
                self._cluster.from_workers.worker_gave_up(clock.now(), worker, reason, traceback)
                await self._committer.committed()
                stream.send(messages.Accepted())

    async def _subscribe(self, worker: WorkerId, stream: MessageStream) -> None:
        """Subscribe a worker to membership updates, and handle its reports until it disconnects."""
        subscribers = self._subscribers.setdefault(worker.job, {})
        if worker in subscribers:
            reason = "another process of this worker already uses shoal's training or collectives"
            subscribers[worker].stream.send(messages.Refused(reason))
        subscriber = subscribers[worker] = _Subscriber(stream)
        self._newly_subscribed.add(worker.job)
        self._committer.changed()
        try:
            while True:
                message, _ = await stream.receive()
                self._liveness_monitor.record_heartbeat(worker)
                match message:
                    case messages.PresenceReport(serial, presence):
                        subscriber.last_serial = serial
                        self._cluster.from_workers.worker_present(clock.now(), worker, presence)
                        self._committer.changed()
                    case messages.ProgressReport(progress):
                        self._cluster.from_workers.worker_advanced(worker, progress)
                    case messages.WorkerHeartbeat(is_waiting) if is_waiting is not None:
                        self._liveness_monitor.record_activity(worker, is_waiting)
                    case messages.Hung(reason):
                        self._cluster.from_workers.worker_hung(clock.now(), worker, reason)
                        self._committer.changed()
        finally:
            if subscribers.get(worker) is subscriber:
                del subscribers[worker]
                if not subscribers:
                    del self._subscribers[worker.job]
                asyncio.get_running_loop().call_later(
                    _RECONNECT_TIMEOUT, self._report_if_gone, worker
                )

    def _refuse(self, worker: WorkerId, stream: MessageStream) -> None:
        """Tell a worker that it has been given up."""
        stream.send(_SUPERSEDED)
        self._cluster.from_workers.worker_refused(clock.now(), worker)
        self._committer.changed()

    def _report_if_gone(self, worker: WorkerId) -> None:
        """Report a worker as disconnected, unless it has reconnected.

        A script can die under a wrapper process that lives on, so the node agent sees no exit.
        """
        if worker not in self._subscribers.get(worker.job, ()):
            self._cluster.from_workers.worker_hung_up(clock.now(), worker)
            self._committer.changed()

    def _send_views(self, effects: Effects) -> None:
        """Send each subscribed worker its job's membership view, if the view has changed.

        This runs just after a commit, so no worker learns of a generation that is not stored.
        """
        jobs, self._newly_subscribed = self._newly_subscribed | effects.jobs.keys(), set()
        for job in jobs & self._subscribers.keys():
            view = self._cluster.view(job) if job in self._cluster.jobs else None
            for worker, subscriber in self._subscribers[job].items():
                if view is None or not self._cluster.find(worker):
                    self._refuse(worker, subscriber.stream)
                    subscriber.stream.close()
                elif (
                    update := messages.ViewUpdate(view, subscriber.last_serial)
                ) != subscriber.last_sent:
                    subscriber.last_sent = update
                    subscriber.stream.send(update)
