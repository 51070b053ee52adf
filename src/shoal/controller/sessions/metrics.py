"""The controller's side of its connections to processes that log metrics."""

import asyncio
from collections import deque

from shoal.controller.storage.committer import Committer
from shoal.controller.storage.metrics import Report
from shoal.errors import Unavailable
from shoal.protocol import messages
from shoal.protocol.framing import expect
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId
from shoal.records.metrics import MAX_NAMES
from shoal.util import clock

# Reports that arrive within this many seconds share a transaction.
_WRITE_DELAY = 0.02
# The controller's other work waits for a transaction, so one takes no further report past this.
_POINTS_PER_WRITE = 5000


class MetricSessions:
    """Stores processes' reports, and then acknowledges them.

    A process sends its next report only after that, so a busy controller gets fewer, thinner ones.
    """

    def __init__(self, committer: Committer) -> None:
        self._cluster, self._store = committer.cluster, committer.store
        self._waiting: deque[tuple[Report, int, asyncio.Future[list[str]]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def serve(
        self, worker: WorkerId, message: messages.MetricsReport, stream: MessageStream
    ) -> None:
        """Handle one process's reports until it disconnects, or the database cannot be written."""
        while self._is_latest_attempt(worker):
            now = clock.now() + clock.offset()
            report = Report(
                worker.job, worker.slot, message.rank, message.process, now, message.logged
            )
            stored: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
            self._waiting.append((report, sum(len(each.points) for each in message.logged), stored))
            self._write_soon()
            if left_out := await stored:
                reason = f"a job may log {MAX_NAMES} names, so {left_out[0]!r} is left out."
                stream.send(messages.Failed(reason))
            else:
                stream.send(messages.Accepted())
            message = expect((await stream.receive())[0], messages.MetricsReport)
        stream.send(messages.Refused("this worker has been replaced"))

    def _is_latest_attempt(self, worker: WorkerId) -> bool:
        """Return whether no successor has started. A report may come after its worker's end."""
        job = self._cluster.jobs.get(worker.job) or self._store.job(worker.job)
        if job is None:
            return False
        latest = job.workers.get(worker.slot)
        return latest is not None and latest.attempt == worker.attempt

    def _write_soon(self) -> None:
        if self._timer is None and self._waiting:
            self._timer = asyncio.get_running_loop().call_later(_WRITE_DELAY, self._write)

    def _write(self) -> None:
        self._timer, room = None, _POINTS_PER_WRITE
        taken: dict[asyncio.Future[list[str]], Report] = {}
        while self._waiting and room > 0:
            report, size, stored = self._waiting.popleft()
            if not stored.cancelled():  # as all are when the controller stops
                taken[stored] = report
                room -= size
        self._write_soon()
        try:
            results = self._store.add_metrics(taken.values()) if taken else []
        except Unavailable as error:
            for stored in taken:
                stored.set_exception(error)
        else:
            for stored, left_out in zip(taken, results, strict=True):
                stored.set_result(left_out)
