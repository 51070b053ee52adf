"""Noticing a worker that has frozen, in a job that gave a `round_timeout`."""

import asyncio
import time

from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects
from shoal.protocol.messages import HEARTBEAT_INTERVAL
from shoal.records.jobs import WorkerId
from shoal.util.units import format_duration

# For a pulse that is on its way, and for a worker to find a controller that has restarted.
_SPARE_BEATS = 2


class LivenessMonitor:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._silent_beats = {
            job.id_of(worker): 0
            for job in self._cluster.jobs.values()
            for worker in job.holding.values()
            if worker.presence.timeout is not None
        }
        committer.listeners.append(self._enrol)

    def heard(self, worker: WorkerId) -> None:
        if worker in self._silent_beats:
            self._silent_beats[worker] = 0

    async def listen_for_silence(self) -> None:
        # Beats are counted, as for nodes, so a controller that was itself paused blames nobody.
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            for worker, beats in list(self._silent_beats.items()):
                found = self._cluster.find(worker)
                if found is None or (timeout := found[1].presence.timeout) is None:
                    del self._silent_beats[worker]
                elif (beats + 1 - _SPARE_BEATS) * HEARTBEAT_INTERVAL < timeout:
                    self._silent_beats[worker] += 1
                else:
                    reason = f"gave no sign of life for round_timeout={format_duration(timeout)}"
                    self._cluster.worker_hung(time.time(), worker, reason)
                    self._committer.changed()

    def _enrol(self, effects: Effects) -> None:
        for (job, _), worker in effects.workers.items():
            if worker.presence.timeout is not None:
                self._silent_beats.setdefault(effects.jobs[job].id_of(worker), 0)
