"""A private controller that runs in a thread of the calling process, for the length of one job.

`shoal run` uses it when there is no shared cluster.
"""

import asyncio
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from shoal.controller.api.access import local_admin
from shoal.controller.core import Controller, run_controller
from shoal.engines.local import LocalEngine
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster, Settings
from shoal.node.files import NodeFiles
from shoal.node.logs import last_lines
from shoal.protocol.api import JobStatus, News
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.protocol.home import Home
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec, JobState
from shoal.records.nodes import NodeSpec
from shoal.records.scheduling import Why
from shoal.scheduler import Scheduler

T = TypeVar("T")

# A short grace period: the user is at the keyboard, and has the resources to themselves.
_SETTINGS = Settings(grace=5.0)


def node_for(spec: JobSpec) -> NodeSpec:
    """Return a local node that is large enough for all of the job's workers."""
    resources = spec.resources.times(spec.max_workers)
    return NodeSpec(name="local", resources=resources, label=spec.node_label or "")


class EmbeddedController:
    """A blocking client for a controller that runs in another thread of this process.

    It has the job methods of the HTTP client, and any thread but the controller's may call them.
    """

    def __init__(self, controller: Controller, loop: asyncio.AbstractEventLoop, home: Home) -> None:
        self._controller = controller
        self._jobs = controller.jobs
        self._loop = loop
        self._home = home
        self._caller = local_admin()

    def upload(self, archive: IO[bytes]) -> str:
        async def pieces() -> AsyncIterator[bytes]:
            while piece := archive.read(FILE_CHUNK_BYTES):
                yield piece

        return _call(self._loop, self._jobs.bundles.receive(pieces()))

    def submit(self, spec: JobSpec) -> str:
        return _call(self._loop, self._jobs.submit(self._caller, spec))

    def status(self, job: str) -> JobStatus:
        return _call(self._loop, self._jobs.status(self._caller, job))

    def why(self, job: str) -> Why:
        async def why() -> Why:
            return self._jobs.why(job)

        return _call(self._loop, why())

    def cancel(self, job: str, grace: float | None = None) -> None:
        _call(self._loop, self._jobs.cancel(self._caller, job, grace))

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        news = _call(self._loop, self._jobs.watch(self._caller, job, after, logs, wait))
        self._controller.committer.check()
        if news.state is JobState.QUEUED:
            self._check_agents()
        return news

    def _check_agents(self) -> None:
        """Raise Unavailable if a node agent failed to start.

        On a shared cluster a job can wait for the node, but here no admin would repair it.
        """
        for name, node in self._controller.node_tracker.nodes.items():
            if node.lost and node.pid is None:
                output = last_lines(NodeFiles(self._home.nodes / name).agent_log, lines=3)
                if output:
                    raise Unavailable(f"the node agent did not start: {output.strip()}")


@contextmanager
def embed(nodes: Sequence[NodeSpec]) -> Iterator[EmbeddedController]:
    """Run a private controller with these nodes, in a temporary directory, and yield its client.

    When the block ends, or this process dies, every process of every job is ended.
    """
    with ExitStack() as cleanup:
        home = Home(Path(tempfile.mkdtemp(prefix="shoal-")))
        cleanup.callback(shutil.rmtree, home.root, ignore_errors=True)
        loop = asyncio.new_event_loop()
        cleanup.callback(loop.close)
        thread = threading.Thread(target=loop.run_forever, name="shoal-controller", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(loop.call_soon_threadsafe, loop.stop)
        running = AsyncExitStack()
        cleanup.callback(lambda: _call(loop, running.aclose()))
        engine = LocalEngine(home, nodes, tied=True, restart_delay=0.0)
        context = run_controller(home, Cluster(Scheduler(), _SETTINGS), engine, durable=False)
        yield EmbeddedController(_call(loop, running.enter_async_context(context)), loop, home)


def _call(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
