"""The Ray engine, whose nodes are those of a Ray cluster."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.backoff import ExponentialBackoff
from shoal.engines import Declare
from shoal.engines.ray.actor import ENVIRONMENT, NodeActor
from shoal.engines.ray.allocator import LABEL, PlacementGroups
from shoal.engines.ray.connection import in_thread, join
from shoal.engines.ray.managed import NAME_LABEL
from shoal.engines.ray.placement_groups import resources_of
from shoal.engines.ray.watchdog import kill_if_frozen
from shoal.protocol.handshake import Contact
from shoal.records.nodes import NodeSpec, name_order

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 1.0
_LEAVE_TIMEOUT = 10.0


class RayEngine:
    """Tracks a Ray cluster's nodes, and runs an agent on each in a detached actor.

    An agent that dies is started again after `restart_delay` seconds, with exponential backoff.
    """

    def __init__(self, restart_delay: float) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self.allocator = PlacementGroups()
        self._restart_delay = restart_delay
        self._monitors: dict[str, asyncio.Task[None]] = {}
        self._actors: dict[str, Any] = {}
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    async def connect(cls, address: str, restart_delay: float) -> Self:
        await join(address)
        return cls(restart_delay)

    async def start(self, contact: Contact, secret: str, declare: Declare) -> None:
        self._contact, self._secret, self._declare = contact, secret, declare
        self.allocator.cluster = hashlib.sha256(secret.encode()).hexdigest()[:12]
        self._update_nodes(await in_thread(_live_nodes))
        self._watcher = asyncio.create_task(self._watch())

    def set_nodes(self, nodes: Sequence[NodeSpec]) -> None:
        if nodes:
            logger.warning("the config's [nodes] are ignored: with --ray, nodes come from Ray")

    async def stop(self) -> None:
        for task in [self._watcher, *self._monitors.values()]:
            if task is not None:
                task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.allocator.close(), 5)

    async def stop_agent(self, node: str) -> None:
        """End a node's actor. Ray counts a node with any actor as busy, even one without CPUs."""
        if (node_id := self._id_of(node)) is None:
            return
        self._monitors[node_id].cancel()
        if (actor := self._actors.pop(node_id, None)) is None:
            return
        with suppress(Exception):  # it may be frozen or dead, or of a release without `leave`
            await asyncio.wait_for(await in_thread(actor.leave.remote), _LEAVE_TIMEOUT)
        with suppress(Exception):  # this ends with the error that the actor has died
            await in_thread(lambda: ray.kill(actor))
            async with asyncio.timeout(_LEAVE_TIMEOUT):
                while True:
                    await (await in_thread(actor.__ray_ready__.remote))

    def start_agent(self, node: str) -> None:
        if (node_id := self._id_of(node)) is not None:
            self._monitors[node_id].cancel()
            self._monitors[node_id] = asyncio.create_task(self._monitor_agent(node_id, node))

    def _id_of(self, node: str) -> str | None:
        return next((id_ for id_, spec in self.allocator.nodes.items() if spec.name == node), None)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            try:
                if (nodes := await in_thread(_live_nodes)) != self.allocator.nodes:
                    self._update_nodes(nodes)
            except Exception as error:
                logger.warning("cannot follow Ray's nodes: %s", error)

    def _update_nodes(self, nodes: dict[str, NodeSpec]) -> None:
        self._declare(list(nodes.values()))
        self.allocator.nodes = nodes
        for node_id in self._monitors.keys() - nodes.keys():
            self._monitors.pop(node_id).cancel()
            self._actors.pop(node_id, None)
        for node_id in nodes.keys() - self._monitors.keys():
            monitor = self._monitor_agent(node_id, nodes[node_id].name)
            self._monitors[node_id] = asyncio.create_task(monitor)

    async def _monitor_agent(self, node_id: str, name: str) -> None:
        loop = asyncio.get_running_loop()
        backoff = ExponentialBackoff(self._restart_delay, max(60.0, self._restart_delay), jitter=0)
        while True:
            started = loop.time()
            try:
                await self._run_agent(node_id, name)
            except Exception as error:
                logger.warning("the agent of node %s is gone: %s", name, _cause(error))
            if loop.time() - started > backoff.maximum:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    async def _run_agent(self, node_id: str, name: str) -> None:
        """Start or find a node's agent, and wait until it dies. A frozen one is killed."""
        actor, call = await in_thread(lambda: self._serve(node_id, name))
        self._actors[node_id] = actor
        watchdog = asyncio.create_task(kill_if_frozen(actor))
        try:
            await call
        finally:
            watchdog.cancel()

    def _serve(self, node_id: str, name: str) -> tuple[Any, Any]:
        cluster = self.allocator.cluster
        actor: Any = ray.remote(NodeActor).options(
            name=f"{cluster}/{name}",
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            runtime_env={"env_vars": ENVIRONMENT},
        )
        handle = actor.remote(cluster, name, self._secret)
        return handle, handle.serve.remote(self._contact.host, self._contact.port)


def _live_nodes() -> dict[str, NodeSpec]:
    """Return Ray's live nodes that have CPUs, keyed by Ray's id, since host names can repeat."""
    live = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    # After a crash, a machine can be back under its name before Ray has declared it dead.
    by_name = {_name_of(node): node for node in sorted(live, key=lambda node: node["NodeID"])}
    return {
        node["NodeID"]: NodeSpec(
            name=name,
            resources=resources_of(node["Resources"]),
            label=node["Labels"].get(LABEL, ""),
            address=node["NodeManagerAddress"],
        )
        for name, node in sorted(by_name.items(), key=lambda item: name_order(item[0]))
    }


def _name_of(node: dict[str, Any]) -> str:
    if re.fullmatch(r"[A-Za-z0-9-]{1,63}", name := node["Labels"].get(NAME_LABEL, "")):
        return str(name)
    host = re.sub(r"[^A-Za-z0-9-]", "-", node["NodeManagerHostname"].partition(".")[0])
    return f"{host[:48]}-{node['NodeID'][:8]}"


def _cause(error: Exception) -> str:
    """Return the one line of a long Ray error that gives its cause, usually the last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if missing := next((line for line in lines if "ModuleNotFoundError" in line), None):
        return f"{missing}. Install shoal's dependencies in that node's Python."
    return lines[-1] if lines else type(error).__name__
