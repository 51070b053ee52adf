"""Messages over asyncio streams, for the controller and the agents."""

import asyncio
from typing import Self

from shoal.protocol import framing, handshake
from shoal.protocol.blocking import tune
from shoal.protocol.messages import Hello, Message


class MessageStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def dial(cls, contact: handshake.Contact, secret: str, node: str) -> Self:
        async with asyncio.timeout(handshake.TIMEOUT):
            stream = cls(*await asyncio.open_connection(contact.host, contact.port))
            try:
                tune(stream._writer.get_extra_info("socket"))
                said = handshake.hello((await stream.receive())[0], secret, node, None)
                stream.send(said)
                handshake.check_welcome((await stream.receive())[0], said, secret)
            except BaseException:
                stream.close()
                raise
        return stream

    async def greet(self, cluster_secret: str) -> Hello:
        """The controller's side of `dial`."""
        async with asyncio.timeout(handshake.TIMEOUT):
            tune(self._writer.get_extra_info("socket"))
            asked = handshake.challenge()
            self.send(asked)
            said = framing.expect((await self.receive(framing.MAX_GREETING_BYTES))[0], Hello)
            self.send(handshake.welcome(asked, said, cluster_secret))
        return said

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Queue a message. If the connection is gone, it is `receive` that says so."""
        if not self._writer.is_closing():
            self._writer.write(framing.pack(message, payload))

    async def drain(self) -> None:
        await self._writer.drain()

    async def receive(self, limit: int = framing.MAX_FRAME_BYTES) -> tuple[Message, bytes]:
        try:
            prefix = await self._reader.readexactly(framing.LENGTHS.size)
            text_length, payload_length = framing.unpack_lengths(prefix, limit)
            text = await self._reader.readexactly(text_length)
            return framing.unpack_message(text), await self._reader.readexactly(payload_length)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the peer closed the connection") from None

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Close without waiting for a silent peer to take what is queued."""
        self._writer.transport.abort()

    def hang_up(self) -> None:
        """Say no more, but go on listening."""
        self._writer.write_eof()
