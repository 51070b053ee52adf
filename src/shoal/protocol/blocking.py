"""Messages over a blocking socket, for workers and their supervisors."""

import socket
from typing import IO, Self

from shoal.protocol import framing, handshake
from shoal.protocol.messages import Download, Message
from shoal.records.jobs import WorkerId


class Channel:
    """A blocking connection that carries messages. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def dial(cls, contact: handshake.Contact, secret: str, node: str, worker: WorkerId) -> Self:
        """Connect to the controller as `worker`, and authenticate with its job's secret."""
        channel = cls(socket.create_connection((contact.host, contact.port), handshake.TIMEOUT))
        try:
            set_socket_options(channel.socket)
            hello = handshake.hello(channel.receive()[0], secret, node, worker)
            channel.send(hello)
            handshake.check_welcome(channel.receive()[0], hello, secret)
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
        """Send a request for a file to the controller, and write the reply to the empty `file`."""
        self.send(request)
        header = framing.expect(handshake.unless_refused(self.receive()[0]), Download)
        while file.tell() < header.size:
            file.write(self.receive()[1])
        return header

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


def set_socket_options(connection: socket.socket) -> None:
    """Turn off Nagle's algorithm, and set keepalives that detect a dead host within 30 s."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 30_000),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
