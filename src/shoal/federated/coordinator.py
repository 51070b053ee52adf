"""The federated server's synchronisation: each request's thread waits for the other parties'."""

import logging
import threading
import time
from collections.abc import Callable

from grpc import StatusCode

from shoal.federated.combining import combine
from shoal.federated.party_requests import Fault, PartyRequest, format_ranks, validate
from shoal.federated.rounds import FederatedRound, RoundMatcher
from shoal.util.units import counted, format_duration

log = logging.getLogger("shoal.federated")

_FIRST_NOTICE = 2.0
_MAX_NOTICE_INTERVAL = 60.0
_STOPPING = Fault(StatusCode.UNAVAILABLE, "the federated server is stopping.")

# Registers what to do when the call ends, or returns False if it has ended.
OnEnd = Callable[[Callable[[], None]], bool]


class RoundCoordinator:
    """A barrier for gRPC's handler threads, which blocks each until every party's request is in.

    The last thread to arrive computes the reply for all. Waiting threads enforce the round timeout,
    and log which ranks are missing.
    """

    def __init__(self, parties: int, round_timeout: float, max_message: int) -> None:
        self._parties = parties
        self._max_message = max_message
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._rounds = RoundMatcher(parties, round_timeout, self._report_failure)
        self._next_notice = 0.0
        self._stopping = False
        self._keepalives: dict[threading.Event, bytes] = {}

    def answer(self, call: PartyRequest, on_end: OnEnd) -> bytes | Fault:
        """Wait for the other parties' requests, and return the encoded reply or the failure."""
        fault = validate(call, self._parties, self._max_message)
        if fault:
            call = call._replace(data=b"")
        with self._lock:
            if self._stopping:
                return _STOPPING
            was_open, now = self._rounds.open, time.monotonic()
            round = self._rounds.join(call, fault, now)
            if isinstance(round, Fault):
                return round
            is_open = round is self._rounds.open
            if round is not was_open:
                self._next_notice = now + _FIRST_NOTICE
        if is_open:
            return self._wait(round, call.rank, on_end)
        return round.fault or self._complete(round)

    def serve_keepalive(self, party: bytes, on_end: OnEnd) -> None:
        """Hold a party's keepalive call open until it disconnects, then record that it has left.

        Past `max_keepalives` this returns at once, and only the round timeout detects that party's
        loss.
        """
        ended = threading.Event()
        with self._lock:
            self._rounds.party_reconnected(party)
            if not party or self._stopping or len(self._keepalives) >= self.max_keepalives:
                return
            self._keepalives[ended] = party
        if on_end(ended.set):
            ended.wait()
        with self._lock:
            del self._keepalives[ended]
            if party not in self._keepalives.values():  # as when it has connected again already
                self._rounds.party_disconnected(party, time.monotonic())
                self._changed.notify_all()

    @property
    def max_keepalives(self) -> int:
        return 2 * self._parties  # the next job's parties may connect before this one's leave

    @property
    def job(self) -> int:
        return self._rounds.jobs_begun

    def fail_job(self, job: int, fault: Fault) -> None:
        """Log `fault`, and fail job number `job` if it is still the current one.

        Detecting a vanished host takes minutes, by when another job may have begun.
        """
        log.warning("%s", fault.text)
        with self._lock:
            if job == self.job:
                self._rounds.fail_next(fault)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._rounds.fail_next(_STOPPING)
            for ended in self._keepalives:
                ended.set()

    def _complete(self, round: FederatedRound) -> bytes | Fault:
        if round.sequence == 0:
            log.info("a job began, with %s", counted(self._parties, "rank"))
        calls = [round.calls.pop(rank) for rank in range(self._parties)]
        try:
            outcome = combine(calls, self._max_message)
        except MemoryError:
            outcome = Fault(StatusCode.RESOURCE_EXHAUSTED, "the server ran out of memory.")
        with self._lock:
            if isinstance(outcome, Fault):
                round.fault = outcome
                self._report_failure(round)
            else:
                round.reply = outcome
                self._changed.notify_all()
        return outcome

    def _wait(self, round: FederatedRound, rank: int, on_end: OnEnd) -> bytes | Fault:
        def leave() -> None:
            if round is self._rounds.open:
                with self._lock:
                    self._rounds.leave(round, rank)

        if not on_end(leave):
            leave()
        with self._lock:
            while round is self._rounds.open:
                now, deadline = time.monotonic(), self._rounds.deadline(round)
                if now >= deadline:
                    self._rounds.expire(round, now)
                elif now >= self._next_notice:
                    self._report_wait(round, now)
                else:
                    self._changed.wait(min(deadline, self._next_notice) - now)
            while (outcome := round.fault or round.reply) is None:
                self._changed.wait()  # the last thread to arrive is computing the reply
            return outcome

    def _report_wait(self, round: FederatedRound, now: float) -> None:
        waited = now - round.opened
        self._next_notice = now + min(waited, _MAX_NOTICE_INTERVAL)
        missing, span = format_ranks(self._rounds.missing(round)), format_duration(int(waited))
        log.info("round %d: waiting for %s (%s so far)", round.sequence, missing, span)

    def _report_failure(self, round: FederatedRound) -> None:
        assert round.fault is not None
        log.warning("round %d failed: %s", round.sequence, round.fault.text)
        self._changed.notify_all()
