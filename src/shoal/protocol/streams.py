"""Messages over asyncio streams, for the controller and the agents."""

import asyncio
from typing import Self

from shoal.protocol import framing, handshake
from shoal.protocol.blocking import set_socket_options
from shoal.protocol.messages import Hello, Message


class MessageStream:
    """An asyncio connection that carries messages, each with an optional payload of bytes."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def dial(cls, contact: handshake.Contact, secret: str, node: str) -> Self:
        """Connect to the controller as the agent of `node`, and authenticate."""
        async with asyncio.timeout(handshake.TIMEOUT):
            stream = cls(*await asyncio.open_connection(contact.host, contact.port))
            try:
                set_socket_options(stream._writer.get_extra_info("socket"))
                hello = handshake.hello((await stream.receive())[0], secret, node, None)
                stream.send(hello)
                handshake.check_welcome((await stream.receive())[0], hello, secret)
            except BaseException:
                stream.close()
                raise
        return stream

    async def authenticate(self, cluster_secret: str) -> Hello:
        """Authenticate an incoming connection on the controller, and return who is calling."""
        async with asyncio.timeout(handshake.TIMEOUT):
            set_socket_options(self._writer.get_extra_info("socket"))
            challenge = handshake.challenge()
            self.send(challenge)
            hello = framing.expect((await self.receive(framing.MAX_HANDSHAKE_BYTES))[0], Hello)
            self.send(handshake.welcome(challenge, hello, cluster_secret))
        return hello

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Queue a message to be sent. A lost connection raises nothing here, only in `receive`."""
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

    @property
    def is_open(self) -> bool:
        """False once the peer is known to have hung up."""
        return not (self._reader.at_eof() or self._writer.is_closing())

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Close the connection at once, dropping what is queued for an unresponsive peer."""
        self._writer.transport.abort()

    def write_eof(self) -> None:
        """Close the sending half of the connection, and go on receiving."""
        self._writer.write_eof()
