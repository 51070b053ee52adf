"""The history of each queue's use and guarantee, for the last week."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from shoal.controller.storage.committer import Committer
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private
from shoal.util import clock
from shoal.util.step_function import StepFunction

logger = logging.getLogger(__name__)

KEPT_SECONDS = 7 * 86400
MAX_POINTS = 1000
# Up to each age, the length of the periods whose means replace a full history: about 600 in all.
_RESOLUTIONS = ((KEPT_SECONDS, 3600), (86400, 600), (6 * 3600, 180), (3600, 30), (600, 10))
_SAMPLE_INTERVAL = 1.0
_SAVE_INTERVAL = 60.0
_CPU_SHARE = 0.002  # a large cluster is sampled less often, to stay within this


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class ShareHistory(Struct, frozen=True):
    """A queue's fractions of the nodes with one label, over the controller's time."""

    queue: str = field(name="queue")
    label: str = field(name="label")
    used: StepFunction = field(name="used", default_factory=StepFunction)
    guaranteed: StepFunction = field(name="guaranteed", default_factory=StepFunction)


class _Saved(Struct, frozen=True):
    version: Literal[1] = field(name="version")
    at: float = field(name="at")
    shares: list[ShareHistory] = field(name="shares")


class QueueHistory:
    """A background task that notes each queue's share whenever the cluster has changed.

    It is saved beside the job database, since no job depends on it and it may be lost.
    """

    def __init__(self, committer: Committer, path: Path) -> None:
        self._committer, self._path = committer, path
        self._shares = {(share.label, share.queue): share for share in _load(path)}
        self._changed = asyncio.Event()
        committer.listeners.append(lambda _: self._changed.set())

    def of(self, label: str, queue: str) -> ShareHistory:
        return self._shares.get((label, queue)) or ShareHistory(queue, label)

    async def record(self) -> None:
        """Sample and save the shares, until cancelled."""
        save_at = clock.now() + _SAVE_INTERVAL
        while True:
            self._changed.clear()
            began = time.thread_time()
            self._sample(clock.now())
            if clock.now() >= save_at:
                self.save()
                save_at = clock.now() + _SAVE_INTERVAL
            cost = time.thread_time() - began
            await asyncio.sleep(min(max(_SAMPLE_INTERVAL, cost / _CPU_SHARE), _SAVE_INTERVAL))
            with suppress(TimeoutError):
                async with asyncio.timeout(save_at - clock.now()):
                    await self._changed.wait()

    def save(self) -> None:
        with suppress(OSError):  # the database reports a full disk
            write_private(self._path, encode(_Saved(1, clock.now(), list(self._shares.values()))))

    def _sample(self, now: float) -> None:
        scheduler, now = self._committer.shown.scheduler, round(now, 1)
        queues = {
            (label, queue.name): queue
            for label in scheduler.labels()
            for queue in scheduler.queues(label)
        }
        self._shares = {key: self.of(*key) for key in queues}
        for key, queue in queues.items():
            extend(self._shares[key].used, now, round(queue.used, 4))
            extend(self._shares[key].guaranteed, now, round(queue.guaranteed, 4))


def extend(history: StepFunction, now: float, value: float) -> None:
    """Add a value to a history. A full one is thinned, the more so the older its points are."""
    history.set(now, value)
    if len(history.times) > MAX_POINTS:
        edges: list[float] = []
        for (age, period), (younger, _) in zip(
            _RESOLUTIONS, [*_RESOLUTIONS[1:], (0, 0)], strict=True
        ):
            # Whole multiples, so that thinning again does not smear what is already thin.
            edges += range(math.ceil((now - age) / period) * period, int(now - younger), period)
        thinned = history.averaged(edges)
        history.times, history.values = thinned.times, thinned.values


def _load(path: Path) -> list[ShareHistory]:
    """Return the saved histories, which are unknown from the time of their saving."""
    try:
        saved = decode(path.read_bytes(), _Saved)
        functions = [each for share in saved.shares for each in (share.used, share.guaranteed)]
        if any(len(each.times) != len(each.values) for each in functions):
            raise ValueError("its times and values differ in number")
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        logger.warning("the queues' history begins anew, since %s cannot be read: %s", path, error)
        return []
    for function in functions:
        function.set(saved.at, None)
    return saved.shares
