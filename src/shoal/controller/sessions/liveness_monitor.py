"""Detection of workers that are frozen or hold up their job's training, by their heartbeats.

Such a worker is named in the job's status, and is ended only if the job sets a `round_timeout`.
A worker that dies is noticed by `node/supervisor.py`, and a node that dies by `agents.py`.
"""

import asyncio
import logging

from shoal.controller.sessions.stall_detector import StallDetector
from shoal.controller.storage.committer import Committer
from shoal.lifecycle import Effects, Job
from shoal.protocol.messages import HEARTBEAT_INTERVAL
from shoal.records.jobs import WorkerId
from shoal.util import clock
from shoal.util.units import format_duration

logger = logging.getLogger(__name__)

# Extra intervals, for a heartbeat in transit and for reconnecting to a restarted controller.
_SPARE_HEARTBEATS = 2


class LivenessMonitor:
    """Keeps each job's `stall` up to date, and ends workers silent for their `round_timeout`."""

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._missed_heartbeats = {
            job.id_of(worker): 0
            for job in self._cluster.jobs.values()
            for worker in job.holding.values()
            if worker.presence.timeout is not None
        }
        self._stall_detectors: dict[str, StallDetector] = {}  # by job
        committer.listeners.append(self._register_workers)

    def record_heartbeat(self, worker: WorkerId) -> None:
        """Reset a worker's count of missed heartbeats, because a message came from it."""
        if worker in self._missed_heartbeats:
            self._missed_heartbeats[worker] = 0

    def record_activity(self, worker: WorkerId, is_waiting: bool) -> None:
        """Record a heartbeat that says whether the worker waits for others."""
        if (found := self._cluster.find(worker)) and _is_training(found[0]):
            if worker.job not in self._stall_detectors:
                self._stall_detectors[worker.job] = StallDetector(found[0], clock.now())
            self._stall_detectors[worker.job].record_heartbeat(worker, is_waiting)

    async def monitor_heartbeats(self) -> None:
        """Count missed heartbeats and report hung workers, until cancelled."""
        # Intervals are counted, not timed, so a controller that was itself paused blames no worker.
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            self._update_stalls()
            for worker, missed in list(self._missed_heartbeats.items()):
                found = self._cluster.find(worker)
                if found is None or (timeout := found[1].presence.timeout) is None:
                    del self._missed_heartbeats[worker]
                elif (missed + 1 - _SPARE_HEARTBEATS) * HEARTBEAT_INTERVAL < timeout:
                    self._missed_heartbeats[worker] += 1
                else:
                    reason = f"gave no sign of life for round_timeout={format_duration(timeout)}"
                    self._cluster.from_workers.worker_hung(clock.now(), worker, reason)
                    self._committer.changed()

    def _update_stalls(self) -> None:
        for job_id, detector in self._stall_detectors.items():
            if job := self._cluster.jobs.get(job_id):
                earlier, job.stall = job.stall, detector.check(job, clock.now())
                if job.stall and job.stall != earlier:
                    slots = ", ".join(map(str, job.stall.workers))
                    plural = "s" * (len(job.stall.workers) > 1)
                    logger.info("job %s is held up by worker%s %s", job_id, plural, slots)

    def _register_workers(self, effects: Effects) -> None:
        """Start monitoring workers that have a timeout, and forget jobs that stopped training."""
        for changed in effects.jobs.values():
            if changed.id in self._stall_detectors and not _is_training(changed):
                changed.stall = None
                del self._stall_detectors[changed.id]
        for (job, _), worker in effects.workers.items():
            if worker.presence.timeout is not None:
                self._missed_heartbeats.setdefault(effects.jobs[job].id_of(worker), 0)


def _is_training(job: Job) -> bool:
    return job.group.is_open and bool(job.holding) and job.teardown is None
