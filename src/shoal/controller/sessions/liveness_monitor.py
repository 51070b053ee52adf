"""Detection of frozen workers by their missed heartbeats, in jobs that set a `round_timeout`.

A worker that dies is noticed by `node/supervisor.py`, and a node that dies by `agents.py`.
"""

import asyncio

from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects
from shoal.protocol.messages import HEARTBEAT_INTERVAL
from shoal.records.jobs import WorkerId
from shoal.util import clock
from shoal.util.units import format_duration

# Extra intervals, for a heartbeat in transit and for reconnecting to a restarted controller.
_SPARE_HEARTBEATS = 2


class LivenessMonitor:
    """Reports a worker as hung when it sends nothing for longer than its `round_timeout`."""

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._missed_heartbeats = {
            job.id_of(worker): 0
            for job in self._cluster.jobs.values()
            for worker in job.holding.values()
            if worker.presence.timeout is not None
        }
        committer.listeners.append(self._register_workers)

    def record_heartbeat(self, worker: WorkerId) -> None:
        """Reset a worker's count of missed heartbeats, because a message came from it."""
        if worker in self._missed_heartbeats:
            self._missed_heartbeats[worker] = 0

    async def monitor_heartbeats(self) -> None:
        """Count missed heartbeats and report hung workers, until cancelled."""
        # Intervals are counted, not timed, so a controller that was itself paused blames no worker.
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            for worker, missed in list(self._missed_heartbeats.items()):
                found = self._cluster.find(worker)
                if found is None or (timeout := found[1].presence.timeout) is None:
                    del self._missed_heartbeats[worker]
                elif (missed + 1 - _SPARE_HEARTBEATS) * HEARTBEAT_INTERVAL < timeout:
                    self._missed_heartbeats[worker] += 1
                else:
                    reason = f"gave no sign of life for round_timeout={format_duration(timeout)}"
                    self._cluster.worker_hung(clock.now(), worker, reason)
                    self._committer.changed()

    def _register_workers(self, effects: Effects) -> None:
        """Start monitoring the workers in a commit that have a timeout."""
        for (job, _), worker in effects.workers.items():
            if worker.presence.timeout is not None:
                self._missed_heartbeats.setdefault(effects.jobs[job].id_of(worker), 0)
