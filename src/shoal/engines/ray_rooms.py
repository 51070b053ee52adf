"""Ray as a `Landlord`: a placement group for each worker, and requests to the autoscaler.

A group is detached, so that it outlasts the controller as its worker does, and is named
CLUSTER/NODE/KEY, so that the next controller finds it.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.autoscaler.sdk import request_resources
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.engines import Demand
from shoal.engines.ray_connection import in_thread
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources

logger = logging.getLogger(__name__)

LABEL = "shoal/label"
# A group has no place in Ray's line, so one that is not granted at once may never be.
_BOOKING_PATIENCE = 3
_GPU_PATIENCE = 60.0
_MOST_CALLS = 16
_MOST_BUNDLES = 10_000


def resources_of(amounts: Mapping[str, float], suffix: str = "") -> Resources:
    cpus, memory, gpus = (amounts.get(name + suffix, 0) for name in ("CPU", "memory", "GPU"))
    return Resources.of(cpus, int(memory), int(gpus))


def remove_groups(prefix: str, keep: Collection[str] = ()) -> None:
    for group in ray.util.placement_group_table().values():
        name = group["name"]
        is_ours = name.startswith(prefix) and group["state"] != "REMOVED"
        if is_ours and name.rpartition("/")[2] not in keep:
            with suppress(ValueError):  # it has just been removed
                ray.util.remove_placement_group(ray.util.get_placement_group(name))


class RayRooms:
    """`nodes` has the live nodes by their Ray id."""

    def __init__(self) -> None:
        self.cluster = ""
        self.nodes: dict[str, NodeSpec] = {}
        self._groups: dict[str, asyncio.Task[PlacementGroup | None]] = {}
        self._removals: set[asyncio.Task[None]] = set()
        # Ray's account of what is free lags, and may still show groups that we have removed.
        self._removed: deque[str] = deque(maxlen=10_000)
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._demand: Demand = {}

    async def book(self, key: str, node: str, resources: Resources) -> tuple[str, ...] | None:
        if key not in self._groups:
            self._groups[key] = asyncio.create_task(self._create(key, node, resources))
        if (group := await asyncio.shield(self._groups[key])) is None:
            return None
        try:
            async with self._calls:
                if not await in_thread(lambda: group.wait(_BOOKING_PATIENCE)):
                    return None
            return await _gpus_in(group, resources.gpus) if resources.gpus else ()
        except Exception as error:  # Ray raises plain exceptions for a group that is gone
            logger.warning("cannot reserve room on %s in Ray: %s", node, error or "no answer")
            return None

    def release(self, key: str) -> None:
        if creation := self._groups.pop(key, None):
            removal = asyncio.create_task(self._remove(creation))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    async def keep_only(self, keys: Collection[str]) -> None:
        await in_thread(lambda: remove_groups(f"{self.cluster}/", keys))

    async def taken(self) -> Mapping[str, Resources]:
        """A group shows as resources of its own, so one reading tells ours from the others'."""
        available = await in_thread(available_resources_per_node)
        await asyncio.gather(*map(asyncio.shield, [*self._groups.values(), *self._removals]))
        groups = (task.result() for task in self._groups.values() if task.done())
        ours = {*self._removed, *(group.id.hex() for group in groups if group)}
        taken = {}
        for node_id in self.nodes.keys() & available.keys():
            amounts, node = available[node_id], self.nodes[node_id]
            used = node.resources.minus(resources_of(amounts))
            for group_id in ours.intersection(name.rpartition("_")[2] for name in amounts):
                used = used.minus(resources_of(amounts, f"_group_{group_id}"))
            taken[node.name] = Resources(*(max(0, amount) for amount in used))
        return taken

    async def want(self, demand: Demand) -> None:
        # Ray keeps one request for the whole cluster, so another program's stays while it can.
        if demand == self._demand:
            return
        self._demand = demand
        each = (kind for kind, count in demand.items() for _ in range(count))
        workers = list(itertools.islice(each, _MOST_BUNDLES))
        bundles = [_bundle(resources) for resources, _ in workers]
        selectors = [{LABEL: label} if label else {} for _, label in workers]
        try:
            await in_thread(lambda: request_resources(None, bundles, selectors))
        except ValueError:  # a label that Ray cannot spell, and so has on no node of its own
            await in_thread(lambda: request_resources(None, bundles))

    async def close(self) -> None:
        await asyncio.gather(self.want({}), *self._removals)

    async def _create(self, key: str, node: str, resources: Resources) -> PlacementGroup | None:
        node_id = next((id_ for id_, spec in self.nodes.items() if spec.name == node), None)
        name = f"{self.cluster}/{node}/{key}"

        def create() -> PlacementGroup:
            with suppress(ValueError):
                return ray.util.get_placement_group(name)
            return ray.util.placement_group(
                [_bundle(resources)],
                name=name,
                lifetime="detached",
                bundle_label_selector=[{"ray.io/node-id": str(node_id)}],
            )

        try:
            async with self._calls:
                return await in_thread(create) if node_id else None
        except Exception as error:
            logger.warning("cannot reserve room on %s in Ray: %s", node, error)
            return None

    async def _remove(self, creation: asyncio.Task[PlacementGroup | None]) -> None:
        if (group := await creation) is not None:
            self._removed.append(group.id.hex())
            try:
                async with self._calls:
                    await in_thread(lambda: ray.util.remove_placement_group(group))
            except Exception as error:
                logger.warning("cannot give room back to Ray: %s", error)


def _bundle(resources: Resources) -> dict[str, float]:
    amounts = {"CPU": resources.cpus, "memory": resources.memory, "GPU": resources.gpus}
    return {name: amount for name, amount in amounts.items() if amount}


async def _gpus_in(group: PlacementGroup, count: int) -> tuple[str, ...]:
    """A group holds particular GPUs, and only a task inside it is told which."""
    inside = PlacementGroupSchedulingStrategy(group)
    ask: Any = ray.remote(_own_gpus).options(num_cpus=0, num_gpus=count, scheduling_strategy=inside)
    return tuple(await asyncio.wait_for(await in_thread(ask.remote), _GPU_PATIENCE))


def _own_gpus() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]
