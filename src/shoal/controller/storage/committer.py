"""Group commit of state changes: nothing is acted on or acknowledged until it is stored."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from shoal.backoff import ExponentialBackoff
from shoal.controller.storage.snapshot import load_snapshot, refresh_snapshot
from shoal.controller.storage.store import Store
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster, Effects, Job
from shoal.records.jobs import JobState
from shoal.util import clock

logger = logging.getLogger(__name__)

CANNOT_WRITE = (
    "the controller cannot write its database, so starts and endings wait for the disk, and jobs "
    "are shown as they were last stored. The controller's log says why."
)
_SNAPSHOT_REFRESH = 0.2
# The longest that a change for which nothing waits is held, so that it can share a commit.
_UNHURRIED_DELAY = 0.01


class Committer:
    """Commits the cluster's state changes to the database in batches.

    Changes that arrive together share one commit. After each commit, every function in `listeners`
    is called with what changed, and acts on it. While the database cannot be written, `cluster` is
    ahead of it and of what has been acted on, so clients are answered from `shown`.
    """

    def __init__(self, cluster: Cluster, store: Store) -> None:
        self.cluster = cluster
        self.store = store
        self.listeners: list[Callable[[Effects], None]] = []
        # Called with each batch of changes before it is stored, to complete its records.
        self.preparers: list[Callable[[Effects], None]] = []
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        self._uncommitted = Effects()
        self._waiters: list[asyncio.Future[None]] = []
        self._soon: asyncio.Handle | None = None
        self._later: asyncio.TimerHandle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._retry = ExponentialBackoff(initial=0.2, maximum=5.0)
        self._closed = False
        self.is_writable = True
        self._should_probe = False
        self._not_launched: dict[str, Job] = {}  # given resources by a commit that failed
        self._snapshot: Cluster | None = None
        self._refreshed_at = -math.inf

    @property
    def shown(self) -> Cluster:
        """The state to show clients: `cluster`, or a copy of what is stored while that lags."""
        if self.is_writable:
            return self.cluster
        if self._snapshot is None:
            self._snapshot = load_snapshot(self.store, self.cluster)
        elif time.monotonic() > self._refreshed_at + _SNAPSHOT_REFRESH:
            refresh_snapshot(self._snapshot, self.store, self.cluster)
        else:
            return self._snapshot
        self._refreshed_at = time.monotonic()
        return self._snapshot

    def changed(self, *, is_urgent: bool = True) -> None:
        """Schedule a commit. Call this after every change to `cluster`."""
        if self._soon is not None or self._closed:
            return
        if is_urgent:
            self._soon = self._loop.call_soon(self._flush)
        elif self._later is None:
            self._later = self._loop.call_later(_UNHURRIED_DELAY, self._flush)

    async def committed(self) -> None:
        """Wait until all changes so far are stored. Raises Unavailable if the write fails."""
        self.check()
        waiter = self._loop.create_future()
        self._waiters.append(waiter)
        self.changed()
        await waiter

    async def require_writable(self) -> None:
        """Try a write, and raise Unavailable if it fails.

        Call this before changing anything for a client: a change in memory cannot be taken back.
        """
        self._should_probe = True
        try:
            await self.committed()
        except Unavailable as error:
            raise Unavailable(
                f"{error}. Nothing was changed. Try again once the controller can write its "
                "database: until then, starts and endings wait for the disk."
            ) from None

    def check(self) -> None:
        """Raise the unexpected exception that stopped this committer, if there was one."""
        if self.failure.done():
            raise self.failure.result()

    def close(self) -> None:
        self._closed = True
        self._cancel_calls()

    def _cancel_calls(self) -> None:
        for handle in (self._soon, self._later, self._timer):
            if handle is not None:
                handle.cancel()
        self._soon = self._later = self._timer = None

    def _flush(self) -> None:
        self._cancel_calls()
        waiters, self._waiters = [waiter for waiter in self._waiters if not waiter.done()], []
        error: Exception | None
        try:
            error = self._commit_and_act()
        except Exception as bug:
            # The state in memory cannot be trusted. A new controller can start from the database.
            self.close()
            self.failure.set_result(error := bug)
        for waiter in waiters:
            if error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(error)

    def _commit_and_act(self) -> Unavailable | None:
        """Run the scheduler, commit the changes, and then call the listeners.

        If the database cannot be written, this schedules a retry and returns the error.
        """
        now = clock.now()
        should_probe, self._should_probe = self._should_probe or not self.is_writable, False
        try:
            if should_probe:
                self.store.probe()  # first, so that nothing is scheduled that could not start
            for job in self._not_launched.values():
                if job.state is JobState.RUNNING:
                    job.started_at = now  # waiting for the disk does not use up its time limit
            self._uncommitted.extend(self.cluster.advance(now))
            for prepare in self.preparers:
                prepare(self._uncommitted)
            if self._uncommitted.jobs:
                self.store.commit(self._uncommitted)
        except Unavailable as error:
            held = self._uncommitted.jobs.values()
            self._not_launched |= {job.id: job for job in held if job.started_at == now}
            if self.is_writable:
                logger.error("%s. Nothing starts or ends until it can be written.", error)
            self._timer = self._loop.call_later(self._retry.next_delay(), self._flush)
            self.is_writable = False
            return error
        if not self.is_writable:
            logger.warning("the job database can be written again")
        self.is_writable, self._snapshot = True, None
        self._not_launched.clear()
        self._retry.reset()
        effects, self._uncommitted = self._uncommitted, Effects()
        for listener in self.listeners:
            listener(effects)
        if (deadline := self.cluster.next_deadline()) < math.inf:
            self._timer = self._loop.call_later(deadline - clock.now(), self._flush)
        return None
