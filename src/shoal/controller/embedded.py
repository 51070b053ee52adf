"""A private controller that runs in a thread of the calling process, for the length of one job.

`shoal run` uses it when there is no shared cluster.
"""

import asyncio
import concurrent.futures
import errno
import logging
import math
import resource
import socket
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from typing import IO, Any, TypeVar

from msgspec.structs import replace

from shoal.controller.api.access import local_admin
from shoal.controller.core import Controller, run_controller
from shoal.controller.temporary_home import TemporaryHome
from shoal.engines.local import LocalEngine
from shoal.engines.machine import elements_at_once
from shoal.errors import InvalidArgument, Unavailable
from shoal.lifecycle import Cluster, Settings
from shoal.node.files import NodeFiles
from shoal.node.logs import last_lines
from shoal.protocol.api import PAGE_SIZE, STATUS_CODES, JobStatus, News
from shoal.protocol.blocking import Channel
from shoal.protocol.execs import Link
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.protocol.messages import ExecRefused, LogPosition
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import JobSpec, JobState
from shoal.records.nodes import NodeSpec
from shoal.records.scheduling import Why
from shoal.scheduler import Policy, Scheduler
from shoal.scheduler.policy import Queue, Share
from shoal.scheduler.spread import Spread
from shoal.util.limits import explain_limit
from shoal.util.open_files import raise_open_files_limit

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A short grace period: the user is at the keyboard, and has the resources to themselves.
_SETTINGS = Settings(grace=5.0, keeps_ended_jobs=False)
# Nobody else waits for the resources, so the job may ask for any grace.
_QUEUE = Queue(path="default", shares={"": Share(percent=100)}, max_grace=math.inf)
_POLICY = Policy(root=Queue(path="", children=(_QUEUE,)))
_RESTORE_INTERVAL = 0.2
_MAX_NODES = 64
_FEWEST_OPEN_FILES = 16
_ULIMITS = (errno.EMFILE, errno.EFBIG)


def node_for(spec: JobSpec) -> NodeSpec:
    """Return a local node that is large enough for all of the job's workers."""
    resources = spec.resources.times(spec.max_workers * elements_at_once(spec))
    return NodeSpec(name="local", resources=resources, label=spec.node_label or "")


def nodes_for(spec: JobSpec) -> list[NodeSpec]:
    """Return the local nodes for a job: one, or as many as it is to be spread over."""
    node = node_for(spec)
    if spec.nodes is None or spec.nodes == 1:
        return [node]
    if spec.nodes > _MAX_NODES:
        raise InvalidArgument(
            f"without a cluster every node is a process of this machine, so --nodes may be at most "
            f"{_MAX_NODES}. Ask for fewer, or submit the job to a cluster."
        )
    copies = elements_at_once(spec)
    return [
        replace(node, name=f"{node.name}-{index}", resources=spec.resources.times(count * copies))
        for index, count in enumerate(Spread.of(spec.max_workers, spec.nodes).counts)
    ]


class _ExecChannel(Channel):
    """A client's end of an exec, whose `close` also wakes a thread that is reading it."""

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().close()


class EmbeddedController:
    """A blocking client for a controller that runs in another thread of this process.

    It has the job methods of the HTTP client, and any thread but the controller's may call them.
    """

    def __init__(
        self, controller: Controller, loop: asyncio.AbstractEventLoop, home: TemporaryHome
    ) -> None:
        self._controller = controller
        self._jobs = controller.jobs
        self._loop = loop
        self._home = home
        self._caller = local_admin()
        self._has_shipped = False
        self._execs: list[concurrent.futures.Future[None]] = []
        self._failure: Unavailable | None = None
        loop.set_exception_handler(self._note_failure)

    def upload(self, archive: IO[bytes]) -> str:
        async def pieces() -> AsyncIterator[bytes]:
            while piece := archive.read(FILE_CHUNK_BYTES):
                yield piece

        return _call(self._loop, self._jobs.bundles.receive(pieces()))

    def submit(self, spec: JobSpec) -> str:
        if spec.resume is not None:
            raise InvalidArgument(
                "--resume needs the cluster on which that job ran. Without a cluster, give the "
                "training a checkpoint= directory, and run it again."
            )
        self._has_shipped |= spec.bundle is not None
        return _call(self._loop, self._jobs.submit(self._caller, spec))

    def status(self, job: str) -> JobStatus:
        return _call(self._loop, self._jobs.status(self._caller, job))

    def elements(self, job: str, skip: int) -> list[JobStatus]:
        async def elements() -> list[JobStatus]:
            return self._jobs.elements(self._caller, job, skip, PAGE_SIZE)

        return _call(self._loop, elements())

    def why(self, job: str) -> Why:
        async def why() -> Why:
            return self._jobs.why(self._caller, job)

        return _call(self._loop, why())

    def cancel(self, job: str, grace: float | None = None) -> None:
        _call(self._loop, self._jobs.cancel(self._caller, job, grace))

    def send_signal(self, job: str, number: int) -> None:
        _call(self._loop, self._jobs.send_signal(self._caller, job, number))

    def connect_exec(self, job: str) -> Link:
        ours, theirs = socket.socketpair()

        async def serve() -> None:
            with closing(MessageStream(*await asyncio.open_connection(sock=theirs))) as client:
                serving = asyncio.create_task(
                    self._controller.execs.serve(self._caller, job, client)
                )
                while not (await asyncio.wait([serving], timeout=_RESTORE_INTERVAL))[0]:
                    try:
                        self._check_agents()
                    except Unavailable as error:
                        client.send(ExecRefused(STATUS_CODES[Unavailable], str(error)))

        self._execs.append(asyncio.run_coroutine_threadsafe(serve(), self._loop))
        return _ExecChannel(ours)

    def wait_for_execs(self) -> None:
        """Wait briefly for the execs whose clients have left, so that no task is left pending."""
        concurrent.futures.wait(self._execs, timeout=5)

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        news = _call(self._loop, self._jobs.watch(self._caller, job, after, logs, wait))
        committer = self._controller.committer
        committer.check()
        if not committer.is_writable and committer.store.is_at_size_limit():
            # A full disk may get room again, but nobody will raise this process's limit.
            raise Unavailable("the job was ended, since its state cannot be stored.")
        if self._failure is not None:
            raise self._failure
        if news.state is JobState.QUEUED:
            self._check_agents()
        return news

    async def restore_home(self) -> None:
        """Put back the nodes' files whenever the temporary folder is cleaned, until cancelled.

        Each worker's processes put back its log and its scratch directory.
        """
        was_cleaned = False
        try:
            while True:
                await asyncio.sleep(_RESTORE_INTERVAL)
                if self._home.restore_kept() and not was_cleaned:
                    if self._has_shipped:
                        raise self._home.error("was cleaned, with the job's shipped directory")
                    was_cleaned = True
                    logger.warning(
                        "the temporary folder %s was cleaned. The job goes on, without the "
                        "checkpoints that were there.",
                        self._home.folder,
                    )
        except Unavailable as error:
            self._failure = error
        except OSError as error:
            self._failure = self._home.error(f"cannot be written ({error.strerror})")

    def _note_failure(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Keep the event loop's error for `watch` to raise, if it comes of a limit.

        The loop would go on without a connection that it could not accept, and the job would hang.
        """
        if message := explain_limit(context.get("exception")):
            self._failure = Unavailable(message)
        else:
            loop.default_exception_handler(context)

    def _check_agents(self) -> None:
        """Raise Unavailable if a node agent failed to start.

        On a shared cluster a job can wait for the node, but here no admin would repair it.
        """
        for name, node in self._controller.node_tracker.nodes.items():
            if node.lost and node.pid is None:
                with suppress(FileNotFoundError):
                    if output := last_lines(NodeFiles(self._home.nodes / name).agent_log, lines=1):
                        raise Unavailable(
                            f"the node agent did not start: {output.strip()}\n"
                            f"Check `ulimit -a`, and the temporary folder {self._home.folder}."
                        )


@contextmanager
def embed(nodes: Sequence[NodeSpec]) -> Iterator[EmbeddedController]:
    """Run a private controller with these nodes, in a temporary directory, and yield its client.

    When the block ends, or this process dies, every process of every job is ended.
    """
    raise_open_files_limit()  # each training worker has a connection to the controller
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < _FEWEST_OPEN_FILES:
        raise Unavailable("too few files may be open for a controller to start. Raise `ulimit -n`.")
    with ExitStack() as cleanup:
        home = cleanup.enter_context(closing(TemporaryHome()))
        loop = asyncio.new_event_loop()
        cleanup.callback(loop.close)
        thread = threading.Thread(target=loop.run_forever, name="shoal-controller", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(loop.call_soon_threadsafe, loop.stop)
        running = AsyncExitStack()
        cleanup.callback(lambda: _call(loop, running.aclose()))
        engine = LocalEngine(home, nodes, tied=True, restart_delay=0.0)
        cluster = Cluster(Scheduler(_POLICY), _SETTINGS)
        context = run_controller(home, cluster, engine, durable=False)
        try:
            controller = _call(loop, running.enter_async_context(context))
            for files in (NodeFiles(home.nodes / node.name) for node in nodes):
                home.keep([files.settings, files.contact])
        except OSError as error:
            if not str(error.filename).startswith(str(home.root)) or error.errno in _ULIMITS:
                raise
            raise home.error(f"is full, or was cleaned ({error.strerror})") from None
        client = EmbeddedController(controller, loop, home)
        cleanup.callback(asyncio.run_coroutine_threadsafe(client.restore_home(), loop).cancel)
        cleanup.callback(client.wait_for_execs)
        yield client


def _call(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
