"""Matching the parties' calls into rounds, and deciding when a round has failed.

A party has one call open at a time, so one round is open at a time. The protocol has no job id:
a job begins when its parties send round 0. That decides how late parties learn of a failure.

- Failures of later rounds are remembered, and a party that comes to one gets its text.
- A failure of round 0 cannot be remembered, or the next job would inherit it. Instead the round
  stays open for a moment, to tell the parties that started at about the same time.

The current time is passed in.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from grpc import StatusCode

from shoal.federated.party_requests import Fault, PartyRequest, disagreement, format_ranks
from shoal.util.units import format_duration

REMEMBERED_FAILURES = 64
FIRST_ROUND_GRACE = 1.0
RECONNECT_GRACE = 3.0


@dataclass(eq=False)
class FederatedRound:
    """One collective on the server: the request from each rank so far, and its failure, if any."""

    sequence: int
    opened: float
    deadline: float
    calls: dict[int, PartyRequest] = field(default_factory=dict)
    fault: Fault | None = None


class RoundMatcher:
    """The state machine that groups the parties' requests into rounds, and remembers failures.

    `on_failure` is called for each round that fails.
    """

    def __init__(
        self, parties: int, timeout: float, on_failure: Callable[[FederatedRound], None]
    ) -> None:
        self._parties = parties
        self._timeout = timeout
        self._on_failure = on_failure
        self._failures: dict[int, Fault] = {}
        self._expected = 0
        self._party_ids: dict[int, bytes] = {}  # by rank, from the last complete round
        self._disconnected_at: dict[int, float] = {}  # by rank, for those of them that left
        self.open: FederatedRound | None = None
        self.jobs_begun = 0

    def missing(self, round: FederatedRound) -> set[int]:
        return set(range(self._parties)) - round.calls.keys()

    def join(self, call: PartyRequest, fault: Fault | None, now: float) -> FederatedRound | Fault:
        """Add a request to the open round, or open one, and return it. A full round is closed.

        `fault` is what is wrong with the request taken alone, if anything. A request to a round
        that has already failed gets that failure instead.
        """
        if call.sequence != self._expected and call.sequence in self._failures:
            return self._failures[call.sequence]
        is_party = 0 <= call.rank < self._parties
        if self.open is None:
            if not is_party and fault:
                # The job in progress may be one that counts on this rank.
                self.fail_next(fault)
            self.open = FederatedRound(call.sequence, now, now + self._timeout)
            self._expected = call.sequence
        round = self.open
        fault = round.fault or fault or _conflict(round, call)
        if is_party:
            round.calls.setdefault(call.rank, call)
        is_full = len(round.calls) == self._parties
        if fault is None:
            if is_full:
                self._party_ids = {rank: call.party for rank, call in round.calls.items()}
                self._disconnected_at.clear()
                self.jobs_begun += round.sequence == 0
                self._close(round)
        elif round.sequence == call.sequence == 0 and not is_full:
            round.fault = fault
            round.deadline = min(round.deadline, now + FIRST_ROUND_GRACE)
        else:
            self.fail(round, fault)
            self._remember(call.sequence, fault)
            self._expected = max(round.sequence, call.sequence) + 1
        return round

    def deadline(self, round: FederatedRound) -> float:
        return min([round.deadline, *self._reconnect_deadlines(round).values()])

    def expire(self, round: FederatedRound, now: float) -> None:
        """Fail a round whose deadline has passed, naming the ranks that left or did not come."""
        if gone := [
            rank for rank, until in self._reconnect_deadlines(round).items() if until <= now
        ]:
            text = (
                f"{format_ranks(gone)} left before round {round.sequence}: it died, closed its "
                "communicator, or lost its connection."
            )
            self.fail(round, Fault(StatusCode.ABORTED, text))
            return
        text = (
            f"{format_ranks(self.missing(round))} did not come to round {round.sequence} within "
            f"{format_duration(self._timeout)}. If that party is only slow, raise the server's "
            "--round-timeout."
        )
        self.fail(round, Fault(StatusCode.DEADLINE_EXCEEDED, text))

    def leave(self, round: FederatedRound, rank: int) -> None:
        text = f"rank {rank} left during round {round.sequence}: it died, or lost its connection."
        self.fail(round, Fault(StatusCode.ABORTED, text))

    def party_disconnected(self, party: bytes, now: float) -> None:
        """Record that a party disconnected. Jobs end that way too, so only a later round fails."""
        self._disconnected_at |= {
            rank: now for rank, name in self._party_ids.items() if name == party
        }

    def party_reconnected(self, party: bytes) -> None:
        self._disconnected_at = {
            rank: at for rank, at in self._disconnected_at.items() if self._party_ids[rank] != party
        }

    def _reconnect_deadlines(self, round: FederatedRound) -> dict[int, float]:
        """Return the time by which each disconnected rank that `round` lacks must reconnect."""
        gone = self._disconnected_at.items() if round.sequence else ()
        return {rank: at + RECONNECT_GRACE for rank, at in gone if rank not in round.calls}

    def fail(self, round: FederatedRound, fault: Fault) -> None:
        """Fail `round` if it is still open. Its first fault is the one reported."""
        if round is self.open:
            round.fault = round.fault or fault
            self._remember(round.sequence, round.fault)
            if not round.sequence:  # its parties may go on, and are not those of the last job
                self._party_ids.clear()
                self._disconnected_at.clear()
            self._close(round)
            round.calls.clear()
            self._on_failure(round)

    def fail_next(self, fault: Fault) -> None:
        """Fail the parties' open call or, between the calls of a job, their next one."""
        if self.open is not None:
            self.fail(self.open, fault)
        elif self._expected:
            self._remember(self._expected, fault)
            self._expected = 0

    def _close(self, round: FederatedRound) -> None:
        self.open = None
        self._expected = round.sequence + 1  # parties count failed calls too

    def _remember(self, sequence: int, fault: Fault) -> None:
        if sequence:
            self._failures.pop(sequence, None)
            self._failures[sequence] = fault
            if len(self._failures) > REMEMBERED_FAILURES:
                del self._failures[next(iter(self._failures))]


def _conflict(round: FederatedRound, call: PartyRequest) -> Fault | None:
    first = next(iter(round.calls.values()), None)
    if first is None:
        return None
    behind, ahead = (first, call) if first.sequence < call.sequence else (call, first)
    if behind.sequence == 0 < ahead.sequence:
        return Fault(
            StatusCode.ABORTED,
            f"rank {behind.rank} started again while rank {ahead.rank} was in round "
            f"{ahead.sequence}: it was restarted, or two parties claim rank {behind.rank}. "
            "Start every party again, each with a rank of its own.",
        )
    if call.rank in round.calls:
        text = f"two parties claim rank {call.rank}. Give each party a rank of its own."
        return Fault(StatusCode.FAILED_PRECONDITION, text)
    if behind.sequence != ahead.sequence:
        return Fault(
            StatusCode.FAILED_PRECONDITION,
            f"the parties are out of step: rank {behind.rank} is in round {behind.sequence}, and "
            f"rank {ahead.rank} in round {ahead.sequence}. Start every party again.",
        )
    # XGBoost's own clients do not describe their calls, so compare with a party that does.
    if call.description and not first.description:
        first = next((other for other in round.calls.values() if other.description), first)
    return disagreement(first, call)
