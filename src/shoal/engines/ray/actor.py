"""The node agent as a Ray actor."""

import asyncio
import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import ray

import shoal
from shoal.engines.ray.managed import IMPORT_PATH
from shoal.engines.ray.placement_groups import remove_groups
from shoal.errors import Unavailable
from shoal.node.agent import NodeAgent
from shoal.node.files import AgentSettings, NodeFiles
from shoal.protocol.handshake import Contact

ENVIRONMENT = {
    "RAY_worker_niceness": "0",
    # The actor has no GPU of its own, but hands out those of its node.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}


class NodeActor:
    """A detached Ray actor that runs one node's agent, and exits when the agent does.

    `cluster` tells apart several shoal clusters on one Ray cluster.
    """

    def __init__(self, cluster: str, node: str, secret: str) -> None:
        self._cluster = cluster
        self._settings = AgentSettings(node, secret)
        self._files = NodeFiles(_private_directory(f"shoal-{cluster}") / node)
        self._files.root.mkdir(exist_ok=True)
        self._agent: asyncio.Task[None] | None = None
        logging.getLogger("shoal").addHandler(logging.FileHandler(self._files.agent_log))
        # Ray marks its workers as the first to be killed for memory, and ours would inherit that.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")

    async def serve(self, host: str, port: int) -> None:
        """Point the agent at a controller's address, and start it if it is not running.

        The call ends only with the actor, which is how the controller learns of the actor's death.
        """
        Contact(host, port).write(self._files.contact)
        self._agent = self._agent or asyncio.create_task(self._live())
        await asyncio.shield(self._agent)

    async def leave(self) -> None:
        """Stop the agent before the actor is killed. Its files stay for the node's next agent."""
        if self._agent is not None:
            self._agent.cancel()
            await asyncio.wait([self._agent])

    async def _live(self) -> None:
        shipped = Path(os.environ.get(IMPORT_PATH) or Path(shoal.__file__).parents[1])
        try:
            await NodeAgent(self._files, self._settings, shipped, _memory_threshold()).run()
            # No controller may come back to do this.
            await asyncio.to_thread(remove_groups, f"{self._cluster}/{self._settings.name}/")
        except Exception:
            logging.getLogger("shoal").exception("the agent failed")
        ray.kill(ray.get_runtime_context().current_actor)


def _memory_threshold() -> float | None:
    """Return the fraction of the node's memory at which Ray kills its workers, if it does."""
    if os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112
        return None
    return float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112


def _private_directory(name: str) -> Path:
    directory = Path(tempfile.gettempdir(), name)
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise Unavailable(f"{directory} is another user's. Remove it, or start Ray with a TMPDIR.")
    return directory
