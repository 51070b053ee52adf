"""The controller process of a shared cluster (`shoal up`): start-up, HTTP server and shutdown."""

import asyncio
import importlib.util
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from shoal.config import Config
from shoal.controller.api.notifier import Notifier
from shoal.controller.core import run_controller
from shoal.controller.service import Service
from shoal.controller.sessions.idle_agents import IdleAgents, StopsAgents
from shoal.controller.web.app import make_app
from shoal.controller.web.listening import ListenOptions
from shoal.controller.web.unix_socket import PeerProtocol, listen_at
from shoal.engines import Engine
from shoal.engines.local import LocalEngine
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster, Settings
from shoal.protocol.home import Home
from shoal.scheduler import Scheduler
from shoal.util.open_files import raise_open_files_limit
from shoal.util.units import counted

logger = logging.getLogger(__name__)

# Long enough for people and scripts to see that a node is lost, and for a crash loop to be slow.
_AGENT_RESTART_DELAY = 10.0


class _WebServer(uvicorn.Server):
    """A uvicorn server that installs no signal handlers of its own."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the controller handles them, since they stop more than this server


def _websocket_protocol(**arguments: Any) -> asyncio.Protocol:
    """Return uvicorn's handler for one WebSocket. Its library is loaded by the first exec."""
    from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

    return WebSocketsSansIOProtocol(**arguments)


async def serve(
    home: Home,
    config_file: Path | None,
    config: Config,
    listening: ListenOptions,
    ray: str | None,
    autoscaling: bool,
    announce: Callable[[str], None],
) -> None:
    """Run the controller until SIGINT or SIGTERM. `announce` is given its URL once it is ready.

    Running jobs continue after it stops, and the next controller adopts them.
    """
    tls = listening.tls()
    raise_open_files_limit()
    async with AsyncExitStack() as cleanup:
        cleanup.enter_context(home.locked())
        listener = cleanup.enter_context(listening.bind(home.endpoint()))
        path = listening.unix_socket
        local = None if path is None else cleanup.enter_context(listen_at(path))
        own = None
        if ray == "new":
            from shoal.controller.own_ray import own_ray

            own = cleanup.enter_context(own_ray(home, listening, listener))
            ray = own.head.address
        engine = await _engine(home, config, ray)
        endpoint = listening.endpoint(listener)
        home.publish(endpoint)
        settings = Settings(allocates_externally=engine.allocator is not None)
        cluster = Cluster(Scheduler(may_grow=autoscaling), settings)
        cluster.configure(config.policy)
        notifier = Notifier(config.notify)
        running = run_controller(
            home,
            cluster,
            engine,
            durable=True,
            listeners=[notifier.note_endings],
            api=listening.for_jobs(listener, engine.host),
        )
        controller = await cleanup.enter_async_context(running)
        service = Service(home, controller, config_file, config, engine.set_nodes, notifier)
        service.tokens.knows_accounts = local is not None
        cleanup.callback(asyncio.create_task(notifier.run(service.whole_status)).cancel)
        cleanup.callback(asyncio.create_task(service.retention.enforce()).cancel)
        # Early callers wait in the socket's backlog, and so never see nodes that have yet to join.
        with suppress(TimeoutError):
            await asyncio.wait_for(controller.node_tracker.settled(), 10)
        cleanup.callback(service.queue_history.save)
        cleanup.callback(asyncio.create_task(service.queue_history.record()).cancel)
        if autoscaling and isinstance(engine, StopsAgents):
            idle_agents = IdleAgents(controller.committer, controller.node_tracker, engine)
            cleanup.callback(asyncio.create_task(idle_agents.run()).cancel)
        app = make_app(service, listening.public, listening.public_url or endpoint.url)
        if own is not None:
            app.state.own_ray = own
            cleanup.callback(own.note_use, service)
        servers = {listener: _web_server(app, tls)}
        if local is not None:
            servers[local] = _web_server(app, None, PeerProtocol)
        await _serve_http(service, servers, lambda: announce(endpoint.url))
        if cluster.jobs:
            logger.info(
                "%s left unfinished. Running workers go on, and the next `shoal up` adopts them.",
                counted(len(cluster.jobs), "job"),
            )


async def _engine(home: Home, config: Config, ray: str | None) -> Engine:
    """Return the engine that starts node agents: on Ray at the address `ray`, or else locally."""
    if ray is None:
        return LocalEngine(home, config.nodes, tied=False, restart_delay=_AGENT_RESTART_DELAY)
    if importlib.util.find_spec("ray") is None:
        raise Unavailable('--ray needs the ray extra. In shoal\'s directory: pip install ".[ray]"')
    from shoal.engines.ray.engine import RayEngine

    engine = await RayEngine.connect(ray, _AGENT_RESTART_DELAY)
    engine.set_nodes(config.nodes)
    return engine


def _web_server(app: FastAPI, tls: ssl.SSLContext | None, protocol: Any = "auto") -> _WebServer:
    settings = uvicorn.Config(
        app,
        http=protocol,
        lifespan="off",
        ws=_websocket_protocol,  # type: ignore[arg-type]
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # an exec has its own heartbeats
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=3,
    )
    settings.load()
    settings.ssl = tls
    return _WebServer(settings)


async def _serve_http(
    service: Service, servers: dict[socket.socket, _WebServer], ready: Callable[[], None]
) -> None:
    def stop(*_: object) -> None:
        for server in servers.values():
            server.should_exit = True
        service.jobs.close()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    service.committer.failure.add_done_callback(stop)
    ready()
    await asyncio.gather(*(server.serve([listener]) for listener, server in servers.items()))
    service.committer.check()
