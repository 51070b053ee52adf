"""The controller's side of the conversation with workers that use `iterate` or `world`."""

import asyncio
import time
from dataclasses import dataclass

from shoal.controller.sessions.liveness_monitor import LivenessMonitor
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore, send_file
from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects
from shoal.protocol import messages
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId

_SUPERSEDED = messages.Refused("the controller has given this worker up")
# A worker that has only lost its connection is back well within this many seconds.
_RETURN_PATIENCE = 3.0


@dataclass
class _Subscriber:
    stream: MessageStream
    heard: int = 0
    told: messages.ViewUpdate | None = None


class WorkerSessions:
    def __init__(
        self,
        committer: Committer,
        checkpoints: CheckpointStore,
        bundles: BundleStore,
        pulses: LivenessMonitor,
    ) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._checkpoints = checkpoints
        self._bundles = bundles
        self._pulses = pulses
        self._followers: dict[str, dict[WorkerId, _Subscriber]] = {}
        self._newly_followed: set[str] = set()
        committer.listeners.append(self._announce)

    async def serve(self, worker: WorkerId, stream: MessageStream) -> None:
        message, _ = await stream.receive()
        if not self._cluster.find(worker):
            stream.send(_SUPERSEDED)
            return
        match message:
            case messages.Subscribe():
                await self._follow(worker, stream)
            case messages.PutCheckpoint():
                await self._checkpoints.receive(worker, message, stream)
            case messages.GetCheckpoint(call):
                await self._checkpoints.send(worker, call, stream)
            case messages.GetBundle():
                await send_file(self._bundles.of(worker.job), stream)
            case messages.Fatal(reason, traceback):
                self._cluster.worker_gave_up(time.time(), worker, reason, traceback)
                await self._committer.committed()
                stream.send(messages.Accepted())

    async def _follow(self, worker: WorkerId, stream: MessageStream) -> None:
        followers = self._followers.setdefault(worker.job, {})
        if worker in followers:
            reason = "another process of this worker already uses shoal's training or collectives"
            followers[worker].stream.send(messages.Refused(reason))
        follower = followers[worker] = _Subscriber(stream)
        self._newly_followed.add(worker.job)
        self._committer.changed()
        try:
            while True:
                message, _ = await stream.receive()
                self._pulses.heard(worker)
                match message:
                    case messages.PresenceReport(serial, presence):
                        follower.heard = serial
                        self._cluster.worker_present(time.time(), worker, presence)
                        self._committer.changed()
                    case messages.ProgressReport(progress):
                        self._cluster.worker_advanced(worker, progress)
                    case messages.Hung(reason):
                        self._cluster.worker_hung(time.time(), worker, reason)
                        self._committer.changed()
        finally:
            if followers.get(worker) is follower:
                del followers[worker]
                if not followers:
                    del self._followers[worker.job]
                asyncio.get_running_loop().call_later(_RETURN_PATIENCE, self._miss, worker)

    def _miss(self, worker: WorkerId) -> None:
        """A script can die under a wrapper that lives on, and then its agent sees nothing."""
        if worker not in self._followers.get(worker.job, ()):
            self._cluster.worker_hung_up(time.time(), worker)
            self._committer.changed()

    def _announce(self, effects: Effects) -> None:
        """Runs just after a commit, so nobody hears of a generation that is not stored."""
        jobs, self._newly_followed = self._newly_followed | effects.jobs.keys(), set()
        for job in jobs & self._followers.keys():
            view = self._cluster.view(job) if job in self._cluster.jobs else None
            for worker, follower in self._followers[job].items():
                if view is None or not self._cluster.find(worker):
                    follower.stream.send(_SUPERSEDED)
                    follower.stream.close()
                elif (announcement := messages.ViewUpdate(view, follower.heard)) != follower.told:
                    follower.told = announcement
                    follower.stream.send(announcement)
