"""Messages over a blocking socket, for workers and for the processes that watch them."""

import socket
from typing import IO, Self

from shoal.protocol import framing, handshake
from shoal.protocol.messages import Download, Message
from shoal.records.jobs import WorkerId


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def dial(cls, contact: handshake.Contact, secret: str, node: str, worker: WorkerId) -> Self:
        channel = cls(socket.create_connection((contact.host, contact.port), handshake.TIMEOUT))
        try:
            tune(channel.socket)
            said = handshake.hello(channel.receive()[0], secret, node, worker)
            channel.send(said)
            handshake.check_welcome(channel.receive()[0], said, secret)
            channel.socket.settimeout(None)
        except BaseException:
            channel.close()
            raise
        return channel

    def send(self, message: Message, payload: bytes = b"") -> None:
        self.socket.sendall(framing.pack(message, payload), socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Message, bytes]:
        prefix = self._read(framing.LENGTHS.size)
        text_length, payload_length = framing.unpack_lengths(prefix, framing.MAX_FRAME_BYTES)
        return framing.unpack_message(self._read(text_length)), self._read(payload_length)

    def download(self, request: Message, file: IO[bytes]) -> Download:
        """Ask for a file of the controller's, and write it to one that is empty."""
        self.send(request)
        save = framing.expect(handshake.unless_refused(self.receive()[0]), Download)
        while file.tell() < save.size:
            file.write(self.receive()[1])
        return save

    def close(self) -> None:
        self.socket.close()

    def _read(self, length: int) -> bytes:
        parts = []
        while length:
            part = self.socket.recv(length, socket.MSG_WAITALL)
            if not part:
                raise ConnectionError("the peer closed the connection")
            parts.append(part)
            length -= len(part)
        return b"".join(parts)


def tune(connection: socket.socket) -> None:
    """Send at once, and give up within half a minute on a machine that has lost its power."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 30_000),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
