"""Waiting for peers: spin briefly, then sleep until ready, interrupted or timed out."""

import os
import select
import socket
from collections.abc import Callable, Iterable, Mapping
from time import monotonic

from shoal.collective.transport.interrupt import Interrupt
from shoal.collective.transport.semaphore import Semaphore
from shoal.errors import PeerLost, PeerTimeout

# The longest spin outlasts a peer's page faults. The shortest outlasts waking a sleeping peer.
_LONGEST_SPIN_SECONDS = 1e-3
_SHORTEST_SPIN_SECONDS = 100e-6
_YIELD_AFTER_SECONDS = 30e-6
_MAX_SKIPPED_SPINS = 256
_HUNG_UP = select.POLLRDHUP | select.POLLHUP | select.POLLERR | select.POLLNVAL


def format_ranks(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


class Waiter:
    """One rank's waits on its peers' sockets and semaphores, with timeouts and loss detection.

    `unsent` maps each peer whose socket would not take all the queued data to a function that sends
    more. Every wait calls those, so two ranks that send to each other cannot deadlock.
    """

    def __init__(
        self,
        rank: int,
        sockets: Mapping[int, socket.socket],
        interrupt: Interrupt,
        timeout: float | None,
        oversubscribed: bool,
    ) -> None:
        self.unsent: dict[int, Callable[[], None]] = {}
        self._rank = rank
        self._sockets = sockets
        self._interrupt = interrupt
        self.timeout = timeout
        self._oversubscribed = oversubscribed
        self._penalty = 0
        self._skips = 0
        self._readable = {peer: _poller({s.fileno(): select.POLLIN}) for peer, s in sockets.items()}

    def take(self, semaphore: Semaphore, peer: int) -> None:
        """Decrement a semaphore that `peer` posts, waiting for that if need be."""
        if self._spin(semaphore.missed):
            return
        started = monotonic()
        # A semaphore cannot be polled with descriptors, so wake now and then to look at those.
        while not semaphore.take(min(0.004 + (monotonic() - started) / 100, 0.02)):
            self._check(peer, started)
            self.send_more()
            if self._hung_up(peer):
                if semaphore.missed():  # it may have posted just before it left
                    raise self.lost(peer)
                return

    def await_data(self, peer: int) -> None:
        """Wait until the socket of `peer` may have something to read."""
        if self.unsent:
            self.progress(peer, select.POLLIN)
            return
        poll = self._readable[peer].poll
        if not poll(0) and not self._spin(lambda: not poll(0)):
            self._sleep({self._fileno(peer): select.POLLIN}, peer)

    def progress(self, peer: int, event: int) -> None:
        """Wait for `event` on the socket of `peer`, or until more queued data has been sent."""
        wanted = {self._fileno(other): select.POLLOUT | select.POLLRDHUP for other in self.unsent}
        wanted[self._fileno(peer)] = wanted.get(self._fileno(peer), 0) | event
        poll = _poller(wanted).poll
        if not poll(0) and not self._spin(lambda: not poll(0)):
            self._sleep(wanted, peer)
        self.send_more()
        for other in self.unsent:
            if self._hung_up(other):
                raise self.lost(other)

    def send_more(self) -> None:
        for push in list(self.unsent.values()):
            push()

    def lost(self, peer: int) -> PeerLost:
        """Return the error for the loss of `peer`, which may have left because another died."""
        self._interrupt.check()
        others = [other for other in self._sockets if other != peer and self._hung_up(other)]
        return PeerLost(
            f"rank {self._rank} lost rank {peer}, which died, failed or left early"
            + (f" (also gone: {format_ranks(sorted(others))})" if others else "")
            + ". The output of the first rank to go should say why."
        )

    def _spin(self, missed: Callable[[], object]) -> bool:
        """Busy-wait briefly until `missed()` is false, and return whether it became so.

        Spins are shortened and skipped after recent ones have failed.
        """
        self._interrupt.check()
        if self._skips:
            self._skips -= 1
            return False
        seconds = max(_LONGEST_SPIN_SECONDS / (1 + self._penalty), _SHORTEST_SPIN_SECONDS)
        now = monotonic()
        yield_from, deadline = (
            now + (0 if self._oversubscribed else _YIELD_AFTER_SECONDS),
            now + seconds,
        )
        while missed():
            # The peer may be waiting for this very core, even with another one idle: waking puts
            # it there. If both then slept in turn, the kernel would see no reason to part them.
            if now >= yield_from:
                os.sched_yield()
            if (now := monotonic()) > deadline:
                self._penalty = min(2 * self._penalty + 1, _MAX_SKIPPED_SPINS)
                self._skips = self._penalty // 2
                return False
        self._penalty //= 2
        return True

    def _sleep(self, wanted: dict[int, int], peer: int) -> None:
        poller = _poller({**wanted, self._interrupt.fileno(): select.POLLIN})
        started = monotonic()
        while not poller.poll(1000 * min(self._check(peer, started), 60)):
            pass
        self._interrupt.check()

    def _check(self, peer: int, started: float) -> float:
        """Raise if the wait is interrupted or has timed out; otherwise return its seconds left."""
        self._interrupt.check()
        if self.timeout is None:
            return float("inf")
        left = started + self.timeout - monotonic()
        if left <= 0:
            raise PeerTimeout(
                f"rank {self._rank} waited {self.timeout:g} s for rank {peer}. Check that every "
                "rank makes the same calls, or raise `timeout` if that one is only slow."
            )
        return left

    def _fileno(self, peer: int) -> int:
        fd = self._sockets[peer].fileno()
        if fd < 0:
            raise PeerLost(f"rank {self._rank} closed its connections while it was waiting")
        return fd

    def _hung_up(self, peer: int) -> bool:
        return bool(_poller({self._fileno(peer): _HUNG_UP}).poll(0))


def _poller(wanted: Mapping[int, int]) -> "select.poll":
    poller = select.poll()
    for fd, events in wanted.items():
        poller.register(fd, events)
    return poller
