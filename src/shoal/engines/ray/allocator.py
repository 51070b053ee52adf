"""Allocation of workers' resources in Ray, and requests to Ray's autoscaler."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.autoscaler._private.commands import request_resources as request_unchecked
from ray.autoscaler.sdk import request_resources
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.engines import Demand
from shoal.engines.ray.connection import in_thread
from shoal.engines.ray.placement_groups import (
    WorkerPlacementGroup,
    bundle_of,
    create_group,
    is_granted,
    remove_groups,
    resources_of,
)
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources

logger = logging.getLogger(__name__)

LABEL = "shoal/label"
_RECHECK_DELAY = 0.2
_GPU_QUERY_TIMEOUT = 60.0
_MAX_CONCURRENT_CALLS = 16
_MAX_BUNDLES = 10_000


class PlacementGroups:
    """Reserves each worker's resources in Ray, so that other Ray programs cannot use them.

    Each worker gets one placement group. `nodes` has the live nodes by their Ray id.
    """

    def __init__(self) -> None:
        self.cluster = ""
        self.nodes: dict[str, NodeSpec] = {}
        self._groups: dict[str, asyncio.Future[WorkerPlacementGroup | None]] = {}
        self._removals: set[asyncio.Task[None]] = set()
        # Ray's account of what is free lags, and may still show groups that we have removed.
        self._removed: deque[tuple[str, Resources]] = deque(maxlen=10_000)
        self._calls = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._demand: Demand | None = {}  # None if Ray may have missed the last request
        self._taken: dict[str, Resources] = {}

    async def allocate(self, key: str, node: str, resources: Resources) -> tuple[str, ...] | None:
        if key not in self._groups:
            self._groups[key] = asyncio.create_task(self._create(key, node, resources))
        if (allocation := await asyncio.shield(self._groups[key])) is None:
            return None
        try:
            granted = None
            while granted is None:
                async with self._calls:
                    granted = await in_thread(lambda: is_granted(allocation.group))
            if not granted:
                return None
            return await _gpus_in(allocation.group, resources.gpus) if resources.gpus else ()
        except Exception as error:  # Ray raises plain exceptions for a group that is gone
            logger.warning("cannot reserve resources on %s in Ray: %s", node, error or "no answer")
            return None

    def release(self, key: str) -> None:
        if creation := self._groups.pop(key, None):
            removal = asyncio.create_task(self._remove(creation))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    async def keep_only(self, keys: Collection[str]) -> None:
        kept = await in_thread(lambda: remove_groups(f"{self.cluster}/", keys))
        for key, allocation in kept.items():
            self._groups[key] = asyncio.Future()
            self._groups[key].set_result(allocation)

    async def used_by_others(self) -> Mapping[str, Resources]:
        taken = await self._read_taken()
        if not all(
            used.fits_in(self._taken.get(name, Resources())) for name, used in taken.items()
        ):
            # A group of ours that Ray is halfway through granting looks like another's.
            await asyncio.sleep(_RECHECK_DELAY)
            taken = {
                name: Resources(*map(min, used, taken.get(name, used)))
                for name, used in (await self._read_taken()).items()
            }
        self._taken = taken
        return taken

    async def request_nodes(self, demand: Demand) -> None:
        # Ray keeps one request for the whole cluster, so another program's stays while it can.
        if demand == self._demand:
            return
        self._demand = None
        each = (kind for kind, count in demand.items() for _ in range(count))
        workers = list(itertools.islice(each, _MAX_BUNDLES))
        bundles = [bundle_of(resources) for resources, _ in workers]
        selectors = [{LABEL: label} if label else {} for _, label in workers]
        try:
            await in_thread(lambda: request_resources(None, bundles, selectors))
        except TypeError:  # older Rays refuse a fraction here, though their autoscaler takes one
            await in_thread(lambda: request_unchecked(None, bundles, selectors))
        except ValueError:  # a label that Ray cannot spell, and so has on no node of its own
            await in_thread(lambda: request_resources(None, bundles))
        self._demand = demand

    async def close(self) -> None:
        await asyncio.gather(self.request_nodes({}), *self._removals)

    async def _read_taken(self) -> dict[str, Resources]:
        """Return the resources that other Ray programs use, by node name.

        Ray lists each placement group as resources of its own, so one reading tells ours from
        theirs.
        """
        available = await in_thread(available_resources_per_node)
        under_way: list[asyncio.Future[Any]] = [*self._groups.values(), *self._removals]
        if under_way:
            await asyncio.wait(under_way)
        allocations = (creation.result() for creation in self._groups.values() if creation.done())
        ours = dict(self._removed) | {
            allocation.group.id.hex(): allocation.size for allocation in allocations if allocation
        }
        taken = {}
        for node_id in self.nodes.keys() & available.keys():
            amounts, node = available[node_id], self.nodes[node_id]
            used = node.resources.minus(resources_of(amounts))
            for group_id in ours.keys() & {name.rpartition("_")[2] for name in amounts}:
                used = used.minus(ours[group_id])
            taken[node.name] = used.at_least_zero()
        return taken

    async def _create(
        self, key: str, node: str, resources: Resources
    ) -> WorkerPlacementGroup | None:
        node_id = next((id_ for id_, spec in self.nodes.items() if spec.name == node), None)
        if node_id is None:
            return None
        name = f"{self.cluster}/{node}/{key}"
        try:
            async with self._calls:
                return await in_thread(lambda: create_group(name, node_id, resources))
        except Exception as error:
            logger.warning("cannot reserve resources on %s in Ray: %s", node, error)
            return None

    async def _remove(self, creation: asyncio.Future[WorkerPlacementGroup | None]) -> None:
        if (allocation := await creation) is not None:
            self._removed.append((allocation.group.id.hex(), allocation.size))
            try:
                async with self._calls:
                    await in_thread(lambda: ray.util.remove_placement_group(allocation.group))
            except Exception as error:
                logger.warning("cannot release resources to Ray: %s", error)


async def _gpus_in(group: PlacementGroup, count: int) -> tuple[str, ...]:
    """Return the ids of a placement group's GPUs. Ray tells them only to a task inside it."""
    inside = PlacementGroupSchedulingStrategy(group)
    ask: Any = ray.remote(_own_gpus).options(num_cpus=0, num_gpus=count, scheduling_strategy=inside)
    return tuple(await asyncio.wait_for(await in_thread(ask.remote), _GPU_QUERY_TIMEOUT))


def _own_gpus() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]
