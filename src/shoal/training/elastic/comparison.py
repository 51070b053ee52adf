"""Compares hashes of the workers' states, where each worker updates a copy of its own."""

import time

from shoal.errors import Mismatch
from shoal.protocol.codec import decode, encode
from shoal.training.replica import Replica
from shoal.training.worker_group import WorkerGroup
from shoal.util.units import counted

_FIRST_STEPS = (0, 1, 2, 4)  # after a worker has joined
_SHORTEST_INTERVAL = 1.0
_INTERVAL_OVER_COST = 200


class Comparison:
    """Decides when the workers compare their states, and compares them."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._began = 0
        self._due_at = 0.0

    def restart(self) -> None:
        """Compare now and after each of the next few steps, when most faults show."""
        self._began = self._replica.rounds

    def is_due(self, rounds: int) -> bool:
        return rounds - self._began in _FIRST_STEPS or time.monotonic() >= self._due_at

    def run(self, group: WorkerGroup) -> None:
        """Raise `Mismatch` in every worker, with the name of what differs, unless all agree."""
        start = time.monotonic()
        ours = self._replica.digests()
        cost = time.monotonic() - start
        self._due_at = start + max(_SHORTEST_INTERVAL, _INTERVAL_OVER_COST * cost)
        first, *others = group.all_gather("compared its state", ours.total)
        if all(other == first for other in others):
            return
        # Before the next barrier, so that the signal which ends the job makes no worker save.
        self._replica.discard()
        parts = [
            decode(bytes(data), dict[str, str])
            for data in group.all_gather("compared its entries", encode(ours.parts))
        ]
        rank = next(rank for rank, theirs in enumerate(parts) if theirs != parts[0])
        names = [n for n in parts[0] | parts[rank] if parts[0].get(n) != parts[rank].get(n)]
        workers = f"workers {group.slots[0]} and {group.slots[rank]}"
        steps = counted(self._replica.rounds, "step")
        raise Mismatch(f"{workers} differ after {steps}, {self._replica.explain(names)}")
