"""Booking each worker's room with the engine's landlord, before the worker starts."""

import asyncio
import logging
import time
from collections import Counter

from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.engines import Demand, ExternalAllocator
from shoal.lifecycle import Effects, Job, Worker
from shoal.resources import Resources
from shoal.scheduler import Allocation

logger = logging.getLogger(__name__)

_LOOK_INTERVAL = 0.5


class ExternalAllocations:
    def __init__(
        self, committer: Committer, node_tracker: NodeTracker, allocator: ExternalAllocator
    ) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._allocator = allocator
        self._booked: dict[tuple[str, int], tuple[str, asyncio.Task[None]]] = {}
        self._looked = asyncio.Event()

    async def start(self) -> None:
        # An earlier controller's request is withdrawn only if this one has made it too.
        await self._allocator.want(self._demand())
        await self._allocator.keep_only(kept := self._held())
        for key in kept - self._held():  # their workers ended meanwhile
            self._allocator.release(key)
        self._committer.listeners.append(self._follow)
        for job in self._cluster.jobs.values():
            for worker in job.holding.values():
                self._update(job, worker)

    async def keep_in_touch(self) -> None:
        while True:
            try:
                self._node_tracker.set_taken(await self._allocator.taken())
                await self._allocator.want(self._demand())
            except Exception as error:
                logger.warning("cannot learn what is free on the nodes: %s", error)
            self._looked.set()
            await asyncio.sleep(_LOOK_INTERVAL)

    def _held(self) -> set[str]:
        jobs = self._cluster.jobs.values()
        return {_key(w.allocation) for job in jobs for w in job.holding.values() if w.allocation}

    def _follow(self, effects: Effects) -> None:
        for (job, _), worker in effects.workers.items():
            self._update(effects.jobs[job], worker)

    def _update(self, job: Job, worker: Worker) -> None:
        place, allocation = (job.id, worker.slot), worker.allocation
        if place in self._booked and self._booked[place][0] != (allocation and _key(allocation)):
            key, booking = self._booked.pop(place)
            booking.cancel()
            self._allocator.release(key)
        if allocation is not None and place not in self._booked:
            booking = asyncio.create_task(self._book(job, worker, allocation))
            self._booked[place] = _key(allocation), booking

    async def _book(self, job: Job, worker: Worker, allocation: Allocation) -> None:
        gpus = await self._allocator.allocate(_key(allocation), allocation.node, job.spec.resources)
        if gpus is None:
            # Or the scheduler would offer the same room again, not knowing who has it.
            self._looked.clear()
            await self._looked.wait()
        self._cluster.allocation_confirmed(time.time(), worker.slot, allocation, gpus)
        self._committer.changed()

    def _demand(self) -> Demand:
        """While anything waits: all workers, since the autoscaler counts those that run as well."""
        demand: Counter[tuple[Resources, str]] = Counter()
        if waiting := self._cluster.scheduler.waiting():
            running = [(job.request, len(job.holding)) for job in self._cluster.jobs.values()]
            for request, count in waiting + running:
                demand[request.resources, request.label] += count
        return demand


def _key(allocation: Allocation) -> str:
    return f"{allocation.job}-{allocation.serial}-{allocation.since:.6f}"
