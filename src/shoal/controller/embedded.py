"""A private controller in a thread of the calling process, for as long as one job takes."""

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
from shoal.protocol.framing import PIECE_BYTES
from shoal.protocol.home import Home
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec, JobState
from shoal.records.nodes import NodeSpec
from shoal.records.scheduling import Why
from shoal.scheduler import Scheduler

T = TypeVar("T")

# Somebody is at the keyboard, and nobody else is waiting for the room.
_SETTINGS = Settings(grace=5.0)


def node_for(spec: JobSpec) -> NodeSpec:
    """A node on which all of the job's workers fit."""
    resources = spec.resources.times(spec.max_workers)
    return NodeSpec(name="local", resources=resources, label=spec.node_label or "")


class EmbeddedController:
    """The `Jobs` of an embedded controller, callable from any other thread."""

    def __init__(self, controller: Controller, loop: asyncio.AbstractEventLoop, home: Home) -> None:
        self._controller = controller
        self._desk = controller.jobs
        self._loop = loop
        self._home = home
        self._caller = local_admin()

    def upload(self, archive: IO[bytes]) -> str:
        async def pieces() -> AsyncIterator[bytes]:
            while piece := archive.read(PIECE_BYTES):
                yield piece

        return _call(self._loop, self._desk.bundles.receive(pieces()))

    def submit(self, spec: JobSpec) -> str:
        return _call(self._loop, self._desk.submit(self._caller, spec))

    def status(self, job: str) -> JobStatus:
        return _call(self._loop, self._desk.status(self._caller, job))

    def why(self, job: str) -> Why:
        async def why() -> Why:
            return self._desk.why(job)

        return _call(self._loop, why())

    def cancel(self, job: str, grace: float | None = None) -> None:
        _call(self._loop, self._desk.cancel(self._caller, job, grace))

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        news = _call(self._loop, self._desk.watch(self._caller, job, after, logs, wait))
        self._controller.committer.check()
        if news.state is JobState.QUEUED:
            self._check_agents()
        return news

    def _check_agents(self) -> None:
        """On a shared cluster a job can wait for a node. Here nobody would mend it."""
        for name, node in self._controller.node_tracker.nodes.items():
            if node.lost and node.pid is None:
                output = last_lines(NodeFiles(self._home.nodes / name).agent_log, lines=3)
                if output:
                    raise Unavailable(f"the node agent did not start: {output.strip()}")


@contextmanager
def embed(nodes: Sequence[NodeSpec]) -> Iterator[EmbeddedController]:
    """When the block ends, or this process dies, so does every process of every job."""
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
