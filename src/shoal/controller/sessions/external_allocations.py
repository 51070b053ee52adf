"""Allocation of each worker's resources from an outside resource manager, such as Ray."""

import asyncio
import logging

from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.engines import ExternalAllocator
from shoal.lifecycle import Effects, Job, Worker
from shoal.scheduler import Allocation
from shoal.util import clock

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5


class ExternalAllocations:
    """Mirrors the scheduler's allocations in an outside resource manager, such as Ray.

    A worker starts only after that manager has also granted its resources.
    """

    def __init__(
        self, committer: Committer, node_tracker: NodeTracker, allocator: ExternalAllocator
    ) -> None:
        self._committer = committer
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._allocator = allocator
        self._requests: dict[tuple[str, int], tuple[str, asyncio.Task[None]]] = {}
        self._polled = asyncio.Event()

    async def start(self) -> None:
        """Take over the previous controller's allocations that are in use, and release the rest."""
        # An earlier controller's autoscaling request can be withdrawn only if this one repeats it.
        await self._allocator.request_nodes(self._cluster.scheduler.demand())
        await self._allocator.keep_only(kept := self._keys_in_use())
        for key in kept - self._keys_in_use():  # their workers ended meanwhile
            self._allocator.release(key)
        self._committer.listeners.append(self._on_commit)
        for job in self._cluster.jobs.values():
            for worker in job.holding.values():
                self._update(job, worker)

    async def poll_allocator(self) -> None:
        """Poll what other programs use on each node, and report demand for autoscaling."""
        while True:
            try:
                self._node_tracker.set_taken(await self._allocator.used_by_others())
                await self._allocator.request_nodes(self._cluster.scheduler.demand())
            except Exception as error:
                logger.warning("cannot learn what is free on the nodes: %s", error)
            self._polled.set()
            await asyncio.sleep(_POLL_INTERVAL)

    def _keys_in_use(self) -> set[str]:
        jobs = self._cluster.jobs.values()
        return {_key(w.allocation) for job in jobs for w in job.holding.values() if w.allocation}

    def _on_commit(self, effects: Effects) -> None:
        for (job, _), worker in effects.workers.items():
            self._update(effects.jobs[job], worker)

    def _update(self, job: Job, worker: Worker) -> None:
        """Release a worker's outdated external allocation, and request its current one."""
        slot_id, allocation = (job.id, worker.slot), worker.allocation
        if slot_id in self._requests and self._requests[slot_id][0] != (
            allocation and _key(allocation)
        ):
            key, task = self._requests.pop(slot_id)
            task.cancel()
            self._allocator.release(key)
        if allocation is not None and slot_id not in self._requests:
            task = asyncio.create_task(self._allocate(job, worker, allocation))
            self._requests[slot_id] = _key(allocation), task

    async def _allocate(self, job: Job, worker: Worker, allocation: Allocation) -> None:
        """Ask the external allocator for a worker's resources, and record its grant or refusal."""
        size = allocation.size_for(job.request)
        gpus = await self._allocator.allocate(_key(allocation), allocation.node, size)
        if gpus is None:
            # Wait for the next poll, or the scheduler would allocate the same busy resources again.
            self._polled.clear()
            await self._polled.wait()
        self._cluster.allocation_confirmed(clock.now(), worker.slot, allocation, gpus)
        self._committer.changed()


def _key(allocation: Allocation) -> str:
    """Return an allocation's name in the external allocator, which is the same after a restart."""
    return f"{allocation.job}-{allocation.serial}-{allocation.since:.6f}"
