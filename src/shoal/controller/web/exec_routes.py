"""The API's WebSocket routes, on which a client runs a command or a step inside its job."""

import asyncio
from collections import deque
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.controller.web.unix_socket import peer_uid
from shoal.errors import Unauthenticated
from shoal.protocol import framing
from shoal.protocol.messages import Message

router = APIRouter()


@router.websocket("/jobs/{job}/exec")
async def run_in_job(socket: WebSocket, job: str) -> None:
    client = _Client(socket)
    if caller := await client.accept():
        await client.service.execs.serve(caller, job, client)


@router.websocket("/jobs/{job}/steps")
async def run_step(socket: WebSocket, job: str) -> None:
    client = _Client(socket)
    if caller := await client.accept():
        await client.service.steps.serve(caller, job, client)


async def refuse(socket: WebSocket) -> None:
    """Turn away a WebSocket on any other path, which the static files would take for a bug."""
    await socket.close()


class _Client:
    """A WebSocket that carries one of shoal's messages in each binary message."""

    def __init__(self, socket: WebSocket) -> None:
        self.service: Service = socket.app.state.service
        self._socket = socket
        self._unsent: deque[bytes] = deque()
        self._sending = asyncio.Lock()

    async def accept(self) -> Caller | None:
        """Complete the opening handshake, if the client is known, and return who it is."""
        try:
            caller = self.identify()
        except Unauthenticated:
            await self._socket.close()  # before it is accepted, which answers 403
            return None
        await self._socket.accept()
        return caller

    def identify(self) -> Caller:
        """Return the caller. A cookie never counts, as any site's page could send it."""
        scheme, _, token = self._socket.headers.get("Authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else None
        return self.service.tokens.identify(given, peer_uid(self._socket))

    def send(self, message: Message, payload: bytes = b"") -> None:
        self._unsent.append(framing.pack(message, payload))

    async def drain(self) -> None:
        try:
            async with self._sending:
                while self._unsent:
                    await self._socket.send_bytes(self._unsent.popleft())
        except (WebSocketDisconnect, RuntimeError) as error:
            raise ConnectionError("the client has left") from error

    async def receive(self) -> tuple[Message, bytes]:
        with suppress(WebSocketDisconnect, RuntimeError, Unauthenticated):
            event = await self._socket.receive()
            self.identify()  # so that revoking a token ends its execs
            return framing.unpack(event.get("bytes") or b"")
        raise ConnectionError("the client has left")
