"""Assembly of the controller's parts, and the TCP server for node agents and workers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from shoal.controller.api.execs import ExecService
from shoal.controller.api.interactive import InteractiveJobs
from shoal.controller.api.jobs import JobService
from shoal.controller.api.links import JobEntrance
from shoal.controller.api.steps.service import StepService
from shoal.controller.listener import BACKLOG, listen
from shoal.controller.sessions.agents import AgentSessions
from shoal.controller.sessions.external_allocations import ExternalAllocations
from shoal.controller.sessions.launch import ApiForJobs
from shoal.controller.sessions.liveness_monitor import LivenessMonitor
from shoal.controller.sessions.local_gpus import LocalGpus
from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.sessions.workers import WorkerSessions
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore
from shoal.controller.storage.committer import Committer
from shoal.controller.storage.store import Store
from shoal.engines import Engine
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster, Effects
from shoal.protocol.handshake import Contact
from shoal.protocol.home import Home
from shoal.protocol.messages import AttachExec
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId
from shoal.util import clock

_MAINTENANCE_INTERVAL = 0.5


class Controller:
    """The controller's parts, wired together, with unfinished jobs restored from the database."""

    def __init__(self, home: Home, cluster: Cluster, store: Store, *, durable: bool) -> None:
        if store.clock_anchor is not None:
            clock.resume(store.clock_anchor)
        self.secret = store.secret()
        self.committer = Committer(cluster, store)
        self.node_tracker = NodeTracker(self.committer)
        for reading in store.readings():
            cluster.meters.restore(reading)
        for job in store.unfinished_jobs():
            cluster.restore(job)
        self.agents = AgentSessions(self.committer, self.node_tracker, self.secret)
        bundles = BundleStore(home)
        checkpoints = CheckpointStore(home.checkpoints, self.committer, durable=durable)
        checkpoints.delete_leftovers()
        self.jobs = JobService(self.committer, self.agents, bundles, checkpoints)
        self.liveness_monitor = LivenessMonitor(self.committer)
        entrance = JobEntrance(self.committer, self.jobs)
        interactive = InteractiveJobs(self.committer)
        self.execs = ExecService(self.committer, self.node_tracker, entrance, interactive)
        self.steps = StepService(self.committer, self.node_tracker, entrance, interactive)
        self._workers = WorkerSessions(
            self.committer, checkpoints, bundles, self.liveness_monitor, self._attach
        )
        self._connections: dict[MessageStream, asyncio.Task[None]] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Start a task that serves a new connection from a node agent or a worker."""
        stream = MessageStream(reader, writer)
        self._connections[stream] = asyncio.create_task(self._serve(stream))

    def close(self) -> None:
        self.committer.close()
        self.agents.close()
        self.steps.close()
        for task in self._connections.values():
            task.cancel()

    async def _attach(self, worker: WorkerId, request: AttachExec, stream: MessageStream) -> None:
        if request.task is None:
            await self.execs.attach(worker, request.key, stream)
        else:
            await self.steps.attach(worker, request.key, request.task, stream)

    async def _serve(self, stream: MessageStream) -> None:
        """Authenticate the peer, and then serve it as a node agent or as a worker."""
        try:
            with closing(stream), suppress(OSError, Unavailable):
                hello = await stream.authenticate(self.secret)
                if hello.worker is None:
                    await self.agents.serve(hello.node, stream)
                else:
                    await self._workers.serve(hello.worker, stream)
        finally:
            del self._connections[stream]


async def _maintain(home: Home, committer: Committer) -> None:
    """Look after the home's files until cancelled. Stops the controller if they are not its own."""
    try:
        while True:
            committer.store.check_files()
            home.restore_files()
            committer.store.maintain()
            await asyncio.sleep(_MAINTENANCE_INTERVAL)
    except Exception as error:
        committer.close()
        if not committer.failure.done():
            committer.failure.set_result(error)


@asynccontextmanager
async def run_controller(
    home: Home,
    cluster: Cluster,
    engine: Engine,
    *,
    durable: bool,
    listeners: Sequence[Callable[[Effects], None]] = (),
    api: ApiForJobs | None = None,
) -> AsyncIterator[Controller]:
    """Run a controller on the state stored in `home`, for as long as the block lasts.

    `engine` starts the node agents. Unless `durable`, writes are not synced to disk. `listeners`
    hear of every commit, from before the first agent connects. Batch jobs are told of `api`.
    """
    async with AsyncExitStack() as cleanup:
        store = cleanup.enter_context(closing(Store(home, durable=durable)))
        controller = Controller(home, cluster, store, durable=durable)
        controller.committer.listeners += listeners
        controller.agents.api = api
        controller.agents.nodes_are_local = engine.allocator is None
        if durable:
            store.erase_old_environments()
        cleanup.callback(asyncio.create_task(_maintain(home, controller.committer)).cancel)
        if durable:
            listener = cleanup.enter_context(listen(engine.host, 0, for_nodes=True))
            server = await asyncio.start_server(controller.accept, sock=listener, backlog=BACKLOG)
        else:  # a private controller turns nobody away: out of open files, it ends its one job
            server = await asyncio.start_server(controller.accept, engine.host, 0, backlog=BACKLOG)
        cleanup.push_async_callback(engine.stop)
        cleanup.callback(controller.close)
        cleanup.callback(server.close)
        contact = Contact(engine.host, server.sockets[0].getsockname()[1])
        declare = controller.node_tracker.declare
        if engine.allocator is None:
            gpus = LocalGpus(controller.committer, controller.node_tracker, warns=durable)
            declare = gpus.declare
        await engine.start(contact, controller.secret, declare)
        if engine.allocator is not None:
            allocations = ExternalAllocations(
                controller.committer, controller.node_tracker, engine.allocator
            )
            await allocations.start()
            cleanup.callback(asyncio.create_task(allocations.poll_allocator()).cancel)
        for monitor in (controller.agents, controller.liveness_monitor):
            cleanup.callback(asyncio.create_task(monitor.monitor_heartbeats()).cancel)
        yield controller
