"""The agent's side of the fork server: starting it, asking it for supervisors, and replacing it."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from shoal.node import freezes, processes
from shoal.node.files import NodeFiles
from shoal.node.fork_server import FORK_AND_REPLY, FORK_SPARE, REPLY
from shoal.protocol.streams import MessageStream

logger = logging.getLogger(__name__)

# So few requests always fit in the socket, so sending one to a frozen server does not block.
MAX_REQUESTS = 8
_MAX_TRIES = 5
_REPLY_TIMEOUT = 120.0
# For how long a supervisor whose worker has ended waits for another.
_IDLE_TIMEOUT = 0.5
# And one that was forked ahead of need.
_SPARE_TIMEOUT = 600.0


@dataclass(eq=False)
class Supervisor:
    """The agent's handle on a supervisor: a connection to it, and the server that forked it."""

    stream: MessageStream
    timer: freezes.FreezeTimer
    server: subprocess.Popen[bytes]


class ForkClient:
    """Gets supervisors from a fork server, and replaces a server that is dead or frozen.

    Workers get `open_files` as their soft limit on open files.
    """

    def __init__(self, files: NodeFiles, open_files: int) -> None:
        self._files = files
        self._open_files = open_files
        self._requests = asyncio.Semaphore(MAX_REQUESTS)
        self._idle: dict[Supervisor, asyncio.TimerHandle] = {}
        self._spare: asyncio.Task[None] | None = None  # the request for one
        self._unanswered = 0
        self._silent_for = 0.0
        self._start()

    async def acquire(self, *, leave_spare: bool = False) -> Supervisor:
        """Return a supervisor that waits for a `Launch`: an idle one, or else a new one.

        `leave_spare` is for one that cannot be reused: another is forked for the next worker.
        Raises OSError if none can be forked.
        """
        if self._spare is not None and not self._spare.done() and not self._idle:
            await asyncio.wait([self._spare])
        supervisor = self._take_idle() or await self._fork(FORK_AND_REPLY)
        if leave_spare and not self._idle and (self._spare is None or self._spare.done()):
            self._spare = asyncio.create_task(self._add_spare())
        return supervisor

    def release(self, supervisor: Supervisor) -> None:
        """Keep a supervisor whose worker has ended for a moment, in case another follows."""
        self._keep(supervisor, _IDLE_TIMEOUT)

    def check(self) -> None:
        """Kill the server if it is frozen or does not answer. Call it once per interval."""
        self._silent_for = self._silent_for + freezes.CHECK_INTERVAL if self._unanswered else 0.0
        if self._timer.check() > freezes.SHORT_TIMEOUT or self._silent_for > _REPLY_TIMEOUT:
            logger.warning("the fork server is frozen, and is replaced")
            self._server.kill()
            # The next one starts at once, since it watches the agent. A request tries again.
            with suppress(OSError):
                self._restart()

    async def close(self) -> None:
        """End the server, once no worker is left."""
        if self._spare is not None:
            self._spare.cancel()
            await asyncio.wait([self._spare])
        for idle in list(self._idle):
            self._dismiss(idle)
        self._socket.close()
        try:
            self._server.wait(freezes.SHORT_TIMEOUT)
        except subprocess.TimeoutExpired:
            processes.kill_tree(self._server.pid)

    def _take_idle(self) -> Supervisor | None:
        while self._idle:
            idle = next(reversed(self._idle))
            # Only the server that forked a supervisor adopts its orphans.
            has_server = idle.server is self._server and self._server.poll() is None
            if has_server and idle.stream.is_open and idle.timer.is_awake():
                self._idle.pop(idle).cancel()
                return idle
            self._dismiss(idle)
        return None

    def _keep(self, supervisor: Supervisor, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._idle[supervisor] = loop.call_later(seconds, self._dismiss, supervisor)
        # Requests are made only when none is idle, so the two share their open files.
        if len(self._idle) + self._unanswered > MAX_REQUESTS:
            self._dismiss(supervisor)

    async def _add_spare(self) -> None:
        with suppress(OSError):  # the next worker's own request gives the reason
            self._keep(await self._fork(FORK_SPARE), _SPARE_TIMEOUT)

    async def _fork(self, request: bytes) -> Supervisor:
        async with self._requests:
            for _ in range(_MAX_TRIES):
                with suppress(ConnectionError):
                    return await self._request(request)
                self._replace_if_hung_up()
        raise OSError(f"its fork server keeps dying. See {self._files.agent_log}")

    def _dismiss(self, idle: Supervisor) -> None:
        self._idle.pop(idle).cancel()
        if idle.stream.is_open:
            idle.timer.kill_after(0)  # a frozen one would not see the hang-up
            with suppress(OSError):
                idle.stream.write_eof()  # `close` waits for the event loop's next turn
        idle.stream.close()

    async def _request(self, request: bytes) -> Supervisor:
        if self._server.poll() is not None:
            self._restart()
        server = self._server
        ours, theirs = socket.socketpair()
        with ExitStack() as on_error:
            on_error.enter_context(ours)
            with theirs:
                socket.send_fds(self._socket, [request], [theirs.fileno()])
            ours.setblocking(False)
            self._unanswered += 1
            try:
                reply = await _reply_of(server, ours)
            finally:
                self._unanswered -= 1
            if not reply:
                raise ConnectionError("the fork server died")
            self._silent_for = 0.0
            (pid,) = REPLY.unpack(reply)
            if pid < 0:
                raise OSError(-pid, os.strerror(-pid))
            stream = MessageStream(*await asyncio.open_unix_connection(sock=ours))
            on_error.pop_all()
        return Supervisor(stream, freezes.FreezeTimer(pid), server)

    def _replace_if_hung_up(self) -> None:
        """Replace a server that has closed its socket, even if its exit cannot be seen yet."""
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                self._socket.recv(1, socket.MSG_DONTWAIT)
            self._server.kill()
            self._restart()

    def _restart(self) -> None:
        old = self._socket
        self._start()
        old.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_error:
            on_error.enter_context(ours)
            arguments = map(str, [self._files.root, theirs.fileno(), self._open_files])
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "shoal.node.fork_server", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
            on_error.pop_all()
        self._socket, self._timer = ours, freezes.FreezeTimer(self._server.pid)
        self._silent_for = 0.0


async def _reply_of(server: subprocess.Popen[bytes], connection: socket.socket) -> bytes:
    """Return the server's reply to a request, or nothing if it dies first.

    If it dies just after the fork, the new supervisor keeps the connection open.
    """
    reply = asyncio.create_task(asyncio.get_running_loop().sock_recv(connection, REPLY.size))
    try:
        while not reply.done() and server.poll() is None:
            await asyncio.wait([reply], timeout=freezes.CHECK_INTERVAL)
    finally:
        if reply.cancel():
            await asyncio.wait([reply])  # it must let go of the socket before that is closed
    return b"" if reply.cancelled() else reply.result()
