"""Deletion of jobs that ended long ago, from the database and from the nodes' disks."""

import asyncio
import logging
import math
from contextlib import suppress

from shoal.controller.sessions.agents import AgentSessions
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore
from shoal.controller.storage.store import Store
from shoal.errors import Unavailable
from shoal.util import clock
from shoal.util.units import counted, format_duration

logger = logging.getLogger(__name__)

_MAX_INTERVAL = 600.0
_BATCH = 200  # jobs in one transaction, during which the controller answers nobody


class Retention:
    """A background task that deletes ended jobs once they are older than the retention period."""

    def __init__(
        self,
        store: Store,
        agents: AgentSessions,
        bundles: BundleStore,
        checkpoints: CheckpointStore,
    ) -> None:
        self._store, self._agents, self._bundles = store, agents, bundles
        self._checkpoints = checkpoints
        self._seconds = math.inf
        self._changed = asyncio.Event()

    def keep_for(self, seconds: float) -> None:
        """Set the retention period, and check for expired jobs at once."""
        self._seconds = seconds
        self._changed.set()

    async def enforce(self) -> None:
        """Delete expired jobs and stale uploads periodically, until cancelled."""
        while True:
            self._changed.clear()
            try:
                await self._delete_expired()
            except (OSError, Unavailable) as error:
                logger.warning("old jobs could not be deleted: %s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._seconds / 10, _MAX_INTERVAL)):
                    await self._changed.wait()

    async def _delete_expired(self) -> None:
        deleted = 0
        while count := self._store.delete_jobs(clock.now() - self._seconds, _BATCH):
            deleted, age = deleted + count, self._seconds
            await asyncio.sleep(0.01)
        if deleted:
            self._checkpoints.delete_expired()
            self._agents.broadcast_deletions()
            jobs = counted(deleted, "job")
            logger.info("deleted %s that ended over %s ago", jobs, format_duration(age))
        self._bundles.delete_stale_uploads()
