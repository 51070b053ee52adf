"""The TCP transport, for two ranks that cannot share memory."""

import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import numpy as np

from shoal.collective.transport.base import Array, Combine, Swap, message_payload
from shoal.collective.transport.page_pipe import PagePipe
from shoal.collective.transport.waiting import Waiter

_LENGTH = struct.Struct("!Q")
_READ_AHEAD_BYTES = 16 << 10


class PeerSocket(socket.socket):
    """A socket that only `close` or the end of the process closes.

    Otherwise a crashing interpreter would hang up while it is still finalising, and its peers
    could fail, and be blamed, before it has exited.
    """

    def __del__(self) -> None:
        self.detach()

    def hang_up(self) -> None:
        """Close the connection, even if a forked child holds a copy, and let sent data arrive."""
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)
            # Closing with unread data would reset the connection and drop what is still queued.
            while self.recv(1 << 16):
                pass
        self.close()


class TcpTransport:
    """A channel to one peer over a non-blocking TCP socket.

    `scratch` is a buffer for the incoming operands of a reduction, which a rank's transports can
    share. While `pipe` is set, data is sent through it.
    """

    def __init__(self, peer: int, sock: socket.socket, scratch: Array, waiter: Waiter) -> None:
        self.pipe: PagePipe | None = None
        self._peer = peer
        self._socket = sock
        self._scratch = scratch
        self._waiter = waiter
        self._outbox: deque[memoryview] = deque()
        # A short message and its length take one system call, which may also read past them.
        self._buffer = memoryview(bytearray(_READ_AHEAD_BYTES))
        self._unread = self._buffer[:0]

    def post(self, a: Array) -> None:
        if len(a):
            self._outbox.append(a.view(np.uint8).data)
            self._push()

    def post_message(self, data: bytes) -> None:
        self._outbox.append(memoryview(_LENGTH.pack(len(data)) + data))
        self._push()

    def flush(self) -> None:
        while self._outbox:
            self._waiter.progress(self._peer, select.POLLOUT)

    def recv_into(self, a: Array) -> None:
        self._fill(a.view(np.uint8).data)

    def recv_combine(self, left: Array, out: Array, combine: Combine) -> None:
        scratch = self._scratch.view(out.dtype)
        step = len(scratch)
        for start in range(0, len(out), step):
            part = out[start : start + step]
            self._fill(self._scratch.data[: part.nbytes])
            combine(left[start : start + step], scratch[: len(part)], out=part)

    def recv_message(self) -> bytes:
        while (held := len(self._unread)) < _LENGTH.size:
            self._buffer[:held] = self._unread
            self._unread = self._buffer[: held + self._receive(self._buffer[held:])]
        unread = self._unread
        end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
        if end <= len(unread):
            self._unread = unread[end:]
            return unread[_LENGTH.size : end].tobytes()
        whole = memoryview(bytearray(end))
        self._fill(whole)
        return whole[_LENGTH.size :].tobytes()

    def swapper(
        self,
        like: Array,
        header: Callable[[], bytes],
        on_mismatch: Callable[[bytes], NoReturn],
        is_first: bool,
    ) -> Swap:
        def swap(a: Array, sending: bool) -> tuple[Array, Array]:
            head = header()
            mine = head + a.tobytes() if sending else head
            self.post_message(mine)
            theirs = self.recv_message()
            self.flush()
            if not theirs.startswith(head):
                on_mismatch(head)
            first, second = (mine, theirs) if is_first else (theirs, mine)
            return message_payload(first, a), message_payload(second, a)

        return swap

    def _push(self) -> None:
        """Send as much of the queued data as the socket takes without waiting."""
        outbox = self._outbox
        while outbox:
            try:
                if self.pipe:
                    sent = self.pipe.send(self._socket, outbox[0])
                else:
                    sent = self._socket.send(outbox[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise self._waiter.lost(self._peer) from error
            if sent < len(outbox[0]):
                outbox[0] = outbox[0][sent:]
                self._waiter.unsent[self._peer] = self._push
                return
            outbox.popleft()
        self._waiter.unsent.pop(self._peer, None)

    def _fill(self, view: memoryview) -> None:
        if self._unread:
            count = min(len(view), len(self._unread))
            view[:count] = self._unread[:count]
            view, self._unread = view[count:], self._unread[count:]
        while view:
            view = view[self._receive(view) :]

    def _receive(self, view: memoryview) -> int:
        """Read at least one byte into `view`, waiting if need be, and return the count."""
        while True:
            self._waiter.await_data(self._peer)
            try:
                count = self._socket.recv_into(view)
            except BlockingIOError:
                continue
            except OSError as error:
                raise self._waiter.lost(self._peer) from error
            if not count:
                raise self._waiter.lost(self._peer)
            return count
