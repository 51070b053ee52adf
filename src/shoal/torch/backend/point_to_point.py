"""Sends and receives between two ranks, matched by source and tag.

A peer's connection is read only while some receive could match it, so a sender that runs ahead is
held back by TCP. Messages that arrive before the wanted one are kept in memory.
"""

import os
import select
import socket
import struct
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from shoal.collective.transport.base import Array
from shoal.collective.transport.waiting import format_ranks
from shoal.errors import Mismatch, PeerLost, PeerTimeout
from shoal.torch.backend.rendezvous import GroupConnections
from shoal.torch.backend.tensors import Staging, dtype_name
from shoal.torch.backend.work import SerialExecutor, Work

_HEADER = struct.Struct("!qQ24s")  # tag, bytes, dtype


@dataclass(eq=False)
class _Receive:
    """A posted receive that is waiting for its message."""

    sources: frozenset[int]
    tag: int
    dtype: str
    data: Array
    staging: Staging
    work: Work


class PointToPoint:
    """The `send` and `recv` operations of one process group, run on background threads."""

    def __init__(self, connections: GroupConnections) -> None:
        self._rank = connections.messages.rank
        self._sockets = connections.messages.sockets
        self._stop = connections.interrupt
        self._fail_group = connections.fail
        # One for each peer, so that a peer which is not receiving holds up no other.
        self._senders = {peer: SerialExecutor(f"shoal-send-{peer}") for peer in self._sockets}
        self._receiver = SerialExecutor("shoal-receive")
        self._posted: deque[_Receive] = deque()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._wake).atexit = False
        self._expiry: PeerTimeout | None = None
        # The rest belongs to the receiver's thread.
        self._open: list[_Receive] = []
        self._unmatched: dict[tuple[int, int], deque[tuple[str, Array]]] = {}
        self._gone: set[int] = set()

    def send(self, tensor: torch.Tensor, peer: int, tag: int, timeout: float) -> Work:
        data = Staging().read(tensor).view(np.uint8)
        header = _HEADER.pack(tag, len(data), dtype_name(tensor).encode())
        work = Work([tensor], timeout, partial(self._expire, f"send to rank {peer}", timeout))

        def write() -> None:
            for part in (memoryview(header), data.data):
                self._transfer(peer, part, select.POLLOUT)

        self._senders[peer].submit(partial(work.run, write))
        return work

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int, timeout: float) -> Work:
        staging = Staging()
        data = staging.write(tensor).view(np.uint8)
        what = f"receive tag {tag} from {'any rank' if peer is None else f'rank {peer}'}"
        work = Work([tensor], timeout, partial(self._expire, what, timeout))
        sources = frozenset(self._sockets if peer is None else [peer])
        self._posted.append(_Receive(sources, tag, dtype_name(tensor), data, staging, work))
        os.eventfd_write(self._wake, 1)
        self._receiver.submit(self._serve)
        return work

    def close(self) -> None:
        """Join the sending and receiving threads, which end once the group's interrupt is set."""
        for executor in (self._receiver, *self._senders.values()):
            executor.close()

    def _expire(self, what: str, timeout: float) -> None:
        reason = (
            f"rank {self._rank} waited {timeout:g} s to {what}. Check that every send has a "
            "receive with the same tag, or raise `timeout` if the peer is only slow."
        )
        if not self._stop.is_set():
            self._expiry = PeerTimeout(reason)
        self._fail_group(reason)

    def _check(self) -> None:
        if self._expiry:
            raise self._expiry
        self._stop.check()

    def _serve(self) -> None:
        """Read messages and match them to posted receives, until no receive is open."""
        while self._posted or self._open:
            try:
                while self._posted:
                    self._open.append(self._posted.popleft())
                    self._check()
                    self._match_buffered(self._open[-1])
                for receive in [r for r in self._open if r.sources <= self._gone]:
                    self._fail(receive, self._lost(*receive.sources))
                if self._open:
                    self._read_next()
            except Exception as error:
                self._fail_group(repr(error))
                while self._open:
                    self._fail(self._open[0], error)

    def _match_buffered(self, receive: _Receive) -> None:
        """Complete `receive` from a message that arrived before it was posted, if there is one."""
        for peer in sorted(receive.sources):
            if waiting := self._unmatched.get((peer, receive.tag)):
                dtype, data = waiting.popleft()
                if not waiting:
                    del self._unmatched[peer, receive.tag]
                self._deliver(receive, peer, dtype, data)
                return

    def _read_next(self) -> None:
        peers = set[int]().union(*(receive.sources for receive in self._open)) - self._gone
        by_fd = {self._sockets[peer].fileno(): peer for peer in peers}
        for fd in self._poll(dict.fromkeys([*by_fd, self._wake], select.POLLIN)):
            if fd == self._wake:
                os.eventfd_read(fd)
                continue
            try:
                self._read(by_fd[fd])
            except PeerLost:
                self._check()
                self._gone.add(by_fd[fd])

    def _read(self, peer: int) -> None:
        header = bytearray(_HEADER.size)
        self._transfer(peer, memoryview(header), select.POLLIN)
        tag, length, name = _HEADER.unpack(header)
        dtype = name.rstrip(b"\0").decode()
        receive = next((r for r in self._open if peer in r.sources and r.tag == tag), None)
        fits = receive and (receive.dtype, len(receive.data)) == (dtype, length)
        data = receive.data if receive and fits else np.empty(length, np.uint8)
        self._transfer(peer, data.data, select.POLLIN)
        if receive:
            self._deliver(receive, peer, dtype, data)
        else:
            self._unmatched.setdefault((peer, tag), deque()).append((dtype, data))

    def _deliver(self, receive: _Receive, peer: int, dtype: str, data: Array) -> None:
        def fill() -> None:
            # As on Gloo, a message may be shorter than the tensor.
            if dtype != receive.dtype or len(data) > len(receive.data):
                raise Mismatch(
                    f"rank {peer} sent {len(data)} bytes of {dtype} with tag {receive.tag}, but "
                    f"rank {self._rank} has space for {len(receive.data)} bytes of {receive.dtype}"
                )
            if data is not receive.data:
                receive.data[: len(data)] = data
            receive.staging.write_back()

        self._open.remove(receive)
        receive.work.source = peer
        receive.work.run(fill)

    def _fail(self, receive: _Receive, error: Exception) -> None:
        self._open.remove(receive)
        receive.work.finish(error)

    def _transfer(self, peer: int, view: memoryview, event: int) -> None:
        """Fill `view` from a peer's socket for `POLLIN`, or send all of it for `POLLOUT`."""
        sock = self._sockets[peer]
        is_read = event == select.POLLIN
        while view:
            self._check()
            try:
                count = sock.recv_into(view) if is_read else sock.send(view, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self._poll({sock.fileno(): event})
                continue
            except OSError:
                count = 0
            if not count:
                raise self._lost(peer)
            view = view[count:]

    def _poll(self, wanted: Mapping[int, int]) -> list[int]:
        poller = select.poll()
        for fd, events in {**wanted, self._stop.fileno(): select.POLLIN}.items():
            poller.register(fd, events)
        ready = poller.poll()
        self._check()
        return [fd for fd, _ in ready]

    def _lost(self, *peers: int) -> PeerLost:
        return PeerLost(
            f"rank {self._rank} lost {format_ranks(sorted(peers))}, which died, failed or left "
            "early. The output of the first rank to go should say why."
        )
