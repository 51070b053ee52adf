"""The stopping of agents that have nothing to do, so that an autoscaler can remove their nodes."""

import asyncio
import logging
from contextlib import suppress
from typing import Protocol, runtime_checkable

from shoal.controller.sessions.node_tracker import NodeTracker, TrackedNode
from shoal.controller.storage.committer import Committer
from shoal.resources import Resources

logger = logging.getLogger(__name__)

IDLE_SECONDS = 30.0
_RETURN_SECONDS = 60.0  # an agent's start may wait for its runtime environment
_INTERVAL = 0.25


@runtime_checkable
class StopsAgents(Protocol):
    """An engine on which a running agent makes its node count as busy."""

    async def stop_agent(self, node: str) -> None:
        """Stop a node's agent until `start_agent`, and return once it is gone."""

    def start_agent(self, node: str) -> None: ...


class IdleAgents:
    """Stops the agent of a node that has long been empty, and starts it again when it is needed.

    Meanwhile the node stays up for the scheduler. A worker or a reader of logs brings it back.
    """

    def __init__(
        self, committer: Committer, node_tracker: NodeTracker, engine: StopsAgents
    ) -> None:
        self._committer, self._node_tracker, self._engine = committer, node_tracker, engine

    async def run(self) -> None:
        """Watch the nodes until cancelled."""
        idle_for: dict[str, float] = {}
        async with asyncio.TaskGroup() as absences:
            while True:
                await asyncio.sleep(_INTERVAL)
                idle_for = {
                    name: idle_for.get(name, 0) + _INTERVAL
                    for name, node in self._node_tracker.nodes.items()
                    if node.agent is not None and not self._is_needed(node)
                }
                for name, node in self._node_tracker.nodes.items():
                    node.was_read &= node.agent is None
                    # A node may take its reports along, so they must be on disk here first.
                    if idle_for.get(name, 0) >= IDLE_SECONDS and self._committer.is_writable:
                        self._node_tracker.dismiss(node)
                        absences.create_task(self._keep_away(node))

    def _is_needed(self, node: TrackedNode) -> bool:
        held = self._committer.cluster.scheduler.held_on(node.spec.name)
        return node.was_read or held != Resources()

    async def _keep_away(self, node: TrackedNode) -> None:
        """Stop a dismissed agent, and start another once the node is needed."""
        name = node.spec.name
        logger.info("node %s is idle, so the autoscaler may remove it, and its logs with it", name)
        await self._engine.stop_agent(name)
        node.is_dismissing = False
        while node.is_idle and not self._is_needed(node):
            await asyncio.sleep(_INTERVAL)
        self._engine.start_agent(name)
        # Intervals are counted, not timed, so a controller that was itself paused loses no node.
        for _ in range(round(_RETURN_SECONDS / _INTERVAL)):
            if not node.is_declared:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(node.settled.wait(), _INTERVAL)
                return
        if node.is_idle:
            self._node_tracker.mark_lost(node, "its agent did not come back when it was needed")
