"""The federated server's synchronisation: each call is held until the other parties' are in."""

import math
import time
from functools import partial

from grpc import StatusCode

from shoal.federated.call_loop import Call, log
from shoal.federated.combining import combine
from shoal.federated.party_requests import Fault, PartyRequest, format_ranks, validate
from shoal.federated.rounds import FederatedRound, RoundMatcher
from shoal.util.units import counted, format_duration

_FIRST_NOTICE = 2.0
_MAX_NOTICE_INTERVAL = 60.0
_STOPPING = Fault(StatusCode.UNAVAILABLE, "the federated server is stopping.")


class RoundCoordinator:
    """The holder of the parties' calls, which answers them all when their round is full or fails.

    It runs on the `CallLoop`'s thread.
    """

    def __init__(self, parties: int, round_timeout: float, max_message: int) -> None:
        self._parties = parties
        self._max_message = max_message
        self._rounds = RoundMatcher(parties, round_timeout, self._report_failure)
        self._waiting: list[Call] = []  # for the open round
        self._next_notice = 0.0
        self._stopping = False
        self._keepalives: dict[Call, bytes] = {}

    def join(self, request: PartyRequest, call: Call) -> None:
        """Add a request to its round. `call` is answered once that is full or has failed."""
        if self._stopping:
            call.answer(_STOPPING)
            return
        fault = validate(request, self._parties, self._max_message)
        if fault:
            request = request._replace(data=b"")
        was_open, now = self._rounds.open, time.monotonic()
        round = self._rounds.join(request, fault, now)
        if isinstance(round, Fault):
            call.answer(round)
        elif round is self._rounds.open:
            if round is not was_open:
                self._next_notice = now + _FIRST_NOTICE
            self._hold(call, round, request.rank)
        elif round.fault:
            call.answer(round.fault)
        else:
            self._waiting.append(call)
            self._complete(round)

    def hold_keepalive(self, party: bytes, call: Call) -> None:
        """Hold a party's keepalive call open until it disconnects, then record that it has left.

        Past `max_keepalives` the call is answered at once, and only the round timeout detects that
        party's loss.
        """
        self._rounds.party_reconnected(party)
        if not party or self._stopping or len(self._keepalives) >= self.max_keepalives:
            call.answer(b"")
            return
        self._keepalives[call] = party
        call.on_cancel = partial(self._drop_keepalive, call)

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
        if job == self.job:
            self._rounds.fail_next(fault)

    def tick(self) -> float:
        """Enforce the timeout and log who is missing. Return the seconds until either is due."""
        if (round := self._rounds.open) is None:
            return math.inf
        now, deadline = time.monotonic(), self._rounds.deadline(round)
        if now >= deadline:
            self._rounds.expire(round, now)
            return math.inf
        if now >= self._next_notice:
            self._report_wait(round, now)
        return min(deadline, self._next_notice) - now

    def stop(self) -> None:
        self._stopping = True
        self._rounds.fail_next(_STOPPING)
        while self._keepalives:
            self._keepalives.popitem()[0].answer(b"")

    def _hold(self, call: Call, round: FederatedRound, rank: int) -> None:
        self._waiting.append(call)
        call.on_cancel = partial(self._rounds.leave, round, rank)

    def _drop_keepalive(self, call: Call) -> None:
        party = self._keepalives.pop(call)
        if party not in self._keepalives.values():  # as when it has connected again already
            self._rounds.party_disconnected(party, time.monotonic())

    def _complete(self, round: FederatedRound) -> None:
        if round.sequence == 0:
            log.info("a job began, with %s", counted(self._parties, "rank"))
        requests = [round.calls.pop(rank) for rank in range(self._parties)]
        try:
            outcome = combine(requests, self._max_message)
            requests.clear()  # each answer takes a copy of the reply
            if isinstance(outcome, Fault):
                round.fault = outcome
            else:
                self._answer_all(outcome)
        except MemoryError:
            round.fault = Fault(StatusCode.RESOURCE_EXHAUSTED, "the server ran out of memory.")
        except Exception as error:  # no timeout watches a full round
            round.fault = Fault(StatusCode.INTERNAL, f"the server failed: {error!r}")
        if round.fault:
            self._report_failure(round)

    def _answer_all(self, outcome: bytes | Fault) -> None:
        for call in self._waiting:
            call.answer(outcome)
        self._waiting.clear()

    def _report_wait(self, round: FederatedRound, now: float) -> None:
        waited = now - round.opened
        self._next_notice = now + min(waited, _MAX_NOTICE_INTERVAL)
        missing, span = format_ranks(self._rounds.missing(round)), format_duration(int(waited))
        log.info("round %d: waiting for %s (%s so far)", round.sequence, missing, span)

    def _report_failure(self, round: FederatedRound) -> None:
        assert round.fault is not None
        log.warning("round %d failed: %s", round.sequence, round.fault.text)
        self._answer_all(round.fault)
