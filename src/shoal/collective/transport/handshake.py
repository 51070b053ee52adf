"""The handshake in which two ranks prove the job's secret to each other and choose a transport.

    dialer                                         acceptor
    hello: generation, both ranks, nonce     ->
                                             <-    nonce
    offer of shared memory, proof            ->
                                             <-    whether it took the offer, proof

Each proof is an HMAC of the prover's role and all that came before. Both sides are generators that
yield what they wait for, so that one thread can run many and no slow caller holds up the rest.
"""

import hmac
import os
import select
import socket
import struct
from collections.abc import Container, Generator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from shoal.collective.transport.shared_segment import (
    NO_OFFER,
    OFFER,
    RingBuffers,
    accept_segment,
    offer_segment,
)

_T = TypeVar("_T")
# Yields a socket and the poll event to wait for, or a number of seconds.
Steps = Generator[tuple[socket.socket, int] | float, None, _T]

_MAGIC = b"shoal/1\n"
_HELLO = struct.Struct("!8sqII16s")
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_SHARED, _TCP = b"S", b"T"


class WrongSecret(Exception):
    """The error raised when the other side of a handshake cannot prove the job's secret."""


@dataclass(frozen=True)
class Handshake:
    """One rank's side of the handshakes that authenticate its peers and set up shared memory.

    Both methods raise `ConnectionError` if the connection is rejected.
    """

    secret: bytes
    generation: int
    rank: int
    neighbours: Container[int]  # the ranks with which to share memory
    slot_bytes: int

    def as_dialer(self, sock: socket.socket, peer: int) -> Steps[RingBuffers | None]:
        transcript = _HELLO.pack(_MAGIC, self.generation, self.rank, peer, os.urandom(_NONCE_BYTES))
        _write(sock, transcript)
        transcript += yield from read(sock, _NONCE_BYTES)
        share = peer in self.neighbours
        with offer_segment(self.slot_bytes) if share else nullcontext((NO_OFFER, None)) as made:
            offer, rings = made
            transcript += offer
            _write(sock, offer + self._proof(b"dialer", transcript))
            answer = yield from read(sock, len(_SHARED) + _PROOF_BYTES)
        transport, proof = answer[:-_PROOF_BYTES], answer[-_PROOF_BYTES:]
        if not hmac.compare_digest(proof, self._proof(b"acceptor", transcript + transport)):
            raise WrongSecret
        return rings if transport == _SHARED else None

    def as_acceptor(
        self, sock: socket.socket, awaited: Container[int]
    ) -> Steps[tuple[int, RingBuffers | None]]:
        transcript = yield from read(sock, _HELLO.size)
        magic, generation, peer, rank, _ = _HELLO.unpack(transcript)
        if (magic, generation, rank) != (_MAGIC, self.generation, self.rank):
            raise ConnectionAbortedError
        nonce = os.urandom(_NONCE_BYTES)
        _write(sock, nonce)
        answer = yield from read(sock, OFFER.size + _PROOF_BYTES)
        offer, proof = answer[:-_PROOF_BYTES], answer[-_PROOF_BYTES:]
        transcript += nonce + offer
        if not hmac.compare_digest(proof, self._proof(b"dialer", transcript)):
            # A blank answer tells an honest dialer from another job to stop trying.
            _write(sock, bytes(len(_SHARED) + _PROOF_BYTES))
            raise WrongSecret
        if peer <= self.rank or peer not in awaited:
            raise ConnectionAbortedError
        rings = accept_segment(offer, self.slot_bytes) if peer in self.neighbours else None
        transport = _SHARED if rings else _TCP
        _write(sock, transport + self._proof(b"acceptor", transcript + transport))
        return peer, rings

    def _proof(self, role: bytes, transcript: bytes) -> bytes:
        return hmac.digest(self.secret, role + transcript, "sha256")


def read(sock: socket.socket, count: int) -> Steps[bytes]:
    data = b""
    while len(data) < count:
        yield sock, select.POLLIN
        more = sock.recv(count - len(data))
        if not more:
            raise ConnectionResetError
        data += more
    return data


def _write(sock: socket.socket, data: bytes) -> None:
    # A whole handshake fits in the smallest socket buffer, so this never has to wait.
    sock.sendall(data, socket.MSG_NOSIGNAL)
